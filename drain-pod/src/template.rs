//! What advice must know of a pod's spec, to write the patch for its workload.

use drain_api::termination::{ContainerHook, Template};
use k8s_openapi::{
    api::core::v1::{Container, PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use crate::{
    hooks::gate_path_of,
    label::{CHANGES, typed_query},
    owner,
    pre_stop::OwnHook,
};

/// A longer hook is left out, because each record would keep it.
const LONGEST_HOOK: usize = 1024;

pub fn of(metadata: &ObjectMeta, spec: &PodSpec) -> Template {
    let hook = |container: &Container| {
        let sleep = || Some(OwnHook::of(container).text().to_owned());
        let pre_stop = gate_path_of(spec, &container.name).or_else(sleep)?;
        (1..=LONGEST_HOOK)
            .contains(&pre_stop.len())
            .then(|| ContainerHook { container: container.name.clone(), pre_stop })
    };
    Template {
        revision: owner::revision(metadata).map(str::to_owned),
        hooks: spec.containers.iter().filter_map(hook).collect(),
        gate_parameters: typed_query(metadata).unwrap_or_default(),
        is_injected: metadata.annotations.as_ref().is_some_and(|all| all.contains_key(CHANGES)),
    }
}
