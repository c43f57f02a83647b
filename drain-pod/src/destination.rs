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

use crate::spec::containers;

/// What stands in the way of a move, for each port. The default is nothing, as with no Service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Destination {
    /// Each with the port that it concerns. `None` is all of them.
    obstacles: Vec<(Option<u16>, Obstacle)>,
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
}

/// A Service that selects the pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: String,
    pub spec: ServiceSpec,
}

impl Destination {
    pub fn unknown() -> Self {
        let obstacle = Obstacle { why: ObstacleKind::Unknown, service: String::new() };
        Self { obstacles: vec![(None, obstacle)] }
    }

    pub fn add(&mut self, pod: &Backend, service: &Service, endpoints: &[Endpoint]) {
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
        let ports = containers(spec).flat_map(|container| container.ports.iter().flatten());
        let named =
            ports.filter_map(|it| Some((it.name.clone()?, it.container_port.try_into().ok()?)));
        Self {
            name: metadata.name.clone().unwrap_or_default(),
            node: spec.node_name.clone(),
            labels: metadata.labels.clone().unwrap_or_default(),
            named_ports: named.collect(),
            subdomain: spec.subdomain.clone().filter(|_| spec.hostname.is_some()),
        }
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
            let name = endpoint.target_ref.as_ref().and_then(|pod| pod.name.as_ref());
            // With publishNotReadyAddresses, `ready` is true whatever the other two say.
            let is_ready = endpoint.conditions.as_ref().is_none_or(|it| {
                it.ready != Some(false) && it.serving != Some(false) && it.terminating != Some(true)
            });
            is_ready
                && name != Some(&self.name)
                && (!is_local_only || endpoint.node_name == self.node)
        };
        endpoints.iter().filter(is_another).count()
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

fn is_headless(service: &ServiceSpec) -> bool {
    service.cluster_ip.as_deref() == Some("None")
}
