//! A pod's own preStop hooks, which the label keeps. Its clients are moved while they run.

use k8s_openapi::api::core::v1::PodSpec;
use serde::{Deserialize, Serialize};

use crate::{
    hooks::is_meant_for_us,
    pre_stop::OwnHook,
    spec::{containers, pre_stop},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KeptHooks {
    /// The longest of them, if all are sleeps. Nothing says which container is the server.
    pub sleep_ms: Option<u64>,
}

impl KeptHooks {
    /// `None` if it has no hook, or has the gate.
    pub fn of(spec: &PodSpec) -> Option<Self> {
        let hooked = Vec::from_iter(containers(spec).filter(|one| pre_stop(one).is_some()));
        if hooked.is_empty() || hooked.iter().any(|one| is_meant_for_us(spec, &one.name)) {
            return None;
        }
        let sleeps = hooked.into_iter().map(|one| Some(OwnHook::of(one).sleep()?.duration));
        let longest = sleeps.collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().max());
        Some(Self { sleep_ms: longest.map(drain_api::time::millis) })
    }
}
