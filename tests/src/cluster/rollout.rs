//! Rolling updates.

use std::{collections::BTreeSet, net::SocketAddr, time::Instant};

use serde_json::{Value, json};

use super::{NODE_IP, PodSpec, create, expose, kubectl, list};
use crate::shell::{eventually, sh, wait_for};

/// Starts a Deployment that surges, and waits until it is ready.
pub fn create_deployment(pod: PodSpec, replicas: u32) {
    let name = pod.name().to_owned();
    let spec = json!({"replicas": replicas, "strategy": {"rollingUpdate": {"maxSurge": replicas, "maxUnavailable": 0}}});
    create(&pod.readiness_probe().controlled_by("apps/v1", "Deployment", spec));
    kubectl(&format!("rollout status deployment/{name} --timeout=60s"));
}

/// The same with a Service, whose address it gives.
pub fn deploy(pod: PodSpec, replicas: u32, node_port: u16) -> SocketAddr {
    let name = pod.name().to_owned();
    create_deployment(pod, replicas);
    expose(&name, node_port);
    await_routes(&name);
    (NODE_IP, node_port).into()
}

/// Waits until kube-proxy sends the Service's connections to its pods, and to no others. One
/// that is being deleted keeps its address, and for a while its rule, after its server has gone.
pub fn await_routes(app: &str) {
    eventually("kube-proxy", || {
        let pods = pods_of(app);
        let staying = pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        let addresses = staying.filter_map(|pod| pod["status"]["podIP"].as_str());
        targets_of(app) == addresses.map(str::to_owned).collect()
    });
}

/// The addresses to which kube-proxy sends a Service's connections, in either of its modes.
pub(super) fn targets_of(app: &str) -> BTreeSet<String> {
    let rules = sh("iptables-save -t nat; nft list table ip kube-proxy || true");
    let marks = [format!("default/{app} -> "), format!("default/{app}/tcp/__")];
    let target = |rule: &str| {
        let rest = marks.iter().find_map(|mark| rule.split_once(mark))?.1;
        Some(rest.split([':', '/']).next()?.to_owned())
    };
    rules.lines().filter_map(target).collect()
}

/// Replaces every pod. Gives the seconds from the first old pod's deletion until the last one has gone.
pub fn roll(app: &str) -> f64 {
    let old: Vec<_> = pods_of(app).iter().map(|pod| pod["metadata"]["uid"].clone()).collect();
    let running = || {
        pods_of(app)
            .into_iter()
            .filter(|pod| old.contains(&pod["metadata"]["uid"]))
            .map(|pod| pod["metadata"]["deletionTimestamp"].is_null())
    };
    kubectl(&format!("rollout restart deployment/{app}"));
    let began = wait_for("a deletion", || {
        (running().filter(|&is_running| is_running).count() < old.len()).then(Instant::now)
    });
    eventually("the old pods to go", || running().count() == 0);
    began.elapsed().as_secs_f64()
}

pub fn pods_of(app: &str) -> Vec<Value> {
    list(&format!("pods?labelSelector=app={app}"))
}
