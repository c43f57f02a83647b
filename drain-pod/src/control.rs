//! What a pod had before it had the gate. With the gate it must never be worse off than with that.

use k8s_openapi::api::core::v1::PodSpec;

use crate::pre_stop::OwnHook;

/// The label reads it from the pod's spec, and tells the gate in the parameter `replaces`. Every
/// [limit of a wait](crate::limits::Limits) follows from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// The gate is for a deletion only, and takes only the time that was added for it.
    NoHook,
    /// The same sleep in every container. It may have a purpose that no traffic shows.
    Sleep,
    /// A hook that the pod's owner wrote: a script, or a call of the gate that names no control.
    OwnHook,
    /// The pod's own hooks, which go on running. There is no wait of ours, and clients are only moved.
    Kept,
}

impl Control {
    /// `None` for hooks that differ. Those set an order, which someone chose.
    pub fn of(hooks: &[OwnHook]) -> Option<Self> {
        let kind = |hook: &OwnHook| match hook {
            OwnHook::None => (Self::NoHook, None),
            OwnHook::Sleep(sleep) => (Self::Sleep, Some(sleep.duration)),
            OwnHook::Other => (Self::OwnHook, None),
        };
        let first = kind(hooks.first().unwrap_or(&OwnHook::None));
        hooks.iter().all(|hook| kind(hook) == first).then_some(first.0)
    }

    /// A native sidecar's hook differs from any other: it runs beside them, and may count on their timing.
    pub fn of_pod(spec: &PodSpec) -> Option<Self> {
        let mut sidecars = spec.init_containers.iter().flatten().map(OwnHook::of);
        let hooks = Vec::from_iter(spec.containers.iter().map(OwnHook::of));
        Self::of(&hooks).filter(|_| sidecars.all(|hook| hook == OwnHook::None))
    }
}
