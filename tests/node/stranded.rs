//! Hooks that no listener gets to answer.

use std::{io::Write, net::TcpListener, time::Duration};

use drain_tests::{
    agent::{self, Agent},
    exchanges::DECOY,
    gate::{self, ENDLESS, Hook, PORT},
    http,
    lab::{FAMILIES, Family, Pod},
    shell::{eventually, sh},
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{
    connections::{GET, say},
    on_node, rewrite, with_gates,
};

fn firewall(hook: &str, verdict: &str) -> String {
    format!(
        "nft 'table inet firewall {{ chain rules {{ type filter hook {hook} priority 0; tcp dport {PORT} {verdict}; }}; }}'"
    )
}

/// Waits for the agent to end the hook, which kubelet sees as a failure.
fn aborted(hook: Hook, pod: &Pod) -> serde_json::Value {
    eventually("the hook to end", || hook.is_over());
    assert!(!hook.join().0);
    agent::await_status(&pod.name, "gate", "listening");
    agent::gate(&pod.name)
}

#[test]
fn behind_a_firewall_the_gate_runs_as_usual() {
    with_gates(&[("web", "sleep=50m")], |lab, _agent| {
        let (pod, control) = (lab.gated_pod("web"), lab.pod("control"));
        assert!(agent::finding(&["web"], "path").starts_with("ok"));
        for (is_in_the_pod, family) in [false, true].into_iter().zip(FAMILIES) {
            if is_in_the_pod {
                pod.netns.sh(firewall("input", "drop"));
                control.netns.sh(firewall("input", "drop"));
            } else {
                sh(firewall("output", "drop"));
            }
            let hanging = Hook::call(&control);
            assert!(agent::finding(&["web"], "path").contains("dropped: a firewall"));
            let (mut server, mut client) = rewrite::connect(&pod, Family::V4);
            say(&mut client, &mut server, GET);
            let hook = Hook::call_over(&pod, family);
            let mut other = rewrite::connect(&pod, Family::V4);
            eventually("a response that says close", || rewrite::is_told(&mut other));
            assert!(!hook.is_over());
            server.write_all(DECOY.as_bytes()).and_then(|()| http::receive(&mut client)).unwrap();
            drop((client, other));
            let gate = aborted(hook, &pod);
            assert_eq!((&gate["outcome"], &gate["route"]), (&json!("drained"), &json!("dropped")));
            assert!(!hanging.is_over());
            sh("nft flush ruleset");
        }
    });
}

#[test]
fn one_that_was_dropped_while_no_agent_ran_is_ended_by_the_next() {
    with_gates(&[("web", "sleep=1")], |lab, first| {
        let pod = lab.gated_pod("web");
        sh(firewall("output", "drop"));
        drop(first);
        let hook = Hook::call(&pod);
        eventually("the call", || !sh("ss -tH state syn-sent").is_empty());
        let _second = Agent::start();
        assert_eq!(aborted(hook, &pod)["route"], "dropped");
    });
}

#[test]
fn one_that_gets_through_later_is_the_listeners_and_is_recorded_once() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        sh(firewall("output", "drop"));
        let hook = Hook::start(&pod);
        sh("nft flush ruleset");
        eventually("the handshake", || sh("ss -tH state syn-sent").is_empty());
        eventually("the listener to read it", || {
            pod.netns.sh("ss -tniH state established").starts_with("0 ")
                && pod.netns.sh("ss -tniH").contains("bytes_received")
        });
        assert_eq!(hook.release()["route"], "direct");
        assert_eq!(agent::list(&["history"], "gates").len(), 1);
    });
}

#[test]
fn one_whose_request_a_killed_agent_had_not_read_is_ended_by_the_next() {
    with_gates(&[("web", "sleep=50m")], |lab, first| {
        let pod = lab.gated_pod("web");
        first.signal(Signal::SIGSTOP);
        let hook = Hook::call(&pod);
        eventually("the request", || pod.netns.sh("ss -tniH").contains("bytes_received"));
        drop(first);
        assert!(pod.netns.sh("ss -tH").is_empty() && !hook.is_over());
        let _second = Agent::start();
        assert_eq!(aborted(hook, &pod)["route"], "direct");
    });
}

/// As under Kata, the pod's packets all leave its netns before any socket there gets them.
#[test]
fn a_pod_whose_sockets_are_elsewhere_gets_its_sleep() {
    with_gates(&[("kata", "sleep=3")], |lab, _agent| {
        let pod = lab.gated_pod("kata");
        pod.netns.sh(firewall("prerouting", "drop"));
        let gate = aborted(Hook::call(&pod), &pod);
        assert_eq!((&gate["outcome"], &gate["unproved"]), (&json!("slept"), &json!(["unwatched"])));
        assert!(gate["waitedMs"].as_u64() >= Some(3000));
    });
}

#[test]
fn a_strangers_call_to_a_running_pod_is_left_alone() {
    on_node(|lab| {
        gate::declare_with("running", "sleep=0", json!({"isTerminating": false}));
        gate::declare("ending", "sleep=2&min=2");
        let _agent = Agent::start();
        let pods = ["running", "ending"].map(|name| lab.gated_pod(name));
        sh(firewall("output", "drop"));
        let [strangers, hook] = pods.each_ref().map(Hook::call);
        aborted(hook, &pods[1]);
        assert!(!strangers.is_over());
    });
}

#[test]
fn doctor_tells_a_rejecting_firewall_and_a_proxy_that_keeps_the_call() {
    with_gates(&[("web", "sleep=0")], |lab, _agent| {
        let pod = lab.gated_pod("web");
        sh(firewall("output", "reject with tcp reset"));
        assert!(agent::finding(&["web"], "path").contains("refused: a firewall"));
        sh("nft flush ruleset");
        let proxy = pod.netns.enter(|| TcpListener::bind("0.0.0.0:4143")).unwrap();
        pod.netns.sh(firewall("prerouting", "redirect to :4143").replace("filter", "nat"));
        std::thread::spawn(move || {
            for mut stream in proxy.incoming().flatten() {
                stream.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
                let _ =
                    http::read_head(&mut stream).and_then(|_| stream.write_all(DECOY.as_bytes()));
            }
        });
        let finding = agent::finding(&["web"], "path");
        assert!(finding.starts_with("FAIL") && finding.contains("intercepted"), "{finding}");
    });
}
