//! The main job: DEL waits for what the pod has written, and for nothing else.

use std::{
    io::Write,
    net::{Shutdown, UdpSocket},
};

use drain_tests::{
    agent,
    datapath::Datapath,
    lab::{FAMILIES, Family, Pod, Spec},
    shell::eventually,
    traffic::{BODY, End, Received},
};
use serde_json::json;

use crate::{on_node, with_agent};

#[track_caller]
pub fn assert_rescues(pod: &Pod, family: Family) {
    let download = pod.download(family);
    let del = pod.del_and_hold();
    assert_eq!(download.read(), Received::WHOLE);
    let log = del.finish();
    assert_eq!(
        (log.outcome(), log.number("bytesLost"), log.number("flowsReset")),
        ("drained", 0, 0),
        "{log:?}"
    );
    assert!(log.number("bytesQueued") > 1 << 20);
}

#[track_caller]
fn assert_left_alone(pod: &Pod, outcome: &str) -> Received {
    let download = pod.download(Family::V4);
    pod.await_zero_window();
    let log = pod.del().finish();
    assert_eq!((log.outcome(), log.number("waitedMs"), log.number("flowsReset")), (outcome, 0, 0));
    let received = download.read();
    received.assert_cut(End::Hung);
    received
}

#[test]
fn a_download_survives_del() {
    with_agent(|lab, _| {
        for family in FAMILIES {
            let control = lab.pod_from("control", Spec { gets_add: false, ..Spec::default() });
            let download = control.download(family);
            control.del_stock();
            download.read().assert_cut(End::Hung);

            assert_rescues(&lab.pod("web"), family);
            let drain = agent::drain("web");
            assert_eq!(
                (&drain["id"], &drain["namespace"], &drain["outcome"]),
                (&json!("id-web"), &json!("default"), &json!("drained"))
            );
        }
        let queued: f64 =
            agent::drains().iter().map(|drain| drain["bytesQueued"].as_f64().unwrap()).sum();
        assert_eq!(agent::metric("bytes_saved_total"), Some(queued));
        assert_eq!(agent::metric(r#"holds_total{outcome="drained"}"#), Some(2.0));
        assert!(agent::sandboxes().is_empty());
    });
}

#[test]
fn it_survives_however_the_runtime_set_the_pod_up() {
    with_agent(|lab, _| {
        for family in FAMILIES {
            assert_rescues(
                &lab.pod_from("old-spec", Spec { version: "0.3.1", ..Spec::default() }),
                family,
            );
            assert_rescues(
                &lab.pod_from("no-add", Spec { gets_add: false, ..Spec::default() }),
                family,
            );
            let pod = lab.pod("lo-down");
            pod.netns.sh("ip link set lo up; ip link set lo down");
            assert_rescues(&pod, family);
        }
        assert_eq!(agent::drain("no-add")["outcome"], "drained");
    });
}

#[test]
fn it_survives_on_a_bridge_with_no_agent() {
    on_node(|lab| {
        for family in FAMILIES {
            assert_rescues(&lab.on(Datapath::Bridge).pod("web"), family);
        }
    });
}

#[test]
fn ebpf_wakes_the_hold_when_a_flow_ends() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        let ((mut server, first), second) = (pod.connect(Family::V4), pod.download(Family::V4));
        // The server keeps its socket, so the kernel sends no notice for it.
        server.write_all(&BODY).unwrap();
        server.shutdown(Shutdown::Write).unwrap();
        let del = pod.del();
        agent::await_status("web", "held", true);
        assert_eq!(agent::metric("wakeups_total"), Some(0.0));
        assert_eq!(first.read(), Received::WHOLE);
        eventually("a wake-up", || agent::metric("wakeups_total") == Some(1.0));
        assert_eq!(second.read(), Received::WHOLE);
        assert_eq!(del.finish().outcome(), "drained");
    });
}

#[test]
fn a_pod_with_nothing_to_drain_does_not_wait() {
    with_agent(|lab, _| {
        let pod = lab.pod("dns");
        let socket = pod.netns.enter(|| UdpSocket::bind("0.0.0.0:53")).unwrap();
        socket.send_to(b"answer", "192.0.2.2:5353").unwrap();
        let log = pod.del().finish();
        assert_eq!(
            (log.outcome(), log.number("waitedMs"), log.field("pod")),
            ("idle", 0, "default/dns")
        );
        assert_eq!(log.0.lines().count(), 1);
        assert_eq!(agent::drain("dns")["bytesLost"], 0);
    });
}

#[test]
fn a_pod_can_opt_out() {
    with_agent(|lab, _| {
        for annotations in
            [json!({"cni-drain/enabled": " False "}), json!({"cni-drain/deadline": "0"})]
        {
            assert_left_alone(
                &lab.pod_from("web", Spec { annotations, ..Spec::default() }),
                "opted-out",
            );
        }
        assert!(agent::drain("web")["bytesLost"].is_null());
    });
}

#[test]
fn a_pod_sets_its_deadline_up_to_the_maximum() {
    on_node(|lab| {
        for (asked, keys, warns) in [
            ("1.5S", json!({"deadline": 45}), false),
            ("1h", json!({"deadline": "1ms", "maxDeadline": "1500ms"}), true),
        ] {
            let pod = lab.pod_from(
                "web",
                Spec { keys, annotations: json!({"cni-drain/deadline": asked}), ..Spec::default() },
            );
            let _stalled = pod.download(Family::V4);
            let log = pod.del().finish();
            assert_eq!(log.outcome(), "deadline");
            assert!((1500..45_000).contains(&log.number("waitedMs")), "{log:?}");
            assert_eq!(log.0.contains(r#"warning: cni-drain/deadline = "1h""#), warns);
        }
    });
}

#[test]
fn observing_records_the_cost_and_changes_nothing() {
    with_agent(|lab, _| {
        let scoped = json!({"deadline": 45, "namespaces": ["shop"]});
        for keys in [json!({"mode": "Observe"}), scoped.clone()] {
            let received = assert_left_alone(&lab.pod_with("web", keys), "observed");
            assert_eq!(agent::drain("web")["bytesLost"], received.lost());
        }
        assert_rescues(
            &lab.pod_from("cart", Spec { keys: scoped, namespace: "shop", ..Spec::default() }),
            Family::V4,
        );
    });
}

#[test]
fn a_link_that_has_a_carrier_and_is_not_marked_as_running_is_held() {
    with_agent(|lab, _| {
        let received = ["control", "web"].map(|name| {
            let pod = lab.pod(name);
            // For up to a second after ADD a link has these flags by itself.
            pod.netns.sh("ip link set eth0 mode dormant state dormant");
            assert!(
                pod.netns
                    .sh("ip link show eth0")
                    .contains("NO-CARRIER,BROADCAST,MULTICAST,UP,LOWER_UP")
            );
            // It takes long enough for the hold to read the link again.
            let reader = pod.download(Family::V4).read_in_background(1 << 20);
            match name {
                "control" => pod.del_stock(),
                _ => assert_eq!(pod.del().finish().outcome(), "drained"),
            }
            reader.join()
        });
        received[0].assert_cut(End::Hung);
        assert_eq!(received[1], Received::WHOLE);
    });
}
