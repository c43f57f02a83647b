//! A hold's cost follows the pod, and all of very many peers are reset. `cargo xtask bench resets`
//! has the largest sizes.

use std::{fs, net::TcpListener};

use drain_tests::{
    agent,
    crowd::Crowd,
    lab::{FAMILIES, Family, Pod},
    shell::{eventually, succeed},
    traffic::Received,
};
use serde_json::json;

use crate::{on_node, with_agent};

const EACH: usize = 10_000;

#[test]
fn twenty_thousand_stalled_peers_are_all_reset() {
    with_agent(|lab, _| {
        for (count, reset) in [(10, false), (EACH, true)] {
            let pod = lab.pod_with("web", json!({"deadline": 45, "reset": reset}));
            let crowds = FAMILIES
                .map(|family| Crowd::connect(&pod.netns, &lab.client, pod.ip(family), count, 4000));
            let del = pod.del();
            agent::await_status("web", "held", true);
            succeed(&mut agent::command(&["release", "web"]));
            let log = del.finish();
            let hung: usize = crowds.map(Crowd::count_hung).iter().sum();
            let expected = if reset { (0, 2 * count) } else { (2 * count, 0) };
            assert_eq!((hung, log.number("flowsReset")), expected, "{log:?}");
        }
    });
}

#[test]
fn when_there_is_no_time_for_all_the_report_counts_those_that_hang() {
    on_node(|lab| {
        let pod = lab.pod_with("web", json!({"deadline": "1ms"}));
        let crowd = Crowd::connect(&pod.netns, &lab.client, pod.ip(Family::V4), 3000, 4000);
        // Each send takes a millisecond, which stands for a pod with far more flows.
        let only_sends = "--output=/dev/null --follow-forks --seccomp-bpf --trace=sendto";
        let call = pod.call("DEL").traced(&format!("{only_sends} --inject=sendto:delay_enter=1ms"));
        let log = pod.finish_after(call.spawn()).finish();
        let (hung, not_reset) = (crowd.count_hung(), log.number("flowsNotReset"));
        assert!((1001..3000).contains(&hung), "{hung} hang: {log:?}");
        assert!((hung..hung + 100).contains(&not_reset), "{hung} hang: {log:?}");
        assert_eq!(log.number("flowsReset") + not_reset, 3000);
    });
}

#[test]
fn a_download_goes_on_while_thousands_of_idle_flows_are_reset_ahead_of_the_deadline() {
    on_node(|lab| {
        let pod = lab.pod_with("web", json!({"deadline": 6}));
        let _crowd = Crowd::connect(&pod.netns, &lab.client, pod.ip(Family::V4), 40_000, 0);
        let (download, del) = (pod.download(Family::V4), pod.del_and_hold());
        let open_sockets = || {
            let page =
                pod.netns.enter(|| fs::read_to_string("/proc/thread-self/net/sockstat")).unwrap();
            page.split_once("TCP: inuse ")
                .unwrap()
                .1
                .split(' ')
                .next()
                .unwrap()
                .parse::<usize>()
                .unwrap()
        };
        eventually("the first resets", || open_sockets() < 39_900);
        assert_eq!(download.read(), Received::WHOLE);
        assert_eq!(del.finish().field("bytesLost"), "0");
    });
}

#[test]
fn a_del_walks_the_nodes_socket_table_once_for_flows_and_once_for_handshakes() {
    with_agent(|lab, _| {
        let walks = |pod: &Pod| {
            let call =
                pod.call("DEL").traced("--output=/run/trace --trace=sendto --string-limit=64");
            let log = pod.finish_after(call.spawn()).finish();
            let trace = fs::read_to_string("/run/trace").unwrap();
            let count = |length| trace.matches(&format!("nlmsg_len={length},")).count();
            // Listeners have a small table of their own. A request ends with its mask of states.
            let of_listeners = trace.matches(r#"\x00\x04\x00\x00\x00\x00\x00\x00"], 76"#).count();
            (count(76) - of_listeners, count(72), log)
        };
        let pod = lab.pod_with("busy", json!({"deadline": "2s"}));
        let _download = pod.download(Family::V4);
        let (dumps, by_tuple, log) = walks(&pod);
        assert!(
            dumps == 1 && by_tuple > 3 && log.number("flowsReset") == 1,
            "{dumps}, {by_tuple}, {log:?}"
        );

        let pod = lab.pod("listening");
        let _listener = pod.listen(Family::V4);
        assert_eq!(walks(&pod).0, 1, "for its handshakes");

        let pod = lab.pod_with("busy-and-listening", json!({"deadline": "2s"}));
        let _download_and_listener = (pod.download(Family::V4), pod.listen(Family::V4));
        assert_eq!(walks(&pod).0, 2);

        let pod = lab.pod("listening-inside");
        pod.netns.sh("ip link set lo up");
        let _listener = pod.netns.enter(|| TcpListener::bind("127.0.0.1:0")).unwrap();
        assert_eq!(walks(&pod).0, 0);
    });
}
