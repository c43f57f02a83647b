//! The agent's memory with its Kubernetes client, 250 gated pods and a full history.

use drain_tests::{
    agent::{self, Agent},
    cluster::{self, ADMIN_CONFIG, Cluster, PodSpec},
    gate::Hook,
    lab::{Family, Lab},
    shell::eventually,
};
use serde_json::json;

use crate::stats::target;

const PODS: usize = 250;
const HISTORY: usize = 1000;

/// The pods' objects are in a real API server, on a node that has no kubelet.
pub fn run() {
    let cluster = Cluster::start();
    let lab = Lab::beside(cluster.client.clone());
    let names = Vec::from_iter((0..PODS).map(|index| format!("web-{index}")));
    let items = names.iter().map(|name| PodSpec::new(name, "workload").gate("").on_node("bench").0);
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "bench"}});
    cluster::create(
        &json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter([node].into_iter().chain(items))}),
    );
    let agent =
        Agent::spawn(agent::command(&["run", "--node-name=bench"]).env("KUBECONFIG", ADMIN_CONFIG));

    let at_start = agent.memory("VmHWM");
    let pods = Vec::from_iter(names.iter().map(|name| lab.pod(name)));
    eventually("the gates", || agent::metric("gates_listening") == Some(PODS as f64));
    let _connections = Vec::from_iter(pods.iter().map(|pod| pod.connect_many(Family::V4, 10)));
    let mut passing = lab.pod("passing");
    for index in 0..HISTORY {
        passing.name = format!("gone-{index}");
        passing.call("ADD").result();
        passing.call("DEL").output();
        passing.netns.remove();
        passing.netns = drain_tests::netns::Netns::create("passing");
    }
    let idle = agent.memory("VmRSS");
    let hooks = Vec::from_iter(pods.iter().map(Hook::call));
    eventually("the hooks", || {
        agent::sandboxes().iter().filter(|one| one["gate"] == "holding").count() == PODS
    });
    agent::get("/v1/terminations").and(agent::get("/metrics")).unwrap();
    hooks.into_iter().for_each(|hook| assert!(hook.join().0));

    eventually("the hooks' end", || {
        agent::sandboxes().iter().all(|one| one["gate"] == "listening")
    });

    let [at_start, idle, after, peak] =
        [at_start, idle, agent.memory("VmRSS"), agent.memory("VmHWM")]
            .map(|kib| kib as f64 / 1024.0);
    println!(
        "resident, MiB: {idle:.1}; after all hooks ran at once {after:.1}; of that the heap {:.1}",
        agent.memory("RssAnon") as f64 / 1024.0
    );
    target(
        format_args!("the peak is {at_start:.1} MiB at start and {peak:.1} in all, at most 20"),
        peak <= 20.0,
    );
}
