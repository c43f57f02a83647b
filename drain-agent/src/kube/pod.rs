//! Reads from a Pod object the little that the node needs.

use drain_api::label::FOLLOW;
use drain_core::{
    hook::Parameters,
    record::PodName,
    text::clip,
    time::unix_millis,
    value::{self, Warning},
};
use drain_gate::label;
use k8s_openapi::api::core::v1::{Pod as PodObject, PodSpec};
use kube::ResourceExt;

use super::{hooks, injection, network, ports, stop, workload};
use crate::model::Pod;

/// On a static pod's mirror, the UID by which kubelet and the runtime know the pod.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

const SCRAPE_PATH_ANNOTATION: &str = "prometheus.io/path";

pub fn name(object: &PodObject) -> PodName {
    let uid = object.annotations().get(MIRROR_ANNOTATION).cloned().or_else(|| object.uid());
    PodName {
        namespace: object.namespace().unwrap_or_default(),
        pod: object.name_any(),
        uid: uid.unwrap_or_default(),
    }
}

pub fn is_mirror(object: &PodObject) -> bool {
    object.annotations().contains_key(MIRROR_ANNOTATION)
}

pub fn read(object: &PodObject, gate_port: u16, gate_defaults: &Parameters) -> Pod {
    let default = PodSpec::default();
    let spec = object.spec.as_ref().unwrap_or(&default);
    let asked = hooks::grace_seconds(spec);
    let grace = object
        .metadata
        .deletion_grace_period_seconds
        .map_or(asked, |seconds| seconds.try_into().unwrap_or(0));
    let mut pod = Pod {
        name: name(object),
        annotations: object.annotations().iter().collect(),
        // Deleting a mirror does not stop the static pod.
        is_terminating: object.metadata.deletion_timestamp.is_some() && !is_mirror(object),
        workload: workload::of(object),
        is_static: is_mirror(object),
        grace_seconds: grace,
        probe_grace_seconds: hooks::probe_grace_seconds(spec),
        is_forced: grace < asked,
        ..Pod::default()
    };
    // A finished pod still shows the address that another pod may have by now.
    let running = object
        .status
        .as_ref()
        .filter(|status| !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")));
    if let Some(status) = running.filter(|_| spec.host_network != Some(true)) {
        pod.addresses =
            status.pod_ips.iter().flatten().filter_map(|entry| entry.ip.parse().ok()).collect();
    }
    hooks::read(spec, gate_port, gate_defaults, &mut pod);
    if label::named_containers(&object.metadata).is_empty() {
        hooks::warn_of_bare_containers(spec, &mut pod);
    }
    injection::read_own_settings(object, gate_port, &mut pod);
    pod.hints = ports::hints(spec, object.annotations());
    network::read(object, spec, &mut pod);
    pod.has_crashed = stop::has_crashed(object);
    pod.scrape_path = object.annotations().get(SCRAPE_PATH_ANNOTATION).map(|path| clip(path));
    (pod.pre_stop, pod.sleep_ms) = stop::pre_stop(spec);
    pod.do_hooks_differ = stop::do_hooks_differ(spec);
    read_follow(object, &mut pod);
    if pod.is_terminating {
        (pod.deleted_at_ms, pod.was_killed) =
            (stop::deleted_at_ms(object, unix_millis()), stop::was_killed(object));
    }
    // Another pod can finish by itself, and kubelet calls no hook for a container that has stopped.
    let must_be_stopped = pod.is_terminating || spec.restart_policy.as_deref() == Some("Always");
    let statuses = running.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let mut running = statuses
        .filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()));
    pod.expects_hook = must_be_stopped
        && pod.grace_seconds > 0
        && running.any(|status| hooks::is_meant_for_us(spec, &status.name));
    pod
}

fn read_follow(object: &PodObject, pod: &mut Pod) {
    for (key, text) in object.annotations().iter().filter(|(key, _)| value::is_word(key, FOLLOW)) {
        match value::boolean(text) {
            Ok(is_wanted) => pod.follow = Some(is_wanted),
            Err(expected) => {
                pod.hook_problems.push(Warning::unreadable(key, text, expected).to_string())
            }
        }
    }
}
