//! Reads from a Pod object the little that the node needs.

use drain_core::{hook, record::PodName, value::is_word};
use k8s_openapi::{
    api::core::v1::{Container, HTTPGetAction, Pod as PodObject, PodSpec},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt;

use crate::model::{Hook, Pod};

/// On a static pod's mirror, the UID by which kubelet and the runtime know the pod.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
const DEFAULT_GRACE_SECONDS: i64 = 30;

pub fn name(object: &PodObject) -> PodName {
    let uid = object.annotations().get(MIRROR_ANNOTATION).cloned().or_else(|| object.uid());
    PodName {
        namespace: object.namespace().unwrap_or_default(),
        pod: object.name_any(),
        uid: uid.unwrap_or_default(),
    }
}

fn is_mirror(object: &PodObject) -> bool {
    object.annotations().contains_key(MIRROR_ANNOTATION)
}

pub fn read(object: &PodObject, gate_port: u16) -> Pod {
    let default = PodSpec::default();
    let spec = object.spec.as_ref().unwrap_or(&default);
    let grace =
        object.metadata.deletion_grace_period_seconds.or(spec.termination_grace_period_seconds);
    let mut pod = Pod {
        name: name(object),
        annotations: object.annotations().iter().collect(),
        // Deleting a mirror does not stop the static pod.
        is_terminating: object.metadata.deletion_timestamp.is_some() && !is_mirror(object),
        is_static: is_mirror(object),
        grace_seconds: grace.unwrap_or(DEFAULT_GRACE_SECONDS).try_into().unwrap_or(0),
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
    for container in containers(spec) {
        let Some(action) = container
            .lifecycle
            .as_ref()
            .and_then(|lifecycle| lifecycle.pre_stop.as_ref()?.http_get.as_ref())
        else {
            continue;
        };
        let Some(query) = action.path.as_deref().and_then(hook::query_of) else { continue };
        match obstacle(spec, action, gate_port) {
            Some(obstacle) => pod.hook_problems.push(format!(
                "the preStop hook of container {} gets no gate: {obstacle}",
                container.name
            )),
            None => {
                let user_agent = action
                    .http_headers
                    .iter()
                    .flatten()
                    .find(|header| is_word(&header.name, "user-agent"));
                pod.hooks.push(Hook {
                    query: query.to_owned(),
                    user_agent: user_agent.map(|header| header.value.clone()),
                });
            }
        }
    }
    pod
}

fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.containers.iter().chain(spec.init_containers.iter().flatten())
}

fn obstacle(spec: &PodSpec, action: &HTTPGetAction, gate_port: u16) -> Option<String> {
    let is_gate_port = match &action.port {
        IntOrString::Int(port) => *port == i32::from(gate_port),
        IntOrString::String(port) => port.parse() == Ok(gate_port),
    };
    let declares_port = |container: &&Container| {
        let mut ports = container.ports.iter().flatten();
        ports.any(|port| {
            port.container_port == i32::from(gate_port)
                && port.protocol.as_deref().is_none_or(|name| name == "TCP")
        })
    };
    if spec.host_network == Some(true) {
        Some("the pod is on the host's network".to_owned())
    } else if !is_gate_port {
        Some(format!("its port must be {gate_port}"))
    } else if action.host.as_deref().is_some_and(|host| !host.is_empty()) {
        Some("it must name no host".to_owned())
    } else if action.scheme.as_deref() == Some("HTTPS") {
        Some("its scheme must be HTTP".to_owned())
    } else {
        containers(spec)
            .find(declares_port)
            .map(|owner| format!("container {} declares port {gate_port}", owner.name))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn hooks_of(action: Value, more_spec: Value) -> Pod {
        let mut spec =
            json!({"containers": [{"name": "web", "lifecycle": {"preStop": {"httpGet": action}}}]});
        spec.as_object_mut().unwrap().extend(more_spec.as_object().unwrap().clone());
        read(&serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap(), 9755)
    }

    #[test]
    fn a_hook_is_found_however_its_path_is_typed() {
        for path in ["/cni-drain?min=1", "cni-drain?min=1", "/CNI-Drain/?min=1"] {
            let pod = hooks_of(json!({"path": path, "port": 9755}), json!({}));
            assert_eq!(pod.hooks, [Hook { query: "min=1".to_owned(), user_agent: None }], "{path}");
        }
        let own = hooks_of(json!({"path": "/quit", "port": 9755}), json!({}));
        assert!(own.hooks.is_empty() && own.hook_problems.is_empty());
    }

    #[test]
    fn a_hook_that_cannot_work_gets_no_gate_and_a_reason() {
        let good = json!({"path": "/cni-drain", "port": 9755});
        let sidecar =
            json!({"initContainers": [{"name": "mesh", "ports": [{"containerPort": 9755}]}]});
        for (action, spec, reason) in [
            (good.clone(), json!({"hostNetwork": true}), "host's network"),
            (good, sidecar, "container mesh declares port 9755"),
            (json!({"path": "/cni-drain", "port": 80}), json!({}), "must be 9755"),
            (
                json!({"path": "/cni-drain", "port": 9755, "scheme": "HTTPS"}),
                json!({}),
                "must be HTTP",
            ),
            (json!({"path": "/cni-drain", "port": 9755, "host": "example"}), json!({}), "no host"),
        ] {
            let pod = hooks_of(action, spec);
            assert!(pod.hooks.is_empty() && pod.hook_problems[0].contains(reason), "{pod:?}");
        }
    }
}
