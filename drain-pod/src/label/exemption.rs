//! The pods that the gate cannot serve, or that a change would harm, whatever their hooks.

use drain_api::settings::{HoldPolicy, Settings};
use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};

use super::reason::Reason;
use crate::{
    network::{has_net_admin, has_sidecar, runtime_class},
    spec::{containers, entry, grace_seconds, owner_of_port},
};

const VIRTUAL_TAINTS: [&str; 3] =
    ["virtual-kubelet.io/provider", "azure.com/aci", "eks.amazonaws.com/compute-type"];
const POD_ENI: &str = "vpc.amazonaws.com/pod-eni";

/// Why the label does nothing at all.
pub fn of_pod(
    pod: &ObjectMeta,
    spec: &PodSpec,
    namespace: &ObjectMeta,
    runtime_classes: &[String],
) -> Option<Reason> {
    let is_windows = spec.os.as_ref().is_some_and(|os| os.name == "windows")
        || entry(&spec.node_selector, "kubernetes.io/os") == Some("windows");
    let annotations = pod.annotations.iter().flatten().collect();
    let is_unlisted = |class: &str| runtime_classes.iter().all(|listed| listed != class);
    // Nearly every mesh has such an init container, whatever it calls that.
    let configures_its_network = spec.init_containers.iter().flatten().any(has_net_admin);
    let reasons = [
        (spec.host_network == Some(true), Reason::HostNetwork),
        (is_windows, Reason::Windows),
        (entry(&pod.annotations, "kubernetes.io/config.mirror").is_some(), Reason::Static),
        (Settings::default().policy("", &annotations).0 == HoldPolicy::OptedOut, Reason::OptedOut),
        (runtime_class(pod, spec).is_some_and(is_unlisted), Reason::RuntimeClass),
        (has_sidecar(pod, spec, namespace), Reason::Mesh),
        (configures_its_network, Reason::ConfiguresItsNetwork),
        (entry(&pod.labels, "app.kubernetes.io/name") == Some("cni-drain"), Reason::OurOwn),
        (grace_seconds(spec) == 0, Reason::NoGracePeriod),
    ];
    first(reasons)
}

/// Why it gives the pod no hook. The agent follows it all the same.
pub fn of_hook(pod: &ObjectMeta, spec: &PodSpec, gate_port: u16) -> Option<Reason> {
    first([
        (owner_of_port(spec, gate_port).is_some(), Reason::DeclaresGatePort),
        (may_be_on_a_virtual_node(pod, spec), Reason::VirtualNode),
        (has_security_group(spec), Reason::SecurityGroup),
        (is_applied(pod), Reason::Applied),
    ])
}

fn first(reasons: impl IntoIterator<Item = (bool, Reason)>) -> Option<Reason> {
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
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
