//! Each row of the table of flows that hold DEL, on real sockets.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread::sleep,
    time::Duration,
};

use drain_tests::{
    agent,
    lab::{self, FAMILIES, Family, Lab, Pod},
    shell::{eventually, sh},
    traffic::{BODY, End, Received, end_of},
};
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::json;

use crate::{on_node, with_agent};

/// Waits until `drain-agent flows` gives exactly these reasons.
#[track_caller]
fn await_reasons(pod: &Pod, expected: &[(&str, bool)]) {
    eventually(&format!("{expected:?}"), || {
        let flows = agent::list(&["flows", &pod.name], "flows");
        flows
            .iter()
            .map(|flow| (flow["why"].as_str().unwrap(), flow["holds"] == true))
            .eq(expected.iter().copied())
    });
}

#[track_caller]
fn assert_does_not_hold(pod: &Pod) {
    let log = pod.del_only();
    assert_eq!(
        (log.outcome(), log.number("waitedMs"), log.number("flowsReset")),
        ("idle", 0, 0),
        "{log:?}"
    );
}

fn cut_off_client() {
    lab::drop_forwarded("oifname uplink");
}

fn fill(mut stream: &TcpStream) {
    setsockopt(stream, sockopt::SndBufForce, &(8 << 20)).unwrap();
    stream.set_nonblocking(true).unwrap();
    assert!(stream.write(&BODY).unwrap() > 1 << 20);
}

#[test]
fn an_unacknowledged_fin_holds() {
    with_agent(|lab, _| {
        let pod = lab.pod_with("web", json!({"deadline": 45, "silentAfter": 45}));
        let (server, client) = pod.connect(Family::V4);
        cut_off_client();
        drop(server);
        await_reasons(&pod, &[("unacknowledged", true)]);
        let del = pod.del_and_hold();
        lab::stop_dropping();
        let log = del.finish();
        assert_eq!((log.outcome(), log.number("bytesQueued")), ("drained", 0));
        assert_eq!(end_of(&client.stream), End::Eof);
    });
}

#[test]
fn an_open_flow_holds_while_data_moves() {
    with_agent(|lab, _| {
        let pod = lab.pod_with("web", json!({"deadline": 45, "idleAfter": "3s"}));
        let (mut server, mut client) = pod.connect(Family::V4);
        let mut beat =
            || server.write_all(b".").and_then(|()| client.stream.read_exact(&mut [0])).unwrap();
        beat();
        await_reasons(&pod, &[("active", true)]);
        let del = pod.del_and_hold();
        for _ in 0..20 {
            beat();
            sleep(Duration::from_millis(200));
        }
        assert!(!del.is_finished());
        let log = del.finish();
        assert_eq!((log.outcome(), log.number("flowsReset")), ("drained", 1));
        assert_eq!(agent::drain("web")["heldBy"], "active");
    });
}

#[test]
fn an_idle_flow_holds_only_if_idle_after_is_never() {
    with_agent(|lab, _| {
        let pod = lab.pod_with("web", json!({"idleAfter": "100ms"}));
        let (mut server, _client) = pod.connect(Family::V4);
        server.write_all(b"hello").unwrap();
        await_reasons(&pod, &[("idle", false)]);
        let log = pod.del().finish();
        assert_eq!((log.outcome(), log.number("waitedMs")), ("idle", 0));

        let pod = lab.pod_with("patient", json!({"idleAfter": "Never", "deadline": 1}));
        let _flow = pod.connect(Family::V4);
        assert_eq!(pod.del().finish().outcome(), "deadline");
    });
}

#[test]
fn a_vanished_peer_ends_the_hold() {
    on_node(assert_vanished_peer_ends_the_hold);
}

#[test]
fn so_does_one_behind_a_redirect() {
    on_node(|lab| assert_vanished_peer_ends_the_hold(&lab.with_mesh()));
}

fn assert_vanished_peer_ends_the_hold(lab: &Lab) {
    for family in FAMILIES {
        let pod = lab.pod("web");
        let download = pod.download(family);
        pod.await_zero_window();
        // Stands for a peer that stalled long ago: the kernel's next probe is 4 s away or more.
        eventually("the probes to back off", || pod.netns.sh("ss -tniH").contains("backoff:4"));
        cut_off_client();
        let log = pod.del().finish();
        lab::stop_dropping();
        assert_eq!(log.outcome(), "peer-silent");
        assert!(log.number("waitedMs") >= 3000);
        assert_eq!(log.number("bytesLost"), download.read().lost());
    }
}

#[test]
fn flows_inside_the_pod_do_not_hold() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        pod.netns.sh("ip link set lo up");
        let listener = pod.netns.enter(|| TcpListener::bind("[::]:80")).unwrap();
        let ips = [
            "127.0.0.1".parse().unwrap(),
            "::1".parse().unwrap(),
            pod.ip(Family::V4),
            pod.ip(Family::V6),
        ];
        let _flows = ips.map(|ip| {
            let (client, server) =
                (lab::dial(&pod.netns, SocketAddr::new(ip, 80)), listener.accept().unwrap().0);
            fill(&server);
            (client, server)
        });
        await_reasons(&pod, &[("internal", false); 8]);
        assert_eq!(agent::sandbox("web").unwrap()["flows"], 0);
        assert_does_not_hold(&pod);
    });
}

#[test]
fn flows_on_another_interface_neither_hold_nor_are_reset() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        pod.netns.sh("ip link add net1 type veth peer name side netns client; ip address add 198.51.100.1/24 dev net1; ip link set net1 up");
        lab.client.sh("ip address add 198.51.100.2/24 dev side; ip link set side up");
        let (listener, address) = pod.listen(Family::V4);
        let download = pod.download_on(lab::dial(
            &lab.client,
            SocketAddr::from(([198, 51, 100, 1], address.port())),
        ));
        listener.accept().unwrap().0.write_all(&BODY).unwrap();
        await_reasons(&pod, &[("other-interface", false)]);

        let (_server, on_eth0) = pod.connect(Family::V4);
        let log = pod.del_only();
        assert_eq!(
            (log.outcome(), log.number("bytesQueued"), log.number("flowsReset")),
            ("idle", 0, 1)
        );
        assert_eq!(end_of(&on_eth0.stream), End::Reset);
        assert_eq!(download.read(), Received::WHOLE);
    });
}

#[test]
fn flows_on_a_link_that_is_down_do_not_hold() {
    with_agent(|lab, _| {
        for is_own_end in [true, false] {
            let pod = lab.pod(if is_own_end { "down" } else { "no-carrier" });
            let _download = pod.download(Family::V4);
            match is_own_end {
                true => pod.netns.sh("ip link set eth0 down"),
                false => sh(format!("ip link set {} down", pod.host_interface())),
            };
            await_reasons(&pod, &[("link-down", false)]);
            assert_does_not_hold(&pod);
            assert_eq!(pod.flows_by_ss(), 1);
        }
    });
}

#[test]
fn sockets_that_owe_nothing_do_not_hold() {
    on_node(|lab| {
        let pod = lab.pod_with("web", json!({"idleAfter": "never"}));
        let _listener = pod.listen(Family::V4);
        let (_, half_closed) = pod.connect(Family::V4);
        let (_, closed) = pod.connect(Family::V6);
        assert_eq!(closed.read().end, End::Eof);
        eventually("the three states", || {
            let sockets = pod.netns.sh("ss -tanH");
            ["LISTEN", "FIN-WAIT-2", "TIME-WAIT"].iter().all(|state| sockets.contains(state))
        });
        assert_does_not_hold(&pod);
        assert_eq!(end_of(&half_closed.stream), End::Eof);
    });
}
