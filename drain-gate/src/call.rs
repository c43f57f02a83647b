//! What the agent says of a hook and its pod.

use drain_api::{gate::Route, time::Uptime};
use drain_pod::{limits::Grace, parameters::Parameters, ports::PortHints};

/// What is known of one call of a hook from its start.
#[derive(Clone, Debug, Default)]
pub struct HookCall {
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

impl HookFacts {
    pub fn grace(&self) -> Grace {
        let (seconds, probe_seconds) = (self.grace_seconds, self.probe_grace_seconds);
        Grace { seconds, probe_seconds, is_deletion: self.is_terminating }
    }
}
