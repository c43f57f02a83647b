//! What else may be at work in a pod's netns: a mesh, a container that configures it, or a runtime.

use drain_api::value::is_word;
use k8s_openapi::{
    api::core::v1::{Container, PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use crate::spec::{containers, entry};

const SIDECARS: [&str; 4] = ["istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane"];

/// Whether the pod has a mesh's sidecar, or asks for one.
pub fn has_sidecar(pod: &ObjectMeta, spec: &PodSpec, namespace: &ObjectMeta) -> bool {
    const ISTIO: &str = "sidecar.istio.io/inject";
    const LINKERD: &str = "linkerd.io/inject";

    let has_revision =
        [pod, namespace].iter().any(|one| entry(&one.labels, "istio.io/rev").is_some());
    let by_default = entry(&namespace.labels, "istio-injection")
        .map_or(has_revision, |value| is_word(value, "enabled"));
    let istio = entry(&pod.labels, ISTIO).or(entry(&pod.annotations, ISTIO));
    let linkerd = entry(&pod.annotations, LINKERD).or(entry(&namespace.annotations, LINKERD));
    istio.map_or(by_default, |value| !is_word(value, "false"))
        || linkerd.is_some_and(|value| !is_word(value, "disabled"))
        || containers(spec).any(|container| SIDECARS.contains(&container.name.as_str()))
}

/// istio-cni says so once ztunnel has taken the pod on.
pub fn is_ambient(pod: &ObjectMeta) -> bool {
    entry(&pod.annotations, "ambient.istio.io/redirection") == Some("enabled")
}

/// The annotation is containerd's older way to choose a runtime such as Kata.
pub fn runtime_class<'a>(pod: &ObjectMeta, spec: &'a PodSpec) -> Option<&'a str> {
    let is_untrusted =
        entry(&pod.annotations, "io.kubernetes.cri.untrusted-workload") == Some("true");
    let class = spec.runtime_class_name.as_deref().filter(|class| !class.is_empty());
    class.or(is_untrusted.then_some("untrusted"))
}

/// The runtimes take a capability in any case, with or without its prefix.
pub fn has_net_admin(container: &Container) -> bool {
    let Some(context) = &container.security_context else { return false };
    let mut added = context.capabilities.iter().flat_map(|all| all.add.iter().flatten());
    let is_enough = |name: &str| matches!(name, "net_admin" | "cap_net_admin" | "all");
    context.privileged == Some(true) || added.any(|name| is_enough(&name.to_ascii_lowercase()))
}

/// Whether a cloud's balancer sends straight to it. Their controllers add these readiness gates.
pub fn has_cloud_balancer(spec: &PodSpec) -> bool {
    spec.readiness_gates.iter().flatten().any(|gate| {
        gate.condition_type.starts_with("target-health.elbv2.k8s.aws/")
            || gate.condition_type == "cloud.google.com/load-balancer-neg-ready"
    })
}
