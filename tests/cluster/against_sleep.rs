//! Stops in which kubelet or a missing agent matters, each beside no hook and `sleep 15`.

use drain_tests::{
    agent,
    cluster::{self, Cluster, Pod, PodSpec, kubectl},
    http, isolated,
    shell::{eventually, succeed},
};
use nix::sys::signal::Signal;
use serde_json::json;

/// Three servers that exit at SIGTERM. The last has the gate.
fn start_rivals(cluster: &Cluster, name: &str) -> [Pod; 3] {
    let server = |hook| PodSpec::new(&format!("{name}-{hook}"), "workload");
    let pods =
        cluster.start_pods([server("no-hook"), server("sleep").sleep(15), server("gate").gate("")]);
    agent::await_status(&pods[2].name, "gate", "listening");
    pods
}

/// Each has a request of 8 s running when `stop` is called.
#[track_caller]
fn assert_only_no_hook_fails(cluster: &Cluster, pods: &[Pod; 3], stop: impl FnOnce(&str)) {
    let streams = pods.each_ref().map(|pod| {
        let mut stream = cluster.client.enter(|| http::connect(pod.address())).unwrap();
        http::send(&mut stream, "/think/8").map(|()| stream).unwrap()
    });
    stop(&pods.each_ref().map(|pod| pod.name.as_str()).join(" "));
    assert_eq!(streams.map(|mut stream| http::receive(&mut stream).is_ok()), [false, true, true]);
}

fn delete(names: &str) {
    kubectl(&format!("delete pod {names} --wait=false"));
}

fn await_no_agent() {
    eventually("the agent to go", || agent::get("/healthz").is_none());
}

#[test]
fn kubelet_stops_a_pod_that_nobody_deleted() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        assert_only_no_hook_fails(&cluster, &start_rivals(&cluster, "due"), |names| {
            cluster::patch(&format!("pod {names}"), &json!({"spec": {"activeDeadlineSeconds": 1}}));
        });
        let gate = agent::gate("due-gate");
        assert_eq!((&gate["outcome"], &gate["heldBy"]), (&json!("drained"), &json!("request")));
    });
}

#[test]
fn the_agent_is_killed_in_mid_gate_or_is_being_replaced() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        assert_only_no_hook_fails(&cluster, &start_rivals(&cluster, "killed"), |names| {
            delete(names);
            agent::await_status("killed-gate", "gate", "holding");
            agent::signal(Signal::SIGKILL);
        });
        assert!(cluster::event("killed-gate", "GateMissed").contains("no agent answered"));

        let pods = start_rivals(&cluster, "replaced");
        let long = PodSpec::new("long-sleep", "workload").gate("?sleep=60");
        let [long] =
            cluster.start_pods([long.set(&["spec", "terminationGracePeriodSeconds"], 120.into())]);
        agent::await_status("long-sleep", "gate", "listening");
        // This takes the pins too, as on a host with no bpffs.
        cluster::apply_chart(&["nodeSelector.no-node=has-this"]);
        await_no_agent();
        assert_only_no_hook_fails(&cluster, &pods, |names| {
            delete(&format!("{names} {}", long.name));
            cluster::apply_chart(&[]);
        });
        cluster::await_agent();
        // The new agent takes the call over. It lacks what the pins knew, so it waits for a minute.
        agent::await_status("long-sleep", "gate", "holding");
        succeed(&mut agent::command(&["release", "long-sleep"]));
        assert_eq!(agent::gate("long-sleep")["outcome"], "released");
        long.await_gone();
    });
}

#[test]
fn the_agent_cannot_start_or_was_uninstalled() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        let [first, second] = ["absent", "uninstalled"].map(|name| start_rivals(&cluster, name));
        cluster::apply_chart(&["image.tag=missing", "image.pullPolicy=Never"]);
        await_no_agent();
        assert_only_no_hook_fails(&cluster, &first, delete);
        first[2].await_gone();
        cluster::install_chart(&[]);
        assert_eq!(agent::gate("absent-gate")["outcome"], "missed");
        assert_eq!(agent::list(&["history"], "gates").len(), 1);

        cluster::uninstall_chart();
        assert_only_no_hook_fails(&cluster, &second, delete);
    });
}
