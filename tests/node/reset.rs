//! Every peer that will not get its bytes is told, and the report says what really happened.

use std::{
    fs,
    io::Write,
    net::{Shutdown, TcpStream},
    path::Path,
};

use drain_tests::{
    agent,
    crowd::Crowd,
    lab::{FAMILIES, Family, Lab, Pod},
    netns::Netns,
    shell::{eventually, sh, succeed},
    traffic::{BODY, Download, End, end_of},
};
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::json;

use crate::{on_node, with_agent};

/// Runs a scenario for both families through NAT: without resets the client hangs, and with them
/// it is told. `check` gets what DEL called lost, and what the client really missed.
fn assert_told(lab: &Lab, start: impl Fn(&Pod, Family) -> Download, check: impl Fn(usize, usize)) {
    for (family, reset) in [(Family::V4, false), (Family::V4, true), (Family::V6, true)] {
        let mut pod = lab.pod_with("web", json!({"deadline": "1s", "reset": reset}));
        pod.put_behind_nat();
        let download = start(&pod, family);
        let id = watch_netns(&pod.netns);
        let log = pod.del().finish();
        let received = download.read();
        assert_eq!(log.outcome(), "deadline");
        received.assert_cut(if reset { End::Reset } else { End::Hung });
        assert_eq!((log.number("flowsReset"), log.number("flowsNotReset")), (reset.into(), 0));
        check(log.number("bytesLost"), received.lost());
        if reset {
            eventually("the netns to be freed", || !sh("ip netns list-id").contains(&id));
        }
    }
}

/// The kernel lists a netns's id for exactly as long as the netns lives.
pub fn watch_netns(netns: &Netns) -> String {
    let name = netns.path().file_name().unwrap().to_str().unwrap();
    let ids = sh("ip netns list-id");
    let line = ids.lines().find(|line| line.contains(&format!("name: {name})"))).unwrap();
    line[..line.find('(').unwrap()].to_owned()
}

fn exactly(reported: usize, missed: usize) {
    assert_eq!(reported, missed);
}

#[test]
fn a_reader_with_a_zero_window() {
    on_node(|lab| {
        let start = |pod: &Pod, family| {
            let download = pod.download(family);
            pod.await_zero_window();
            download
        };
        assert_told(lab, start, exactly);
    });
}

#[test]
fn a_half_closed_client() {
    on_node(assert_half_closed_client_is_told);
}

#[test]
fn the_same_behind_a_redirect() {
    on_node(|lab| assert_half_closed_client_is_told(&lab.with_mesh()));
}

fn assert_half_closed_client_is_told(lab: &Lab) {
    let start = |pod: &Pod, family| {
        let (mut server, download) = pod.connect(family);
        download.stream.shutdown(Shutdown::Write).unwrap();
        eventually("the client's FIN", || pod.netns.sh("ss -tnH").contains("CLOSE-WAIT"));
        server.write_all(&BODY).unwrap();
        drop(server);
        pod.await_zero_window();
        assert!(pod.netns.sh("ss -tnH").contains("LAST-ACK"));
        download
    };
    assert_told(lab, start, exactly);
}

#[test]
fn a_client_behind_a_shaper() {
    const SHAPER: &str = "root tbf rate 2mbit burst 4k latency 400ms";

    on_node(|lab| {
        for place in ["pod", "node"] {
            let start = |pod: &Pod, family| {
                match place {
                    "pod" => pod.netns.sh(format!("tc qdisc add dev eth0 {SHAPER}")),
                    _ => sh(format!("tc qdisc replace dev uplink {SHAPER}")),
                };
                // Unlike BBR, cubic keeps the queue full.
                let (mut server, download) = pod.connect(family);
                socket2::SockRef::from(&server).set_tcp_congestion(b"cubic").unwrap();
                setsockopt(&download.stream, sockopt::RcvBufForce, &(4 << 20)).unwrap();
                server.write_all(&BODY).unwrap();
                download
            };
            // What was in flight arrives, but too late to be acknowledged.
            assert_told(lab, start, |reported, missed| {
                assert!((missed..missed + 300_000).contains(&reported))
            });
        }
    });
}

#[test]
fn clients_behind_a_full_queue_in_the_pod() {
    on_node(|lab| {
        for (queue, reset) in
            [("latency 400ms", false), ("latency 400ms", true), ("latency 5s", true)]
        {
            let mut pod = lab.pod_with("web", json!({"deadline": "2s", "reset": reset}));
            pod.put_behind_nat();
            pod.netns.sh(format!("tc qdisc add dev eth0 root tbf rate 2mbit burst 4k {queue}"));
            let start = |(mut server, download): (TcpStream, Download)| {
                socket2::SockRef::from(&server).set_tcp_congestion(b"cubic").unwrap();
                setsockopt(&download.stream, sockopt::RcvBufForce, &(4 << 20)).unwrap();
                server.write_all(&BODY).map(|()| download.read_in_background(1 << 30)).unwrap()
            };
            let flows = FAMILIES.into_iter().flat_map(|family| pod.connect_many(family, 6));
            let readers = Vec::from_iter(Vec::from_iter(flows).into_iter().map(start));
            let log = pod.del().finish();
            let ends = Vec::from_iter(readers.into_iter().map(|reader| reader.join().end));
            assert_eq!(ends, [if reset { End::Reset } else { End::Hung }; 12], "{log:?}");
            assert_eq!(log.number("flowsReset"), if reset { 12 } else { 0 });
        }
    });
}

#[test]
fn a_retry_finishes_the_resets_of_a_del_that_was_killed() {
    on_node(|lab| {
        for is_remembered in [false, true] {
            let mut pod = lab.pod("web");
            pod.put_behind_nat();
            let flows = FAMILIES.map(|family| pod.connect(family));
            // No RST leaves, so the DEL goes on waiting for one to.
            pod.netns.sh("nft 'table inet loss { chain out { type filter hook output priority 0; oifname eth0 tcp flags rst drop; }; }'");
            let mut first = pod.call("DEL").spawn();
            flows.iter().for_each(|(server, _)| _ = server.peek(&mut [0]).unwrap_err());
            first.kill().unwrap();
            assert!(!first.wait().unwrap().success(), "the DEL had finished");
            pod.netns.sh("nft delete table inet loss");
            let begun = Path::new(agent::RUN_DIR).join("resets");
            if !is_remembered {
                fs::remove_dir_all(&begun).unwrap();
            }
            let log = pod.del().finish();
            let ends = flows.each_ref().map(|(_, client)| end_of(&client.stream));
            let expected = if is_remembered { (End::Reset, 2) } else { (End::Hung, 0) };
            assert_eq!((ends, log.number("flowsReset")), ([expected.0; 2], expected.1));
            assert_eq!(fs::read_dir(begun).into_iter().flatten().count(), 0);
        }
    });
}

/// The pod's sockets stay open, so this also shows that they do not block the link's deletion.
#[test]
fn five_thousand_open_flows() {
    on_node(|lab| {
        for (count, reset) in [(1, false), (2500, true)] {
            let mut pod = lab.pod_with("web", json!({"reset": reset}));
            pod.put_behind_nat();
            let flows: Vec<_> =
                FAMILIES.into_iter().flat_map(|family| pod.connect_many(family, count)).collect();
            let log = pod.del().finish();
            assert_eq!((log.outcome(), log.number("waitedMs")), ("idle", 0));
            let expected = if reset { End::Reset } else { End::Hung };
            assert_eq!(
                flows.iter().filter(|(_, client)| end_of(&client.stream) != expected).count(),
                0,
                "{log:?}"
            );
        }
    });
}

#[test]
fn a_pod_that_drops_our_segments_still_has_its_peers_told() {
    on_node(|lab| {
        let pod = lab.pod_with("web", json!({"deadline": "500ms"}));
        let download = pod.download(Family::V4);
        pod.netns.sh("nft 'table inet mesh { chain input { type filter hook input priority 0; iifname lo drop; }; }'");
        pod.await_zero_window();
        let log = pod.del().finish();
        assert_eq!((log.outcome(), log.number("flowsReset")), ("deadline", 1));
        download.read().assert_cut(End::Reset);
    });
}

/// A poke that happens to lie inside the socket's window can go unanswered too.
#[test]
fn peers_are_told_when_their_sockets_send_window_probes_and_answer_no_poke() {
    on_node(|lab| {
        let pod = lab.pod_with("web", json!({"deadline": "100ms"}));
        pod.netns.sh("nft 'table inet pokes { chain input { type filter hook input priority 0; iifname lo tcp flags & rst == 0 drop; }; }'");
        let crowd = Crowd::connect(&pod.netns, &lab.client, pod.ip(Family::V4), 200, 4000);
        let log = pod.del().finish();
        assert_eq!((crowd.count_hung(), log.number("flowsReset")), (0, 200), "{log:?}");
    });
}

#[test]
fn a_flow_that_its_peer_resets_is_never_called_drained() {
    on_node(|lab| {
        for family in FAMILIES {
            let pod = lab.pod("web");
            let (whole, mut cut) = (pod.download(family), pod.download(family));
            eventually("two zero windows", || {
                pod.netns.sh("ss -tnoH").matches("persist").count() == 2
            });
            let del = pod.del_and_hold();
            cut.stream.write_all(b"!").unwrap();
            let received = cut.read();
            received.assert_cut(End::Reset);
            assert_eq!(whole.read().lost(), 0);
            let log = del.finish();
            assert_eq!((log.outcome(), log.number("bytesLost")), ("peer-reset", received.lost()));
        }
    });
}

#[test]
fn nor_is_one_whose_socket_a_process_keeps() {
    on_node(|lab| {
        let pod = lab.pod("web");
        let (mut server, download) = pod.connect(Family::V4);
        server.write_all(&BODY).unwrap();
        let del = pod.del_and_hold();
        drop(download);
        let log = del.finish();
        assert_eq!((log.outcome(), log.field("bytesLost")), ("peer-reset", "unknown"));
    });
}

#[test]
fn a_close_with_unread_input_is_reported() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        let (mut server, mut download) = pod.connect(Family::V4);
        server.write_all(&BODY).unwrap();
        download.stream.write_all(b"unread").unwrap();
        server.peek(&mut [0]).unwrap();
        pod.await_zero_window();
        drop(server);
        assert_eq!(pod.del().finish().outcome(), "idle");
        let received = download.read();
        received.assert_cut(End::Reset);
        assert_eq!(agent::drain("web")["bytesLostBeforeHold"], received.lost());
    });
}

#[test]
fn a_last_word_that_finds_its_peer_gone_is_no_loss() {
    with_agent(|lab, _| {
        // An alert of TLS, the same after a GOAWAY, and a response.
        for (bytes, lost) in [(24, 0), (63, 0), (500, 500)] {
            let name = format!("web-{bytes}");
            let pod = lab.pod(&name);
            let (mut server, download) = pod.connect(Family::V4);
            drop(download);
            assert_eq!(std::io::Read::read(&mut server, &mut [0]).unwrap(), 0);
            // The bytes then leave with the FIN, so the peer's reset cannot come before the close.
            socket2::SockRef::from(&server).set_tcp_cork(true).unwrap();
            server.write_all(&BODY[..bytes]).map(|()| drop(server)).unwrap();
            eventually("the reset", || pod.netns.sh("ss -tnH").is_empty());
            pod.del().finish();
            assert_eq!(agent::drain(&name)["bytesLostBeforeHold"], lost);
        }
    });
}

/// No tumbling window of 5 s has all three cuts.
#[test]
fn every_such_close_of_the_last_seconds_is_reported() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        let mut downloads = Vec::new();
        let mut flows = pod.connect_many(Family::V4, 3);
        for (server, download) in &mut flows {
            server.write_all(&BODY).and_then(|()| download.stream.write_all(b"unread")).unwrap();
            server.peek(&mut [0]).unwrap();
        }
        eventually("zero windows", || pod.netns.sh("ss -tnoH").matches("persist").count() == 3);
        for ((server, download), pause) in flows.into_iter().zip([0, 4, 2]) {
            std::thread::sleep(std::time::Duration::from_secs(pause));
            drop(server);
            downloads.push(download);
        }
        pod.del().finish();
        let lost: usize = downloads.into_iter().map(|download| download.read().lost()).sum();
        assert_eq!(agent::drain("web")["bytesLostBeforeHold"], lost);
    });
}

#[test]
fn release_ends_holds_by_hand() {
    with_agent(|lab, _| {
        let [first, second] = ["a", "b"].map(|name| {
            let pod = lab.pod(name);
            let (download, del) = (pod.download(Family::V4), pod.del());
            agent::await_status(name, "held", true);
            (download, del)
        });
        for ((download, del), argument, name) in [(first, "default/a", "a"), (second, "--all", "b")]
        {
            assert!(!del.is_finished());
            assert_eq!(
                succeed(&mut agent::command(&["release", argument])),
                format!("released default/{name}\n")
            );
            assert_eq!(del.finish().outcome(), "released");
            download.read().assert_cut(End::Reset);
            assert_eq!(agent::drain(name)["reason"], "released by hand");
        }
    });
}
