//! A rolling update under load, with no hook, a sleep and the gate.

use std::{thread::sleep, time::Duration};

use drain_tests::{
    cluster::{self, Cluster, PodSpec, kubectl},
    load::Load,
    shell::sh,
};

use serde_json::json;

use crate::stats::{Samples, in_turn, ratio_at_most, target};

struct Case {
    name: &'static str,
    keeps_alive: bool,
    hook: fn(PodSpec) -> PodSpec,
    rollouts: usize,
}

const CASES: [Case; 8] = [
    Case { name: "keep-alive-gate", keeps_alive: true, hook: |pod| pod.gate(""), rollouts: 20 },
    Case { name: "keep-alive-sleep-15", keeps_alive: true, hook: |pod| pod.sleep(15), rollouts: 3 },
    Case { name: "keep-alive-no-hook", keeps_alive: true, hook: |pod| pod, rollouts: 3 },
    Case {
        name: "keep-alive-leave",
        keeps_alive: true,
        hook: |pod| pod.gate("?keepAlive=leave"),
        rollouts: 3,
    },
    Case { name: "gate", keeps_alive: false, hook: |pod| pod.gate(""), rollouts: 3 },
    Case { name: "sleep-15", keeps_alive: false, hook: |pod| pod.sleep(15), rollouts: 3 },
    Case { name: "no-hook", keeps_alive: false, hook: |pod| pod, rollouts: 3 },
    Case { name: "sleep-15-labelled", keeps_alive: false, hook: labelled, rollouts: 3 },
];

fn labelled(pod: PodSpec) -> PodSpec {
    let pod = pod.sleep(15).container("ports", json!([{"containerPort": cluster::HTTP_PORT}]));
    pod.set(&["metadata", "labels", "cni-drain/gate"], "replace-sleep".into())
}

pub fn run() {
    let cluster = Cluster::with_chart(&["gate.inject=true"]);
    let mut seconds: [Samples; 8] = Default::default();
    let mut failures: [Vec<usize>; 8] = Default::default();
    let mut requests = [0; 8];
    for (turn, index) in in_turn::<8>(CASES[0].rollouts).enumerate() {
        let case = &CASES[index];
        if failures[index].len() == case.rollouts {
            continue;
        }
        // New pods each time, because a gate would take the time between rollouts for sparse traffic.
        let (name, port) = (format!("{}-{turn}", case.name), 30080 + turn as u16);
        let address = cluster::deploy((case.hook)(PodSpec::new(&name, "workload")), 2, port);
        let load = Load {
            clients: 10,
            interval: Duration::from_millis(50),
            path: "/",
            keeps_alive: case.keeps_alive,
        };
        let ((), tally) = load.during(&cluster.client, address, || {
            seconds[index].push(cluster::roll(&name));
            // A request that is lost with its pod shows only later.
            sleep(Duration::from_secs(2));
        });
        kubectl(&format!("delete deployment/{name} service/{name} --wait=false"));
        failures[index].push(tally.failed);
        requests[index] += tally.sent;
    }

    println!("| case | requests | failed in each rollout | old pods gone after, s |");
    for (index, case) in CASES.iter().enumerate() {
        println!(
            "| {} | {} | {:?} | {:.1} |",
            case.name, requests[index], failures[index], seconds[index]
        );
    }
    for (gate, sleep) in [(0, 1), (4, 5), (7, 5)] {
        let name = CASES[gate].name;
        target(
            format_args!("{name} fails no request"),
            failures[gate].iter().all(|&failed| failed == 0),
        );
        ratio_at_most(
            &format!("{name}'s time to the sleep's"),
            &seconds[gate],
            &seconds[sleep],
            0.333,
        );
    }
    print!(
        "the agent in its pod: {}",
        sh("grep -h VmHWM $(grep -l '^Name:.drain-agent' /proc/[0-9]*/status 2>/dev/null)")
    );
}
