//! A world's pod as the API server stores it, and the hooks that kubelet then finds in it.

use drain_gate::{
    label::{self, Policy},
    parameters::{Parameters, query_of},
};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde_json::json;

use crate::world::{Hook, Label, Ms, OwnHook, SECOND, SLEEP, World};

#[derive(Clone, Debug)]
pub struct Stored {
    pub grace: Ms,
    /// For each container, its gate. With none it has its own hook.
    pub gates: Vec<Option<Parameters>>,
}

impl Stored {
    pub fn control(world: &World) -> Self {
        Self { grace: world.grace, gates: vec![None; world.containers.len()] }
    }

    pub fn with_gate(world: &World) -> Self {
        let Hook { sleep, quiet, timeout, request_timeout, moves_clients } = world.hook;
        let keep_alive = if moves_clients { "close" } else { "leave" };
        let query =
            format!("quiet={quiet}ms&requestTimeout={request_timeout}ms&keepAlive={keep_alive}");
        let Some(label) = world.label else {
            let gate = parameters(&format!("sleep={sleep}ms&timeout={timeout}ms&{query}"));
            return Self { grace: world.grace, gates: vec![Some(gate)] };
        };
        // A default `sleep` would grow with `quiet`.
        assert!(quiet <= SLEEP);
        let (pod, namespace) = objects(world, label, &query);
        let (runtime_classes, node_selector) = Default::default();
        let policy = Policy {
            gate_port: 9755,
            sleep_seconds: SLEEP / SECOND,
            runtime_classes,
            node_selector,
        };
        let spec = policy.admit(&pod, &namespace).spec.unwrap();
        let gates = spec.containers.iter().map(|container| {
            let action = container.lifecycle.as_ref()?.pre_stop.as_ref()?.http_get.as_ref()?;
            Some(parameters(query_of(action.path.as_ref()?)?))
        });
        Self { grace: label::grace_seconds(&spec) * SECOND, gates: gates.collect() }
    }
}

fn objects(world: &World, label: Label, query: &str) -> (Pod, ObjectMeta) {
    let containers = world.containers.iter().enumerate().map(|(index, container)| {
        let hook = match container.hook {
            OwnHook::None => json!(null),
            OwnHook::Sleep(duration) => json!({"sleep": {"seconds": duration / SECOND}}),
            OwnHook::Script(_) => json!({"exec": {"command": ["sh", "-c", "deregister; sleep 1"]}}),
        };
        json!({"name": format!("c{index}"), "lifecycle": {"preStop": hook}})
    });
    let labels = |has_it: bool| json!(has_it.then(|| json!({drain_api::label::KEY: label.value})));
    let metadata = json!({
        "labels": labels(label.is_the_pods),
        "annotations": {label::PARAMETERS: query, label::CONTAINERS: if label.names_the_server { "c0" } else { "" }},
        "ownerReferences": [{"apiVersion": "v1", "kind": label.owner, "name": "owner", "uid": "1"}],
    });
    let spec = json!({"containers": Vec::from_iter(containers), "terminationGracePeriodSeconds": world.grace / SECOND});
    let pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    (pod, serde_json::from_value(json!({"labels": labels(!label.is_the_pods)})).unwrap())
}

fn parameters(query: &str) -> Parameters {
    let (parameters, warnings) = Parameters::default().with_query(query);
    assert_eq!(warnings, []);
    parameters
}
