//! The plugin keeps to the CNI spec, and fails open.

use std::{fs, path::Path};

use drain_tests::{
    agent,
    cni::{Call, DelLog},
    lab::{self, Family, Spec},
    netns::Netns,
    shell::{sh, signal},
    traffic::{End, Received, end_of},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{on_node, with_agent};

const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

#[test]
fn every_verb_succeeds_for_every_version_with_no_agent_and_unreadable_settings() {
    on_node(|lab| {
        let pod = lab.pod_from("web", Spec { gets_add: false, ..Spec::default() });
        for version in VERSIONS {
            let previous = format!(
                r#"{{"ips": [],  "z": 1.0, "cniVersion":"{version}", "future": {{"big": 1e400}}}}"#
            );
            let call = |verb| {
                let mut call = pod.call(verb);
                let settings = r#""deadline": "soon", "reset": [], "mode": 7, "runDir": "here""#;
                call.config = format!(r#"{{"cniVersion": "{version}", "name": "lab", {settings}, "prevResult": {previous}}}"#).into();
                call
            };
            let added = call("ADD").output();
            assert!(added.status.success());
            assert_eq!(String::from_utf8(added.stdout).unwrap().trim_end(), previous);
            assert!(
                String::from_utf8(added.stderr).unwrap().contains(r#"warning: deadline = "soon""#)
            );
            assert_eq!(
                call("VERSION").result(),
                json!({"cniVersion": version, "supportedVersions": VERSIONS})
            );
            for verb in ["CHECK", "STATUS", "GC", "DEL", "DEL"] {
                assert_eq!(call(verb).result(), Value::Null, "{verb}");
            }
        }
    });
}

#[test]
fn errors_are_json_on_stdout() {
    on_node(|_| {
        let bare = |verb| Call::new(verb, &json!({"type": "cni-drain", "cniVersion": "0.4.0"}));
        assert_eq!(bare("ADD").result(), json!({"cniVersion": "0.4.0"}));
        let mut garbled = bare("ADD");
        garbled.config.pop();
        for (call, code) in [(bare("FLY"), 4), (garbled, 6)] {
            let output = call.output();
            assert!(!output.status.success());
            assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["code"], code);
        }
    });
}

#[test]
fn del_succeeds_whatever_it_is_given() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        for config in ["", "null", "[1]", "{\"deadline\":", "\u{0}\u{1}"] {
            let mut call = pod.call("DEL");
            call.config = config.into();
            assert!(
                DelLog::of(&call.output())
                    .0
                    .contains("DEL skipped: the config is not a JSON object")
            );
        }
        sh("mkfifo /run/fifo; touch /run/plain");
        for (path, reason) in [
            ("/run/netns/vanished", "is gone"),
            ("/run/fifo", "not a network namespace"),
            ("/run/plain", "not a network namespace"),
            ("/proc/self/ns/uts", "not a network namespace"),
        ] {
            let log = DelLog::of(&pod.call("DEL").set("CNI_NETNS", path).output());
            assert!(log.outcome() == "unknown" && log.0.contains(reason), "{log:?}");
        }
        assert_eq!(DelLog::of(&pod.call("DEL").set("CNI_NETNS", "").output()).0, "");
    });
}

#[test]
fn the_hosts_own_netns_is_never_touched() {
    on_node(|lab| {
        let pod = lab.pod_with("web", json!({"idleAfter": "never"}));
        let listener = lab.client.enter(|| std::net::TcpListener::bind("192.0.2.2:80")).unwrap();
        let from_host = lab::dial(&Netns::at("/proc/1/ns/net"), listener.local_addr().unwrap());
        let log = DelLog::of(
            &pod.call("DEL")
                .set("CNI_NETNS", "/proc/1/ns/net")
                .set("CNI_IFNAME", "uplink")
                .output(),
        );
        assert!(log.0.contains("the host's own") && log.number("waitedMs") == 0, "{log:?}");
        assert_eq!(end_of(&from_host), End::Hung, "the flow should still be open");
    });
}

#[test]
fn a_closed_stderr_does_not_stop_a_hold() {
    with_agent(|lab, _| {
        let pod = lab.pod_with("web", json!({"deadline": 45, "typo": 1}));
        let download = pod.download(Family::V4);
        let mut running = pod.call("DEL").spawn();
        drop(running.stderr.take());
        pod.await_hold();
        assert_eq!(download.read(), Received::WHOLE);
        assert!(running.wait().unwrap().success());
        assert_eq!(agent::drain("web")["outcome"], "drained");
    });
}

#[test]
fn a_crash_or_a_hang_lets_the_pod_go() {
    on_node(|lab| {
        for crash in [Signal::SIGABRT, Signal::SIGSEGV] {
            let pod = lab.pod("web");
            let _download = pod.download(Family::V4);
            let running = pod.call("DEL").spawn();
            pod.await_hold();
            signal(&running, crash);
            assert_eq!(pod.finish_after(running).finish().outcome(), "unknown");
        }
        // Reading this record blocks for ever.
        let pod = lab.pod_with("stuck", json!({"deadline": "100ms"}));
        let record = Path::new(agent::RUN_DIR).join("sandboxes/id-stuck@eth0.json");
        fs::remove_file(&record).unwrap();
        sh(format!("mkfifo {}", record.display()));
        assert!(pod.del().finish().0.contains("DEL ran out of time"));
    });
}
