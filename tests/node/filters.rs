//! Filters that something has removed or bypassed.

use drain_tests::{
    agent::{self, Agent},
    exchanges::DECOY,
    gate::{self, Hook},
    lab::{Family, Pod},
    shell::eventually,
};
use serde_json::json;

use crate::{
    connections::{AT_ONCE, GET, await_acknowledgements, say, unproved},
    on_node, with_gates,
};

fn has_filter(pod: &Pod, direction: &str) -> bool {
    pod.netns.sh(format!("tc filter show dev eth0 {direction}")).contains("drain_gate")
}

#[test]
fn each_is_put_back_with_no_hook_called_and_the_pod_is_unwatched_for_a_while() {
    let directions = ["ingress", "egress"];
    with_gates(&directions.map(|name| (name, AT_ONCE)), |lab, _agent| {
        let pods = directions.map(|direction| {
            let pod = lab.gated_pod(direction);
            let listener = pod.listen(Family::V4);
            assert_eq!(unproved(&pod), [""; 0]);
            assert!(agent::finding(&[direction], "filters").starts_with("ok"));
            pod.netns.sh(format!("tc filter delete dev eth0 {direction}"));
            (pod, listener)
        });
        for (pod, _) in &pods {
            eventually("the filter", || has_filter(pod, &pod.name));
            let finding = agent::finding(&[&pod.name], "filters");
            assert!(finding.starts_with("warn") && finding.contains("put back"), "{finding}");
            let (mut server, mut client) = pod.connect(Family::V4);
            say(&mut client.stream, &mut server, GET);
            assert_eq!(unproved(pod), ["request", "unwatched"]);
        }
    });
}

#[test]
fn while_they_are_bypassed_every_connection_is_unknown_and_doctor_fails() {
    with_gates(&[("web", AT_ONCE)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        gate::bypass_filters(&pod);
        let (mut server, mut client) = pod.connect(Family::V4);
        say(&mut client.stream, &mut server, GET);
        say(&mut server, &mut client.stream, DECOY);
        await_acknowledgements(&pod);
        assert_eq!(unproved(&pod), ["unknown-protocol", "unwatched"]);
        let finding = agent::finding(&["web"], "filters");
        assert!(finding.starts_with("FAIL") && finding.contains("bypassed"), "{finding}");
    });
}

#[test]
fn a_call_from_inside_the_pod_tests_them_too() {
    on_node(|lab| {
        let names = ["seen", "bypassed"];
        for name in names {
            gate::declare_with(name, "", json!({"innerHook": {"query": "sleep=0&quiet=0"}}));
        }
        let _agent = Agent::start();
        let pods = names.map(|name| lab.gated_pod(name));
        gate::bypass_filters(&pods[1]);
        let outcomes = pods.map(|pod| {
            let _listener = pod.listen(Family::V4);
            pod.netns.sh("ip link set lo up");
            let gate = ([127, 0, 0, 1], gate::PORT).into();
            pod.netns.enter(|| drain_tests::http::get(gate, "/cni-drain")).unwrap();
            agent::gate(&pod.name)["unproved"].clone()
        });
        assert_eq!(outcomes, [json!([]), json!(["unwatched"])]);
    });
}

#[test]
fn those_that_went_while_no_agent_ran_leave_the_pod_unwatched() {
    with_gates(&[("kept", AT_ONCE), ("removed", AT_ONCE)], |lab, first| {
        let pods = ["kept", "removed"].map(|name| lab.gated_pod(name));
        let _listeners = pods.each_ref().map(|pod| pod.listen(Family::V4));
        first.stop();
        pods[1].netns.sh("tc qdisc delete dev eth0 clsact");
        let _second = Agent::start();
        let found = pods.each_ref().map(|pod| {
            agent::await_status(&pod.name, "gate", "listening");
            eventually("the filters", || has_filter(pod, "ingress"));
            Hook::call(pod).gate()["unproved"].clone()
        });
        assert_eq!(found, [json!([]), json!(["unwatched"])]);
    });
}
