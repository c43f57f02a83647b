//! Small readings of a pod's spec that the other modules share.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, LifecycleHandler, PodSpec};

pub const DEFAULT_GRACE_SECONDS: u64 = 30;

pub fn grace_seconds(spec: &PodSpec) -> u64 {
    let stated = spec.termination_grace_period_seconds;
    stated.map_or(DEFAULT_GRACE_SECONDS, |seconds| seconds.try_into().unwrap_or(0))
}

/// Init containers and native sidecars too.
pub fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.containers.iter().chain(spec.init_containers.iter().flatten())
}

/// The container that declares this TCP port.
pub fn owner_of_port(spec: &PodSpec, number: u16) -> Option<&Container> {
    containers(spec).find(|container| {
        container.ports.iter().flatten().any(|port| {
            port.container_port == i32::from(number)
                && port.protocol.as_deref().is_none_or(|name| name == "TCP")
        })
    })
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

pub(crate) fn entry<'a>(map: &'a Option<BTreeMap<String, String>>, key: &str) -> Option<&'a str> {
    Some(map.as_ref()?.get(key)?)
}

pub fn declares_udp(spec: &PodSpec) -> bool {
    let mut ports = containers(spec).flat_map(|container| container.ports.iter().flatten());
    ports.any(|port| port.protocol.as_deref().is_some_and(|protocol| protocol != "TCP"))
}
