//! Filters that something has removed or bypassed, or that share the interface with a qdisc.

use aya::maps::{HashMap, Map, MapData};
use drain_ebpf::{PendingCall, Tuple};
use drain_tests::{
    agent::{self, Agent},
    exchanges::DECOY,
    filters::{self, DIRECTIONS, Direction},
    gate::{self, ENDLESS, Hook},
    lab::{Family, Pod},
    shell::{eventually, wait_for},
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{
    connections::{AT_ONCE, GET, await_acknowledgements, say, unproved},
    count::map_entries,
    on_node, rewrite, with_gates,
};

fn has_filter(pod: &Pod, direction: Direction) -> bool {
    !filters::ids(&pod.netns, "eth0", direction).is_empty()
}

#[test]
fn each_is_put_back_with_no_hook_called_and_the_pod_is_unwatched_for_a_while() {
    with_gates(&DIRECTIONS.map(|one| (one.name(), AT_ONCE)), |lab, _agent| {
        let pods = DIRECTIONS.map(|direction| {
            let pod = lab.gated_pod(direction.name());
            let listener = pod.listen(Family::V4);
            assert_eq!(unproved(&pod), [""; 0]);
            assert!(agent::finding(&[&pod.name], "filters").starts_with("ok"));
            filters::remove(&pod.netns, direction);
            (pod, listener)
        });
        for ((pod, _), direction) in pods.iter().zip(DIRECTIONS) {
            eventually("the filter", || has_filter(pod, direction));
            let finding = agent::finding(&[&pod.name], "filters");
            assert!(finding.starts_with("warn") && finding.contains("put back"), "{finding}");
            let (mut server, mut client) = pod.connect(Family::V4);
            say(&mut client.stream, &mut server, GET);
            assert_eq!(unproved(pod), ["request", "unwatched"]);
        }
    });
}

#[test]
fn while_they_are_bypassed_every_connection_is_unknown_and_doctor_says_so() {
    with_gates(&[("web", AT_ONCE)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        filters::bypass(&pod.netns);
        let (mut server, mut client) = pod.connect(Family::V4);
        say(&mut client.stream, &mut server, GET);
        say(&mut server, &mut client.stream, DECOY);
        await_acknowledgements(&pod);
        assert_eq!(unproved(&pod), ["unknown-protocol", "unwatched"]);
        let finding = agent::finding(&["web"], "filters");
        // Only under tcx can they be moved to the front.
        let level = if filters::has_tcx() { "warn" } else { "FAIL" };
        assert!(finding.starts_with(level) && finding.contains("bypassed"), "{finding}");
        drop((server, client));
        let (mut server, mut client) = pod.connect(Family::V4);
        say(&mut client.stream, &mut server, GET);
        assert_eq!(unproved(&pod).contains(&json!("request")), filters::has_tcx());
    });
}

/// As when the call comes between the listener's bind and the entries that the filters need.
#[test]
fn a_missed_call_is_a_fault_only_if_they_miss_the_next_one_too() {
    with_gates(&[("web", ENDLESS)], |lab, agent| {
        let pod = lab.gated_pod("web");
        agent.signal(Signal::SIGSTOP);
        let hook = Hook::call(&pod);
        eventually("the call", || map_entries("drain_node_calls") == 1);
        let calls = MapData::from_pin(format!("{}/drain_node_calls", agent::PIN_DIR)).unwrap();
        let mut calls = HashMap::<_, Tuple, PendingCall>::try_from(Map::HashMap(calls)).unwrap();
        let call = calls.keys().next().unwrap().unwrap();
        calls.remove(&call).unwrap();
        agent.signal(Signal::SIGCONT);
        agent::await_status("web", "gate", "holding");
        hook.release();
        let finding = agent::finding(&["web"], "filters");
        assert!(finding.starts_with("ok"), "{finding}");

        filters::bypass(&pod.netns);
        Hook::start(&pod).release();
        if filters::has_tcx() {
            agent::await_fault("gate");
        }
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
        filters::bypass(&pods[1].netns);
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
        DIRECTIONS.into_iter().for_each(|one| filters::remove(&pods[1].netns, one));
        let _second = Agent::start();
        let found = pods.each_ref().map(|pod| {
            agent::await_status(&pod.name, "gate", "listening");
            eventually("the filters", || has_filter(pod, Direction::Ingress));
            Hook::call(pod).gate()["unproved"].clone()
        });
        assert_eq!(found, [json!([]), json!(["unwatched"])]);
    });
}

/// Waits until the agent has attached the filters, or has said why not.
fn why_no_filters(pod: &Pod) -> Option<String> {
    wait_for("the filters, or a problem", || {
        let problem = agent::sandbox(&pod.name)?["gateProblems"][0].as_str().map(str::to_owned);
        problem.map(Some).or(has_filter(pod, Direction::Ingress).then_some(None))
    })
}

#[test]
fn a_pod_or_its_runtime_can_add_a_qdisc() {
    on_node(|lab| {
        let cases = [
            (
                "init",
                json!({"isTerminating": false, "mayAddQdisc": true}),
                "clsact",
                Some("NET_ADMIN"),
            ),
            (
                "kata",
                json!({"isTerminating": false, "runtimeClass": "kata"}),
                "ingress",
                Some("gate.runtimeClasses"),
            ),
            ("control", json!({"isTerminating": false, "runtimeClass": "gpu"}), "ingress", None),
        ];
        cases.iter().for_each(|(name, facts, ..)| gate::declare_with(name, "", facts.clone()));
        let _agent = Agent::start_with(&["--gate-runtime-classes=gpu"]);
        for (name, _, qdisc, cause) in cases {
            let pod = lab.pod(name);
            let (problem, expected) = (why_no_filters(&pod), cause.filter(|_| !filters::has_tcx()));
            let is_named = |(problem, cause): (&String, &str)| problem.contains(cause);
            assert_eq!(problem.is_some(), expected.is_some(), "{problem:?}");
            assert!(problem.as_ref().zip(expected).is_none_or(is_named), "{problem:?}");
            let added =
                pod.netns.sh(format!("tc qdisc add dev eth0 {qdisc} && echo added || true"));
            assert_eq!(added.contains("added"), filters::has_tcx() || cause.is_some(), "{name}");
        }
    });
}

#[test]
fn beside_an_ingress_qdisc_that_came_first_they_work_or_are_reported() {
    on_node(|lab| {
        gate::declare_with("web", "sleep=50m&min=50m", json!({"isTerminating": false}));
        let pod = lab.pod("web");
        pod.netns.sh("tc qdisc add dev eth0 ingress");
        let _agent = Agent::start();
        let problem = why_no_filters(&pod);
        assert_eq!(pod.netns.sh("tc filter show dev eth0 ingress"), "");
        if filters::has_tcx() {
            agent::await_status("web", "gate", "listening");
            rewrite::start_hook(&pod, &mut rewrite::connect(&pod, Family::V4)).release();
        } else {
            assert!(problem.unwrap().contains("it has an ingress qdisc"));
            assert!(agent::finding(&["web"], "gate").starts_with("FAIL"));
        }
    });
}
