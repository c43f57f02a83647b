//! Pods on a node with a NoExecute taint.

use std::time::{SystemTime, UNIX_EPOCH};

use drain_tests::{
    agent,
    cluster::{self, Cluster, NODE, PodSpec, get, kubectl, patch},
    http, isolated,
    shell::{eventually, sh, wait_for},
    traffic::End,
};
use serde_json::{Value, json};

use crate::{assert_rescued, await_hold};

const ON: &str = "evacuation.forceDeleteOnNoExecuteTaint=true";
const EVACUATOR: &str = "--namespace kube-system deployment/cni-drain-evacuator";

/// Long enough that Kubernetes's own eviction never comes into it.
const TOLERATION: u64 = 3600;

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

fn tolerating(name: &str, seconds: Option<u64>) -> PodSpec {
    let toleration = json!({"key": "broken", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
    PodSpec::new(name, "nginx-graceful").set(&["spec", "tolerations"], json!([toleration]))
}

fn labelled(name: &str, seconds: Option<u64>) -> PodSpec {
    tolerating(name, seconds).set(&["metadata", "labels", "cni-drain/evacuate"], "true".into())
}

/// A Node object with no kubelet. Its pods never start, and never finish terminating.
fn create_ghost(name: &str, pods: &[PodSpec]) {
    let room = json!({"cpu": "1", "memory": "1Gi", "pods": "10"});
    let status = json!({"capacity": room, "conditions": [{"type": "Ready", "status": "True"}]});
    cluster::create(
        &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status}),
    );
    pods.iter()
        .for_each(|pod| cluster::create(&pod.clone().set(&["spec", "nodeName"], name.into()).0));
}

fn taint(node: &str, added: Option<u64>) {
    let added =
        added.map(|seconds| sh(format!("date --utc --date @{seconds} +%FT%TZ")).trim().to_owned());
    let taints = json!([{"key": "broken", "effect": "NoExecute", "timeAdded": added}, {"key": "broken", "effect": "NoSchedule"}]);
    patch(&format!("node {node}"), &json!({"spec": {"taints": taints}}));
}

fn untaint(node: &str) {
    patch(&format!("node {node}"), &json!({"spec": {"taints": null}}));
}

fn pod_names() -> Vec<String> {
    cluster::list("pods")
        .iter()
        .map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned())
        .collect()
}

fn await_deleted(name: &str) {
    eventually(&format!("{name} to be deleted"), || !pod_names().iter().any(|found| found == name));
}

fn install(values: &[&str]) {
    cluster::install_chart(values);
    kubectl(&format!("rollout status {EVACUATOR} --timeout=60s"));
    eventually("the old evacuator to go", || cluster::own_pods("evacuator").len() == 1);
}

fn evacuations(result: &str) -> Option<f64> {
    let address =
        format!("{}:9756", cluster::own_pods("evacuator")[0]["status"]["podIP"].as_str()?)
            .parse()
            .ok()?;
    http::metric(
        &http::get(address, "/metrics").ok()?,
        &format!("evacuations_total{{result=\"{result}\"}}"),
    )
}

#[test]
fn pods_go_at_half_their_toleration_and_no_others() {
    isolated(|| {
        let cluster = Cluster::start();
        install(&[ON]);
        let bystanders = [
            labelled("forever", None),
            labelled("patient", Some(2 * TOLERATION)),
            labelled("ready", Some(TOLERATION)),
            tolerating("unlabelled", Some(TOLERATION)),
        ];
        create_ghost(
            "ghost",
            &[&bystanders[..], &[labelled("terminating", Some(TOLERATION))]].concat(),
        );
        patch(
            "pod ready --subresource status",
            &json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}),
        );
        kubectl("delete pod terminating --wait=false");

        kubectl(&format!("cordon {NODE}"));
        cluster::create(&labelled("db", Some(TOLERATION)).controlled_by(
            "apps/v1",
            "StatefulSet",
            json!({}),
        ));
        eventually("the ghost to get the pod", || {
            get("pods/db-0").is_some_and(|pod| pod["spec"]["nodeName"] == "ghost")
        });
        kubectl(&format!("uncordon {NODE}"));
        create_ghost("recovers", &[labelled("reprieved", Some(TOLERATION))]);

        let due = now() + 8;
        taint("recovers", Some(due - 1 - TOLERATION / 2));
        taint("ghost", Some(due - TOLERATION / 2));
        untaint("recovers");
        kubectl("cordon recovers");
        await_deleted("terminating");
        assert!(now() >= due);
        assert_eq!(cluster.await_pod("db").name, "db-0");
        assert!(
            cluster::event("db-0", "Evacuated")
                .contains("node ghost, which has taint broken:NoExecute")
        );
        assert_eq!(pod_names(), ["db-0", "forever", "patient", "ready", "reprieved", "unlabelled"]);
        assert_eq!(evacuations("deleted"), Some(2.0));

        // A taint with no timeAdded counts from first sight, which a restart must not move.
        const STATE: &str = "configmaps/cni-drain-evacuator";
        taint("recovers", None);
        let mut state: Value = wait_for("first sight", || {
            let state = get(&format!("/namespaces/kube-system/{STATE}"))?;
            serde_json::from_str(state["data"]["sightings.v1"].as_str()?).ok()
        });
        kubectl(&format!("scale {EVACUATOR} --replicas=0"));
        eventually("the evacuator to stop", || cluster::own_pods("evacuator").is_empty());
        assert!(get("pods/reprieved").is_some());
        let first_seen = &mut state["firstSeen"]["recovers"]["broken:NoExecute"];
        *first_seen = (first_seen.as_u64().unwrap() - TOLERATION / 2).into();
        patch(
            &format!("--namespace kube-system {STATE}"),
            &json!({"data": {"sightings.v1": state.to_string()}}),
        );
        kubectl(&format!("scale {EVACUATOR} --replicas=1"));
        await_deleted("reprieved");
    });
}

#[test]
fn immediately_cuts_holds_and_gates_short_but_only_with_the_switch_on() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["evacuation.after=immediately"]);
        create_ghost("ghost", &[labelled("stranded", Some(TOLERATION))]);
        taint("ghost", None);
        let [pod] = cluster.start_pods([labelled("switch-off", Some(TOLERATION))]);
        let download = cluster.download(&pod);
        taint(NODE, None);
        pod.delete();
        assert_rescued(&pod, download);
        untaint(NODE);
        assert!(cluster::own_pods("evacuator").is_empty() && get("pods/stranded").is_some());

        install(&[ON, "evacuation.after=immediately", "evacuation.dryRun=true"]);
        assert!(cluster::event("stranded", "EvacuationDryRun").starts_with("would be"));
        assert!(evacuations("dry-run") == Some(1.0) && get("pods/stranded").is_some());
        install(&[ON, "evacuation.after=immediately"]);
        await_deleted("stranded");
        let may_delete = |account: &str| {
            let who = format!("--as=system:serviceaccount:kube-system:{account}");
            cluster::tool("kubectl")
                .args(["auth", "can-i", "delete", "pods", &who])
                .output()
                .unwrap()
                .status
                .success()
        };
        assert_eq!(["cni-drain", "cni-drain-evacuator"].map(may_delete), [false, true]);

        let gated = labelled("gated", Some(TOLERATION))
            .gate("?min=80s")
            .set(&["spec", "terminationGracePeriodSeconds"], 90.into());
        let [held, gated, later, unlabelled] = cluster.start_pods([
            labelled("held", Some(TOLERATION)),
            gated,
            labelled("later", Some(TOLERATION)),
            tolerating("unlabelled", Some(TOLERATION)),
        ]);
        let [cut, cut_later, whole] = [&held, &later, &unlabelled].map(|pod| cluster.download(pod));
        [&held, &gated, &unlabelled].into_iter().for_each(|pod| pod.delete());
        await_hold(&held);
        agent::await_status("gated", "gate", "holding");
        taint(NODE, None);
        let assert_released = |end: Value| {
            assert_eq!(
                (&end["outcome"], &end["reason"]),
                (&json!("released"), &json!("taint broken:NoExecute"))
            )
        };
        assert_released(agent::drain("held"));
        assert_released(agent::gate("gated"));
        later.delete();
        assert_released(agent::drain("later"));
        [cut, cut_later].into_iter().for_each(|download| download.read().assert_cut(End::Reset));
        assert_rescued(&unlabelled, whole);
    });
}
