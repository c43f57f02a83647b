//! The pods that the gate cannot serve, or that a change would harm, whatever their hooks.

use drain_api::{
    settings::{self, Settings},
    value::is_word,
};
use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};

use super::{Policy, Reason, containers, entry, grace_seconds, owner_of_port};

const SIDECARS: [&str; 4] = ["istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane"];
const VIRTUAL_TAINTS: [&str; 3] =
    ["virtual-kubelet.io/provider", "azure.com/aci", "eks.amazonaws.com/compute-type"];
const POD_ENI: &str = "vpc.amazonaws.com/pod-eni";

pub fn find(
    pod: &ObjectMeta,
    spec: &PodSpec,
    namespace: &ObjectMeta,
    policy: &Policy,
) -> Option<Reason> {
    let is_windows = spec.os.as_ref().is_some_and(|os| os.name == "windows")
        || entry(&spec.node_selector, "kubernetes.io/os") == Some("windows");
    let annotations = pod.annotations.iter().flatten().collect();
    let class = spec.runtime_class_name.as_ref().filter(|class| !class.is_empty());
    let reasons = [
        (spec.host_network == Some(true), Reason::HostNetwork),
        (is_windows, Reason::Windows),
        (entry(&pod.annotations, "kubernetes.io/config.mirror").is_some(), Reason::Static),
        (
            Settings::default().policy("", &annotations).0 == settings::Policy::OptedOut,
            Reason::OptedOut,
        ),
        (owner_of_port(spec, policy.gate_port).is_some(), Reason::DeclaresGatePort),
        (class.is_some_and(|class| !policy.runtime_classes.contains(class)), Reason::RuntimeClass),
        (has_sidecar(pod, spec, namespace), Reason::Mesh),
        (configures_its_network(spec), Reason::ConfiguresItsNetwork),
        (may_be_on_a_virtual_node(pod, spec), Reason::VirtualNode),
        (has_security_group(spec), Reason::SecurityGroup),
        (entry(&pod.labels, "app.kubernetes.io/name") == Some("cni-drain"), Reason::OurOwn),
        (grace_seconds(spec) <= 0, Reason::NoGracePeriod),
        (is_applied(pod), Reason::Applied),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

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

/// As the init container of nearly every mesh does, whatever it is called.
fn configures_its_network(spec: &PodSpec) -> bool {
    let contexts =
        spec.init_containers.iter().flatten().filter_map(|one| one.security_context.as_ref());
    let mut added =
        contexts.filter_map(|context| context.capabilities.as_ref()?.add.as_ref()).flatten();
    added.any(|name| matches!(name.as_str(), "NET_ADMIN" | "CAP_NET_ADMIN"))
}

fn may_be_on_a_virtual_node(pod: &ObjectMeta, spec: &PodSpec) -> bool {
    let mut tolerated = spec.tolerations.iter().flatten().filter_map(|one| one.key.as_deref());
    spec.scheduler_name.as_deref() == Some("fargate-scheduler")
        || entry(&pod.labels, "eks.amazonaws.com/fargate-profile").is_some()
        || entry(&spec.node_selector, "eks.amazonaws.com/compute-type") == Some("fargate")
        || entry(&spec.node_selector, "type") == Some("virtual-kubelet")
        || tolerated.any(|key| VIRTUAL_TAINTS.contains(&key))
}

fn has_security_group(spec: &PodSpec) -> bool {
    let mut limits = containers(spec).filter_map(|one| one.resources.as_ref()?.limits.as_ref());
    limits.any(|limits| limits.contains_key(POD_ENI))
}

/// A pod's hooks cannot be changed, and the next apply would try to change them back.
fn is_applied(pod: &ObjectMeta) -> bool {
    let marks = ["kubectl.kubernetes.io/last-applied-configuration", "meta.helm.sh/release-name"];
    marks.iter().any(|key| entry(&pod.annotations, key).is_some())
        || pod.managed_fields.iter().flatten().any(|one| one.operation.as_deref() == Some("Apply"))
}
