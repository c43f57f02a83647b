//! The report says which peers were reset, however the DEL ends.

use std::process::{Child, Command};

use drain_tests::{
    agent,
    lab::{FAMILIES, Family},
    shell::{self, eventually},
    traffic::{End, Received},
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{on_node, with_agent};

const TRACE: &str = "/run/trace";

/// Makes system calls of a running DEL's main thread fail.
fn inject(del: &Child, fault: &str) -> Child {
    let (fault, pid) = (format!("--inject={fault}"), del.id().to_string());
    Command::new("strace")
        .args(["--quiet=all", "--output", TRACE, &fault, "--attach", &pid])
        .spawn()
        .unwrap()
}

fn stall_until_the_watchdog(del: &Child) {
    shell::signal(del, Signal::SIGSTOP);
    let alarm = format!("ShdPnd:\t{:016x}", 1 << (Signal::SIGALRM as u32 - 1));
    eventually("the watchdog", || {
        std::fs::read_to_string(format!("/proc/{}/status", del.id())).unwrap().contains(&alarm)
    });
    shell::signal(del, Signal::SIGCONT);
}

#[test]
fn a_reset_that_does_not_leave_the_pod_is_not_counted_as_one() {
    with_agent(|lab, _| {
        for family in FAMILIES {
            let pod = lab.pod_with("web", json!({"deadline": "200ms"}));
            let [told, blocked] = [(); 2].map(|()| pod.download(family));
            let port = blocked.stream.peer_addr().unwrap().port();
            pod.netns.sh(format!(
                "nft 'table inet wall {{ chain output {{ type filter hook output priority 0; tcp sport {port} tcp flags rst drop; }}; }}'"
            ));
            let log = pod.del().finish();
            assert_eq!((log.number("flowsReset"), log.number("flowsNotReset")), (1, 1));
            let listed = &agent::drain("web")["notReset"];
            assert_eq!(listed[0]["peer"], blocked.stream.local_addr().unwrap().to_string());
            assert_eq!([told.read().end, blocked.read().end], [End::Reset, End::Hung]);
        }
        assert_eq!(agent::metric("flows_not_reset_total"), Some(2.0));
    });
}

#[test]
fn a_del_that_is_stuck_crashes_or_is_told_to_stop_still_leaves_its_line_and_record() {
    with_agent(|lab, _| {
        for (name, signal, cause) in [
            ("stuck", None, "ran out of time"),
            ("crashed", Some(Signal::SIGSEGV), "crashed"),
            ("stopped", Some(Signal::SIGTERM), "told to stop"),
        ] {
            let pod =
                lab.pod_with(name, json!({"deadline": if signal.is_some() { 45 } else { 3 }}));
            let (download, del) = (pod.download(Family::V4), pod.call("DEL").spawn());
            pod.await_hold();
            signal.into_iter().for_each(|signal| shell::signal(&del, signal));
            if signal.is_none() {
                stall_until_the_watchdog(&del);
            }
            let del = pod.finish_after(del);
            let drain = agent::drain(name);
            let log = del.finish();
            assert_eq!((log.outcome(), log.number("flowsNotReset")), ("unknown", 1), "{log:?}");
            assert!(
                log.0.contains(cause) && drain["reason"].as_str().unwrap().contains(cause),
                "{log:?}"
            );
            assert!(
                drain["bytesQueued"].as_u64().unwrap() > 1 << 20 && drain["bytesLost"].is_null()
            );
            download.read().assert_cut(End::Hung);
        }
    });
}

#[test]
fn a_hold_goes_on_after_reads_of_sock_diag_fail() {
    on_node(|lab| {
        for (name, fault) in [
            ("send", "sendto:error=ENOBUFS:when=1..8"),
            ("receive", "recvfrom:error=EIO:when=1..8"),
        ] {
            let pod = lab.pod_with(name, json!({"deadline": 45, "silentAfter": 45}));
            let ((_idle, bystander), download) =
                (pod.connect(Family::V4), pod.download(Family::V4));
            let del = pod.call("DEL").spawn();
            pod.await_hold();
            let _ = std::fs::remove_file(TRACE);
            let mut tracer = inject(&del, fault);
            let del = pod.finish_after(del);
            eventually("the failures", || {
                std::fs::read_to_string(TRACE).unwrap_or_default().matches("INJECTED").count() == 8
            });

            assert_eq!(download.read(), Received::WHOLE);
            let log = del.finish();
            assert!(log.outcome() == "drained" && log.0.contains("the hold goes on"), "{log:?}");
            assert_eq!(bystander.read().end, End::Reset);
            tracer.wait().unwrap();
        }
    });
}

#[test]
fn a_first_read_that_fails_is_tried_again_and_one_that_always_fails_is_reported() {
    on_node(|lab| {
        for (when, outcome, end) in [("1", "deadline", End::Reset), ("1+", "unknown", End::Hung)] {
            let pod = lab.pod_with("web", json!({"deadline": "200ms"}));
            let download = pod.download(Family::V4);
            let call = pod
                .call("DEL")
                .traced(&format!("--output=/dev/null --inject=sendto:error=ENOBUFS:when={when}"));
            assert_eq!(pod.finish_after(call.spawn()).finish().outcome(), outcome);
            download.read().assert_cut(end);
        }
    });
}
