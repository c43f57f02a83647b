//! Finds our preStop hooks in a pod's spec, and the mistakes in them.

use std::{collections::BTreeMap, time::Duration};

use drain_core::{
    hook::{self, Parameters},
    value::is_word,
};
use drain_gate::label::{self, containers, owner_of_port};
use k8s_openapi::{
    api::core::v1::{Container, HTTPGetAction, LifecycleHandler, PodSpec},
    apimachinery::pkg::util::intstr::IntOrString,
};

use crate::model::{Hook, Pod};

/// Istio points a hook at its sidecar, and keeps what the hook was in this variable of the sidecar.
const ISTIO_PROBERS: &str = "ISTIO_KUBE_APP_PROBERS";

/// Fills in the pod's hooks, and their problems.
pub fn read(spec: &PodSpec, gate_port: u16, defaults: &Parameters, pod: &mut Pod) {
    let grace = Duration::from_secs(grace_seconds(spec));
    for container in containers(spec) {
        let Some(written) = http_hook(container) else { continue };
        let original = before_istio(spec, written);
        let action = original.as_ref().unwrap_or(written);
        let mut complain = |problem: String| {
            pod.hook_problems
                .push(format!("the preStop hook of container {} {problem}", container.name));
        };
        let Some(query) = action.path.as_deref().and_then(hook::query_of) else {
            if calls_port(action, gate_port) && owner_of_port(spec, gate_port).is_none() {
                complain(format!(
                    "gets no gate: it calls the gate's port, but its path must be {}",
                    hook::PATH
                ));
            }
            continue;
        };
        if let Some(obstacle) = obstacle(spec, action, gate_port) {
            complain(format!("gets no gate: {obstacle}"));
            continue;
        }
        let parameters = defaults.with_query(query).0;
        for (name, asked) in [("min", Some(parameters.min)), ("timeout", parameters.timeout)] {
            if let Some(asked) = asked.filter(|&asked| !asked.is_zero() && asked >= grace) {
                let most = parameters.timeout_within(grace);
                complain(format!(
                    "has a {name} of {asked:?}, which the grace period of {grace:?} does not allow, so it waits {most:?} at most: raise terminationGracePeriodSeconds, or lower {name}"
                ));
            }
        }
        let mut headers = action.http_headers.iter().flatten();
        let user_agent = headers.find(|header| is_word(&header.name, "user-agent"));
        pod.has_rewritten_hooks |= original.is_some();
        pod.hooks.push(Hook {
            query: query.to_owned(),
            user_agent: user_agent.map(|header| header.value.clone()),
        });
    }
}

/// For a pod whose owner has not said which containers matter.
pub fn warn_of_bare_containers(spec: &PodSpec, pod: &mut Pod) {
    // A native sidecar is stopped only after the containers.
    let bare = spec.containers.iter().filter(|container| pre_stop(container).is_none());
    pod.hook_problems.extend(bare.filter(|_| !pod.hooks.is_empty()).map(|container| {
        format!(
            "container {} has no preStop hook, so it gets SIGTERM while the gate still waits: give it the hook too",
            container.name
        )
    }));
}

/// Whether the container has a hook that was written for the gate, be it right or wrong.
pub fn is_meant_for_us(spec: &PodSpec, name: &str) -> bool {
    let action = containers(spec).find(|container| container.name == name).and_then(http_hook);
    action.is_some_and(|action| {
        let original = before_istio(spec, action);
        original.as_ref().unwrap_or(action).path.as_deref().and_then(hook::query_of).is_some()
    })
}

pub fn grace_seconds(spec: &PodSpec) -> u64 {
    label::grace_seconds(spec).try_into().unwrap_or(0)
}

/// The shortest that a probe sets for the restart of a container that has a hook.
pub fn probe_grace_seconds(spec: &PodSpec) -> Option<u64> {
    let hooked = containers(spec).filter(|container| pre_stop(container).is_some());
    let probes = hooked.flat_map(|container| [&container.liveness_probe, &container.startup_probe]);
    probes
        .flatten()
        .filter_map(|probe| probe.termination_grace_period_seconds?.try_into().ok())
        .min()
}

pub fn pre_stop(container: &Container) -> Option<&LifecycleHandler> {
    container.lifecycle.as_ref()?.pre_stop.as_ref()
}

fn http_hook(container: &Container) -> Option<&HTTPGetAction> {
    pre_stop(container)?.http_get.as_ref()
}

/// The hook as it was written, if Istio has pointed it at its sidecar.
fn before_istio(spec: &PodSpec, action: &HTTPGetAction) -> Option<HTTPGetAction> {
    let variables = containers(spec).flat_map(|container| container.env.iter().flatten());
    variables.filter(|variable| variable.name == ISTIO_PROBERS).find_map(|variable| {
        let mut originals: BTreeMap<String, LifecycleHandler> =
            serde_json::from_str(variable.value.as_deref()?).ok()?;
        originals.remove(action.path.as_ref()?)?.http_get
    })
}

fn calls_port(action: &HTTPGetAction, number: u16) -> bool {
    match &action.port {
        IntOrString::Int(port) => *port == i32::from(number),
        IntOrString::String(port) => port.parse() == Ok(number),
    }
}

fn obstacle(spec: &PodSpec, action: &HTTPGetAction, gate_port: u16) -> Option<String> {
    if spec.host_network == Some(true) {
        Some("the pod is on the host's network".to_owned())
    } else if !calls_port(action, gate_port) {
        Some(format!("its port must be {gate_port}"))
    } else if action.host.as_deref().is_some_and(|host| !host.is_empty()) {
        Some("it must name no host".to_owned())
    } else if action.scheme.as_deref() == Some("HTTPS") {
        Some("its scheme must be HTTP".to_owned())
    } else {
        owner_of_port(spec, gate_port)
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
        let mut pod = Pod::default();
        let spec = serde_json::from_value(spec).unwrap();
        read(&spec, 9755, &Parameters::default(), &mut pod);
        warn_of_bare_containers(&spec, &mut pod);
        pod
    }

    #[test]
    fn a_hook_is_found_however_its_path_is_typed() {
        for path in ["/cni-drain?min=1", "cni-drain?min=1", "/CNI-Drain/?min=1"] {
            let pod = hooks_of(json!({"path": path, "port": 9755}), json!({}));
            assert_eq!(pod.hooks, [Hook { query: "min=1".to_owned(), user_agent: None }], "{path}");
        }
        let own = hooks_of(json!({"path": "/quit", "port": 80}), json!({}));
        assert!(own.hooks.is_empty() && own.hook_problems.is_empty());
    }

    #[test]
    fn a_hook_that_istio_has_rewritten_is_read_as_it_was_written() {
        let rewritten = json!({"path": "/app-lifecycle/web/prestopz", "port": 15020});
        let original = json!({"path": "/cni-drain?sleep=20", "port": 9755, "scheme": "HTTP"});
        let probers = json!({
            "/app-health/web/readyz": {"tcpSocket": {"port": 80}, "timeoutSeconds": 1},
            "/app-lifecycle/web/prestopz": {"httpGet": original},
        });
        let env = json!([{"name": ISTIO_PROBERS, "value": probers.to_string()}]);
        let pod = hooks_of(rewritten, json!({"initContainers": [{"name": "proxy", "env": env}]}));
        assert_eq!(pod.hooks, [Hook { query: "sleep=20".to_owned(), user_agent: None }]);
        assert!(pod.has_rewritten_hooks && pod.hook_problems.is_empty(), "{pod:?}");
    }

    #[test]
    fn a_hook_that_works_only_in_part_gets_its_gate_and_a_warning() {
        let hook = |query| json!({"path": format!("/cni-drain?{query}"), "port": 9755});
        let two = json!({"containers": [{"name": "web", "lifecycle": {"preStop": {"httpGet": hook("")}}}, {"name": "app"}]});
        for (query, spec, warning) in [
            ("min=30", json!({}), "a min of 30s"),
            ("timeout=20", json!({"terminationGracePeriodSeconds": 10}), "waits 5s at most"),
            ("", two, "container app has no preStop hook"),
        ] {
            let pod = hooks_of(hook(query), spec);
            assert!(pod.hooks.len() == 1 && pod.hook_problems[0].contains(warning), "{pod:?}");
        }
    }

    #[test]
    fn a_hook_that_cannot_work_gets_no_gate_and_a_reason() {
        let good = json!({"path": "/cni-drain", "port": 9755});
        let sidecar =
            json!({"initContainers": [{"name": "mesh", "ports": [{"containerPort": 9755}]}]});
        for (action, spec, reason) in [
            (json!({"path": "/cni_drain", "port": 9755}), json!({}), "path must be /cni-drain"),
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
