//! Finds our preStop hooks in a pod's spec, and the mistakes in them.

use std::{collections::BTreeMap, time::Duration};

use drain_api::{termination::PreStop, value::is_word};
use k8s_openapi::{
    api::core::v1::{Container, HTTPGetAction, LifecycleHandler, PodSpec},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use serde::{Deserialize, Serialize};

use crate::{
    label::named_containers,
    limits::{Grace, Limits},
    parameters::{PATH, Parameters, query_of},
    pre_stop::OwnHook,
    spec::{containers, grace_seconds, owner_of_port, pre_stop},
};

/// Istio points a hook at its sidecar, and keeps what the hook was in this variable of the sidecar.
const ISTIO_PROBERS: &str = "ISTIO_KUBE_APP_PROBERS";

/// A hook that calls the gate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GateHook {
    pub query: String,
    /// Set if the hook replaces kubelet's own.
    pub user_agent: Option<String>,
}

#[derive(Debug, Default)]
pub struct Hooks {
    /// The hooks that can reach the gate.
    pub gates: Vec<GateHook>,
    /// Istio has pointed them at its sidecar, which passes them on.
    pub are_rewritten: bool,
    pub problems: Vec<String>,
}

impl Hooks {
    pub fn of(pod: &ObjectMeta, spec: &PodSpec, gate_port: u16, defaults: &Parameters) -> Self {
        let mut hooks = Self::default();
        for container in containers(spec) {
            let Some(action) = as_written(spec, container) else { continue };
            let problems = match query_for_gate(spec, &action, gate_port) {
                Ok(None) => continue,
                Err(obstacle) => vec![format!("gets no gate: {obstacle}")],
                Ok(Some(query)) => {
                    let mut headers = action.http_headers.iter().flatten();
                    let user_agent = headers.find(|header| is_word(&header.name, "user-agent"));
                    let user_agent = user_agent.map(|header| header.value.clone());
                    hooks.gates.push(GateHook { query: query.to_owned(), user_agent });
                    hooks.are_rewritten |= http_hook(container) != Some(&action);
                    beyond_grace(&defaults.with_query(query).0, grace_seconds(spec))
                }
            };
            let name = &container.name;
            let in_full = |problem| format!("the preStop hook of container {name} {problem}");
            hooks.problems.extend(problems.into_iter().map(in_full));
        }
        if !hooks.gates.is_empty() && named_containers(pod).is_empty() {
            // A native sidecar is stopped only after the containers.
            let bare = spec.containers.iter().filter(|container| pre_stop(container).is_none());
            hooks.problems.extend(bare.map(|Container { name, .. }| format!(
                "container {name} has no preStop hook, so it gets SIGTERM while the gate still waits: give it the hook too"
            )));
        }
        hooks
    }
}

/// The kind of a pod's hooks, and the longest of those that are only a sleep.
pub fn kind(spec: &PodSpec) -> (PreStop, Option<Duration>) {
    let kind_of = |container: &Container| match OwnHook::of(container) {
        _ if is_meant_for_us(spec, &container.name) => PreStop::Gate,
        OwnHook::Sleep(_) => PreStop::Sleep,
        OwnHook::Other => PreStop::Script,
        OwnHook::None => PreStop::None,
    };
    let sleeps = spec.containers.iter().filter_map(|one| Some(OwnHook::of(one).sleep()?.duration));
    (spec.containers.iter().map(kind_of).max().unwrap_or_default(), sleeps.max())
}

/// Whether the container has a hook that was written for the gate, be it right or wrong.
pub fn is_meant_for_us(spec: &PodSpec, name: &str) -> bool {
    gate_path_of(spec, name).is_some()
}

/// The path of such a hook.
pub fn gate_path_of(spec: &PodSpec, name: &str) -> Option<String> {
    let container = containers(spec).find(|container| container.name == name)?;
    as_written(spec, container)?.path.filter(|path| query_of(path).is_some())
}

fn beyond_grace(parameters: &Parameters, seconds: u64) -> Vec<String> {
    let grace = Duration::from_secs(seconds);
    let limits = Limits::new(parameters, Grace { seconds, probe_seconds: None, is_deletion: true });
    let (most, timeout) = (limits.timeout, parameters.timeout.unwrap_or_default());
    let too_long = [("min", parameters.min), ("timeout", timeout)]
        .into_iter()
        .filter(|&(_, asked)| asked > most);
    Vec::from_iter(too_long.map(|(name, asked)| format!(
        "has a {name} of {asked:?}, which the grace period of {grace:?} does not allow, so it waits {most:?} at most: raise terminationGracePeriodSeconds, or lower {name}"
    )))
}

fn http_hook(container: &Container) -> Option<&HTTPGetAction> {
    pre_stop(container)?.http_get.as_ref()
}

/// A container's `httpGet` hook, as it was before Istio pointed it at its sidecar.
fn as_written(spec: &PodSpec, container: &Container) -> Option<HTTPGetAction> {
    let action = http_hook(container)?;
    let variables = containers(spec).flat_map(|container| container.env.iter().flatten());
    let original = variables.filter(|one| one.name == ISTIO_PROBERS).find_map(|variable| {
        let mut originals: BTreeMap<String, LifecycleHandler> =
            serde_json::from_str(variable.value.as_deref()?).ok()?;
        originals.remove(action.path.as_ref()?)?.http_get
    });
    original.or_else(|| Some(action.clone()))
}

/// `None` for a hook that has nothing to do with the gate. An error says why one cannot work.
fn query_for_gate<'a>(
    spec: &PodSpec,
    action: &'a HTTPGetAction,
    gate_port: u16,
) -> Result<Option<&'a str>, String> {
    let calls_gate_port = match &action.port {
        IntOrString::Int(port) => *port == i32::from(gate_port),
        IntOrString::String(port) => port.parse() == Ok(gate_port),
    };
    Err(match (action.path.as_deref().and_then(query_of), owner_of_port(spec, gate_port)) {
        (None, None) if calls_gate_port => {
            format!("it calls the gate's port, but its path must be {PATH}")
        }
        (None, _) => return Ok(None),
        _ if spec.host_network == Some(true) => "the pod is on the host's network".to_owned(),
        _ if !calls_gate_port => format!("its port must be {gate_port}"),
        _ if action.host.as_deref().is_some_and(|host| !host.is_empty()) => {
            "it must name no host".to_owned()
        }
        _ if action.scheme.as_deref() == Some("HTTPS") => "its scheme must be HTTP".to_owned(),
        (_, Some(owner)) => format!("container {} declares port {gate_port}", owner.name),
        (query, None) => return Ok(query),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn hooks_of(action: Value, more_spec: Value) -> Hooks {
        let mut spec =
            json!({"containers": [{"name": "web", "lifecycle": {"preStop": {"httpGet": action}}}]});
        spec.as_object_mut().unwrap().extend(more_spec.as_object().unwrap().clone());
        let spec = serde_json::from_value(spec).unwrap();
        Hooks::of(&ObjectMeta::default(), &spec, 9755, &Parameters::default())
    }

    #[test]
    fn a_hook_is_found_however_its_path_is_typed() {
        for path in ["/cni-drain?min=1", "cni-drain?min=1", "/CNI-Drain/?min=1"] {
            let pod = hooks_of(json!({"path": path, "port": 9755}), json!({}));
            assert_eq!(
                pod.gates,
                [GateHook { query: "min=1".to_owned(), user_agent: None }],
                "{path}"
            );
        }
        let own = hooks_of(json!({"path": "/quit", "port": 80}), json!({}));
        assert!(own.gates.is_empty() && own.problems.is_empty());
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
        assert_eq!(pod.gates, [GateHook { query: "sleep=20".to_owned(), user_agent: None }]);
        assert!(pod.are_rewritten && pod.problems.is_empty(), "{pod:?}");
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
            assert!(pod.gates.len() == 1 && pod.problems[0].contains(warning), "{pod:?}");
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
            assert!(pod.gates.is_empty() && pod.problems[0].contains(reason), "{pod:?}");
        }
    }
}
