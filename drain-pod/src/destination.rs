//! Where a pod's clients go if they are moved, by what the Services that select it say.

use std::collections::BTreeMap;

use drain_api::obstacle::{Obstacle, ObstacleKind};
use k8s_openapi::{
    api::{
        core::v1::{PodSpec, ServicePort, ServiceSpec},
        discovery::v1::Endpoint,
    },
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use serde::{Deserialize, Serialize};

use crate::{owner, spec::containers};

/// What stands in the way of a move, for each port. The default is nothing, as with no Service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Destination {
    /// Each with the port that it concerns. `None` is all of them.
    obstacles: Vec<(Option<u16>, Obstacle)>,
    pub may_have_service: bool,
    pub successor: Successor,
    pub endpoints: Endpoints,
}

/// Whether each of the pod's Services has another ready endpoint. The worst comes last.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Endpoints {
    #[default]
    Ready,
    /// Also while the pod's own still shows as ready, because the others may be as stale.
    Unknown,
    /// With the Service's name.
    Lacking(String),
}

/// Whether the pod's replacement can start while the pod is still there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Successor {
    #[default]
    Independent,
    /// The API server has yet to say.
    Unknown,
    MayWait,
}

/// What it takes to tell a pod's Services, and its own endpoint in them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Backend {
    name: String,
    node: Option<String>,
    labels: BTreeMap<String, String>,
    named_ports: BTreeMap<String, u16>,
    /// The headless Service under which it has a name of its own, as a StatefulSet's pod does.
    subdomain: Option<String>,
    pub deployment: Option<String>,
    /// It has a volume or a host's port that its replacement may need.
    has_exclusive_claim: bool,
}

/// A Service that selects the pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: String,
    pub spec: ServiceSpec,
}

impl Destination {
    pub fn unknown(pod: &Backend) -> Self {
        let obstacle = Obstacle { why: ObstacleKind::Unknown, service: String::new() };
        let may_block = pod.deployment.is_some() || pod.has_exclusive_claim;
        let successor = if may_block { Successor::Unknown } else { Successor::Independent };
        let (obstacles, endpoints) = (vec![(None, obstacle)], Endpoints::Unknown);
        Self { obstacles, may_have_service: true, successor, endpoints }
    }

    /// For when all of the pod's Services have been added, or none can be read. `is_recreated` says
    /// that its Deployment has the strategy `Recreate`.
    pub fn judge_successor(&mut self, pod: &Backend, is_recreated: bool) {
        let is_unsure =
            |(_, obstacle): &(_, Obstacle)| obstacle.why >= ObstacleKind::NoOtherEndpoint;
        let may_be_last = !self.may_have_service || self.obstacles.iter().any(is_unsure);
        let may_wait = is_recreated || (pod.has_exclusive_claim && may_be_last);
        self.successor = if may_wait { Successor::MayWait } else { Successor::Independent };
    }

    pub fn add(&mut self, pod: &Backend, service: &Service, endpoints: &[Endpoint]) {
        self.may_have_service = true;
        self.endpoints = pod.judge_endpoints(service, endpoints).max(self.endpoints.clone());
        let Some(why) = pod.obstacle_in(service, endpoints) else { return };
        let obstacle = Obstacle { why, service: service.name.clone() };
        // A headless Service gives an address, whose clients may dial any port.
        if is_headless(&service.spec) {
            return self.obstacles.push((None, obstacle));
        }
        let ports = service.spec.ports.iter().flatten().filter_map(|port| pod.target_of(port));
        self.obstacles.extend(ports.map(|port| (Some(port), obstacle.clone())));
    }

    /// The one that delays a move most.
    pub fn obstacle(&self, port: u16) -> Option<&Obstacle> {
        let at_port = self.obstacles.iter().filter(|(own, _)| own.is_none_or(|own| own == port));
        at_port.map(|(_, obstacle)| obstacle).max()
    }

    pub fn lacks_an_endpoint(&self) -> bool {
        self.obstacles.iter().any(|(_, obstacle)| obstacle.why == ObstacleKind::NoOtherEndpoint)
    }
}

impl Backend {
    pub fn of(metadata: &ObjectMeta, spec: &PodSpec) -> Self {
        let ports = || containers(spec).flat_map(|container| container.ports.iter().flatten());
        let has_claim =
            spec.volumes.iter().flatten().any(|it| it.persistent_volume_claim.is_some());
        let workload = owner::workload(metadata);
        let named =
            ports().filter_map(|it| Some((it.name.clone()?, it.container_port.try_into().ok()?)));
        Self {
            name: metadata.name.clone().unwrap_or_default(),
            node: spec.node_name.clone(),
            labels: metadata.labels.clone().unwrap_or_default(),
            named_ports: named.collect(),
            subdomain: spec.subdomain.clone().filter(|_| spec.hostname.is_some()),
            deployment: (workload.kind == "Deployment").then_some(workload.name),
            has_exclusive_claim: has_claim || ports().any(|port| port.host_port > Some(0)),
        }
    }

    pub fn has_exclusive_claim(&self) -> bool {
        self.has_exclusive_claim
    }

    pub fn is_selected_by(&self, service: &ServiceSpec) -> bool {
        let selector = service.selector.as_ref().filter(|selector| !selector.is_empty());
        service.type_.as_deref() != Some("ExternalName")
            && selector.is_some_and(|selector| {
                selector.iter().all(|(key, value)| self.labels.get(key) == Some(value))
            })
    }

    /// How many of a Service's endpoints could take the pod's clients.
    pub fn count_others(&self, service: &ServiceSpec, endpoints: &[Endpoint]) -> usize {
        let is_local_only = service.internal_traffic_policy.as_deref() == Some("Local");
        let is_another = |endpoint: &&Endpoint| {
            is_ready(endpoint)
                && !self.is_behind(endpoint)
                && (!is_local_only || endpoint.node_name == self.node)
        };
        endpoints.iter().filter(is_another).count()
    }

    fn is_behind(&self, endpoint: &Endpoint) -> bool {
        endpoint.target_ref.as_ref().and_then(|pod| pod.name.as_ref()) == Some(&self.name)
    }

    fn judge_endpoints(&self, service: &Service, endpoints: &[Endpoint]) -> Endpoints {
        if endpoints.iter().any(|endpoint| self.is_behind(endpoint) && is_ready(endpoint)) {
            Endpoints::Unknown
        } else if self.count_others(&service.spec, endpoints) == 0 {
            Endpoints::Lacking(service.name.clone())
        } else {
            Endpoints::Ready
        }
    }

    fn obstacle_in(&self, service: &Service, endpoints: &[Endpoint]) -> Option<ObstacleKind> {
        let Service { name, spec } = service;
        let loses_its_name =
            self.subdomain.as_ref() == Some(name) && spec.publish_not_ready_addresses != Some(true);
        if self.count_others(spec, endpoints) == 0 {
            Some(ObstacleKind::NoOtherEndpoint)
        } else if is_headless(spec) {
            Some(if loses_its_name { ObstacleKind::OwnName } else { ObstacleKind::Headless })
        } else {
            let has_affinity = spec.session_affinity.as_deref() == Some("ClientIP");
            has_affinity.then_some(ObstacleKind::SessionAffinity)
        }
    }

    fn target_of(&self, port: &ServicePort) -> Option<u16> {
        match &port.target_port {
            _ if port.protocol.as_deref().is_some_and(|name| name != "TCP") => None,
            Some(IntOrString::String(name)) => self.named_ports.get(name).copied(),
            Some(IntOrString::Int(number)) => (*number).try_into().ok(),
            None => port.port.try_into().ok(),
        }
    }
}

/// With publishNotReadyAddresses, `ready` is true whatever the other two say.
fn is_ready(endpoint: &Endpoint) -> bool {
    endpoint.conditions.as_ref().is_none_or(|it| {
        it.ready != Some(false) && it.serving != Some(false) && it.terminating != Some(true)
    })
}

fn is_headless(service: &ServiceSpec) -> bool {
    service.cluster_ip.as_deref() == Some("None")
}
