//! A world's pod as the API server stores it, and the hooks that kubelet then finds in it.

use drain_pod::{
    kept::KeptHooks,
    label::{self, LabelRules},
    parameters::{Parameters, query_of},
    spec::{grace_seconds, pre_stop},
};
use k8s_openapi::{
    api::core::v1::{
        Container, ExecAction, Lifecycle, LifecycleHandler, Pod, PodReadinessGate, PodSpec,
        SleepAction,
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};

use crate::world::{Label, Ms, Origin, OwnHook, SECOND, SLEEP, World};

#[derive(Clone, Debug)]
pub struct Stored {
    pub grace: Ms,
    /// For each container, its gate. With none it has its own hook.
    pub gates: Vec<Option<Parameters>>,
    /// The pod keeps its own hooks, and its clients are moved beside them.
    pub mover: Option<Parameters>,
    /// Each container's own hook takes this long instead. Only a control has it.
    pub sigterm: Option<Ms>,
    /// False only in a control.
    pub reads_services: bool,
}

impl Stored {
    pub fn control(world: &World) -> Self {
        Self::new(world.grace, vec![None; world.containers.len()])
    }

    pub fn with_gate(world: &World) -> Self {
        match world.origin {
            Origin::Label(label) => Self::labelled(world, label),
            // The manual says to raise the grace period by as much as `timeout` is above `sleep`.
            Origin::Manual => Self::new(
                world.grace + world.hook.timeout - world.hook.sleep,
                vec![Some(parameters(world.query))],
            ),
        }
    }

    fn new(grace: Ms, gates: Vec<Option<Parameters>>) -> Self {
        Self { grace, gates, mover: None, sigterm: None, reads_services: true }
    }

    fn labelled(world: &World, label: Label) -> Self {
        let (pod, namespace) = objects(world, label);
        let (runtime_classes, node_selector) = Default::default();
        let sleep_seconds = (SLEEP / SECOND).cast_unsigned();
        let rules = LabelRules { gate_port: 9755, sleep_seconds, runtime_classes, node_selector };
        let admitted = rules.admit(&pod, &namespace);
        let is_moved = rules.moves_clients(&admitted, &namespace);
        let spec = admitted.spec.unwrap();
        let kept = KeptHooks::of(&spec).filter(|_| is_moved);
        let gates = spec.containers.iter().map(|container| {
            Some(parameters(query_of(pre_stop(container)?.http_get.as_ref()?.path.as_ref()?)?))
        });
        let mover = kept.map(|hooks| parameters(world.query).beside(hooks));
        Self { mover, ..Self::new(grace_seconds(&spec).cast_signed() * SECOND, gates.collect()) }
    }
}

fn objects(world: &World, label: Label) -> (Pod, ObjectMeta) {
    let containers = world.containers.iter().enumerate().map(|(index, container)| {
        let mut handler = LifecycleHandler::default();
        match container.hook {
            OwnHook::None => {}
            OwnHook::Sleep(duration) => {
                handler.sleep = Some(SleepAction { seconds: duration / SECOND })
            }
            OwnHook::Script(_) => {
                handler.exec = Some(ExecAction { command: Some(vec!["deregister".to_owned()]) })
            }
        }
        let pre_stop = Some(handler).filter(|_| container.hook != OwnHook::None);
        let lifecycle = Some(Lifecycle { pre_stop, ..Lifecycle::default() });
        Container { name: format!("c{index}"), lifecycle, ..Container::default() }
    });
    let entry = |key: &str, value: &str| (key.to_owned(), value.to_owned());
    let labels = |has_it: bool| has_it.then(|| [entry(label::KEY, label.value)].into());
    let named = if label.names_the_server { "c0" } else { "" };
    let owner = OwnerReference { kind: label.owner.to_owned(), ..OwnerReference::default() };
    let metadata = ObjectMeta {
        labels: labels(label.is_the_pods),
        annotations: Some(
            [entry(label::PARAMETERS, world.query), entry(label::CONTAINERS, named)].into(),
        ),
        owner_references: Some(vec![owner]),
        ..ObjectMeta::default()
    };
    let spec = PodSpec {
        containers: containers.collect(),
        termination_grace_period_seconds: Some(world.grace / SECOND),
        readiness_gates: world.has_cloud_balancer.then(|| {
            vec![PodReadinessGate { condition_type: "target-health.elbv2.k8s.aws/web".to_owned() }]
        }),
        ..PodSpec::default()
    };
    let namespace = ObjectMeta { labels: labels(!label.is_the_pods), ..ObjectMeta::default() };
    (Pod { metadata, spec: Some(spec), status: None }, namespace)
}

fn parameters(query: &str) -> Parameters {
    let (parameters, warnings) = Parameters::default().with_query(query);
    assert_eq!(warnings, []);
    parameters
}
