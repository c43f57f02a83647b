//! An app that wants the gate's port, and has not declared it.

use std::net::{TcpListener, UdpSocket};

use drain_tests::{
    agent::{self, Agent},
    gate::{self, PORT},
    lab::Pod,
    shell::eventually,
};
use serde_json::json;

use crate::on_node;

fn can_listen(pod: &Pod, address: &str) -> bool {
    pod.netns.enter(|| TcpListener::bind((address, PORT))).is_ok()
}

fn is_reported(pod: &Pod) -> bool {
    agent::sandbox(&pod.name).unwrap()["gateProblems"].to_string().contains("was refused port 9755")
}

#[test]
fn it_is_told_and_gets_the_port_if_it_cannot_do_without() {
    on_node(|lab| {
        for (name, has_crashed) in [("innocent", true), ("copes", false), ("crashes", true)] {
            gate::declare_with(
                name,
                "",
                json!({"isTerminating": false, "hasCrashed": has_crashed}),
            );
        }
        let _agent = Agent::start();
        drain_tests::enter_cgroup("pods");
        let [innocent, copes, crashes] =
            ["innocent", "copes", "crashes"].map(|name| lab.gated_pod(name));
        innocent.netns.enter(|| UdpSocket::bind(("0.0.0.0", PORT))).unwrap();
        assert!(can_listen(&lab.pod("no-hook"), "0.0.0.0"));
        assert!(!can_listen(&copes, "0.0.0.0"));
        // The agent hears of a bind before the kernel has judged it, so even the first may succeed.
        eventually("the port", || can_listen(&crashes, "::"));
        eventually("the reports", || is_reported(&copes) && is_reported(&crashes));
        assert!(!can_listen(&copes, "0.0.0.0") && !is_reported(&innocent));
    });
}
