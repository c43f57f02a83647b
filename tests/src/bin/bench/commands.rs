//! Each command of the kubectl plugin and of the agent, and a pod's start under the label, at a usual
//! size and at ten times that.

use std::{collections::BTreeMap, fs, process::Command};

use drain_tests::{
    agent,
    cluster::{self, Cluster, PodSpec, kubectl},
    lab::{Family, Lab},
    netns::Netns,
    shell::{eventually, succeed},
};
use serde_json::{Value, json};

use crate::stats::{Samples, in_turn, ratio_at_most, target};

/// Pods on the node, and Deployments in the namespace. History has four times as many records.
const SIZES: [usize; 2] = [25, 250];

const OF_PLUGIN: [&str; 8] = [
    "report",
    "report deployment/web-0 --wait",
    "explain gone-0",
    "preview",
    "preview -f /run/all.json",
    "inject -f /run/all.json",
    "status",
    "doctor",
];

const OF_AGENT: [&str; 6] =
    ["status", "history", "flows pod-0", "release --all", "doctor", "install"];

pub fn run() {
    let cluster = Cluster::with_chart(&["gate.inject=true"]);
    starts(&cluster);
    let lab = Lab::beside(cluster.client.clone());
    let (mut running, mut objects, mut passing) = (Vec::new(), Vec::new(), lab.pod("passing"));
    let mut times: BTreeMap<String, [Samples; 2]> = BTreeMap::new();
    for (column, size) in SIZES.into_iter().enumerate() {
        let first = running.len();
        let deployment = |index| {
            PodSpec::new(&format!("web-{index}"), "workload").controlled_by(
                "apps/v1",
                "Deployment",
                json!({"replicas": 0}),
            )
        };
        objects.extend((first..size).map(deployment));
        cluster::create(&list(&objects[first..]));
        fs::write("/run/all.json", list(&objects).to_string()).unwrap();
        for index in first..size {
            let pod = lab.pod(&format!("pod-{index}"));
            running.push((pod.connect_many(Family::V4, 10), pod));
        }
        for index in 4 * first..4 * size {
            passing.name = format!("gone-{index}");
            passing.call("ADD").result();
            passing.call("DEL").output();
            passing.netns.remove();
            passing.netns = Netns::create("passing");
        }
        kubectl(&format!("rollout status deployment/web-{}", size - 1));
        let mut time = |name: String, mut command: Command| {
            let samples = &mut times.entry(name).or_default()[column];
            (0..7).for_each(|_| samples.time_ms(|| drop(command.output().unwrap())));
        };
        let mut rival = cluster::tool("kubectl");
        rival.args(["get", "deployments"]);
        time("kubectl get deployments".to_owned(), rival);
        for words in OF_PLUGIN {
            // History keeps only its newest records.
            let typed = words.replace("gone-0", &passing.name);
            succeed(&mut cluster::plugin(&typed));
            time(format!("kubectl cni-drain {words}"), cluster::plugin(&typed));
        }
        for words in OF_AGENT {
            time(format!("drain-agent {words}"), agent::command(&Vec::from_iter(words.split(' '))));
        }
    }
    println!("| command | {} pods, ms | {} pods, ms |", SIZES[0], SIZES[1]);
    times
        .iter()
        .for_each(|(name, [usual, large])| println!("| {name} | {usual:.0} | {large:.0} |"));
    let growth =
        times.values().map(|[usual, large]| large.median() / usual.median()).fold(0.0, f64::max);
    target(
        format_args!("ten times the size takes at most {growth:.1} times as long, of 10"),
        growth <= 10.0,
    );
}

fn list(items: &[Value]) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

fn starts(cluster: &Cluster) {
    let pods = |pod: PodSpec| [pod.clone().labelled("enabled"), pod];
    let one = PodSpec::new("web", "workload").set(&["metadata", "namespace"], "default".into());
    let has_gate =
        |pod: &PodSpec| cluster::dry_run_quickly(&pod.0).to_string().contains("/cni-drain?");
    eventually("the policy", || has_gate(&pods(one.clone())[0]));
    for containers in [1, 10] {
        let add = |pod: PodSpec, number| {
            pod.sidecar(json!(["true"])).container("name", format!("c{number}").into())
        };
        let (both, mut times) =
            (pods((1..containers).fold(one.clone(), add)), <[Samples; 2]>::default());
        for side in in_turn::<2>(100) {
            times[side].time_ms(|| assert_eq!(has_gate(&both[side]), side == 0));
        }
        println!(
            "admitting a pod of {containers} containers, ms: with the label {:.1}, without {:.1}",
            times[0], times[1]
        );
    }
    let mut times: [Samples; 2] = Default::default();
    for (number, side) in in_turn::<2>(8).enumerate() {
        let pod = pods(one.clone())[side].clone().named(&format!("started-{number}"));
        times[side].time_ms(|| drop(cluster.start_pods([pod])));
    }
    println!("until a pod serves, ms: with the label {:.0}, without {:.0}", times[0], times[1]);
    // kubelet looks at its containers once a second.
    let slowest = times[1].percentile(100) / times[1].median();
    ratio_at_most(
        "a labelled pod's start, over a plain one's",
        &times[0],
        &times[1],
        slowest.max(1.1),
    );
    kubectl("delete pods --all");
}
