//! Reads from a Pod object what else may be at work in its netns.

use drain_gate::label;
use k8s_openapi::{
    api::core::v1::{Container, Pod as PodObject, PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;

use crate::model::Pod;

/// istio-cni sets this once ztunnel has taken the pod on.
const AMBIENT_ANNOTATION: &str = "ambient.istio.io/redirection";

/// containerd's older way to choose a runtime such as Kata.
const UNTRUSTED_ANNOTATION: &str = "io.kubernetes.cri.untrusted-workload";

pub fn read(object: &PodObject, spec: &PodSpec, pod: &mut Pod) {
    let says = |key, value| object.annotations().get(key).is_some_and(|found| found == value);
    pod.hints.is_ambient = says(AMBIENT_ANNOTATION, "enabled");
    pod.has_sidecar = label::has_sidecar(&object.metadata, spec, &ObjectMeta::default());
    let mut all = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    pod.may_add_qdisc = all.any(has_net_admin);
    let class = spec.runtime_class_name.clone().filter(|class| !class.is_empty());
    pod.runtime_class =
        class.or(says(UNTRUSTED_ANNOTATION, "true").then(|| "untrusted".to_owned()));
}

/// The runtimes take a capability in any case, with or without its prefix.
fn has_net_admin(container: &Container) -> bool {
    let Some(context) = &container.security_context else { return false };
    let mut added = context.capabilities.iter().flat_map(|all| all.add.iter().flatten());
    let is_enough = |name: &str| matches!(name.trim_start_matches("CAP_"), "NET_ADMIN" | "ALL");
    context.privileged == Some(true) || added.any(|name| is_enough(&name.to_uppercase()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_container_that_could_add_a_qdisc_is_found() {
        let adds = |name| json!({"capabilities": {"add": [name]}});
        for (context, expected) in [
            (adds("NET_ADMIN"), true),
            (adds("cap_net_admin"), true),
            (adds("all"), true),
            (json!({"privileged": true}), true),
            (adds("NET_BIND_SERVICE"), false),
        ] {
            for list in ["containers", "initContainers"] {
                let mut spec = json!({"containers": []});
                spec[list] = json!([{"name": "one", "securityContext": context}]);
                let mut pod = Pod::default();
                read(&PodObject::default(), &serde_json::from_value(spec).unwrap(), &mut pod);
                assert_eq!(pod.may_add_qdisc, expected, "{list} {context}");
            }
        }
    }
}
