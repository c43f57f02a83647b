//! What the agent says of a hook and its pod.

use drain_api::{gate::Route, time::Uptime};

use crate::{PortHints, parameters::Parameters};

/// What is known of a hook from its start.
#[derive(Clone, Debug, Default)]
pub struct Call {
    pub parameters: Parameters,
    /// When the caller sent its first SYN.
    pub started: Uptime,
    /// A container's own hook is calling, and not kubelet.
    pub is_from_pod: bool,
    pub route: Route,
    /// 0 if the kernel cannot tell.
    pub kubelet_cgroup: u64,
    pub gate_port: u16,
    pub hints: PortHints,
    /// The pod's filters saw this call's SYN, which proves that they see its other packets too.
    pub was_seen_by_filters: bool,
}

/// What a running hook needs to know of its pod, and that can change while it runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HookFacts {
    pub is_terminating: bool,
    pub is_opted_out: bool,
    pub is_forced: bool,
    pub has_filters: bool,
    pub grace_seconds: u64,
    /// The shortest that a liveness or startup probe sets for a restart.
    pub probe_grace_seconds: Option<u64>,
    /// Another container's hook from the label has been answered, while this one ran.
    pub has_twin_ended: bool,
    pub release: Option<String>,
}
