//! The connections that eBPF saw arrive at a gated netns, and which of them a hook cares about.

use drain_api::gate::GateRun;
use drain_core::{hook::Parameters, time::Uptime};

#[derive(Clone, Debug)]
pub struct Filter {
    /// The cgroup that the hook came from, or 0 if the kernel cannot tell.
    pub kubelet_cgroup: u64,
    pub gate_port: u16,
    pub parameters: Parameters,
}

impl Filter {
    pub fn counts(&self, origin_cgroup: u64, port: u16) -> bool {
        let is_kubelets = origin_cgroup != 0 && origin_cgroup == self.kubelet_cgroup;
        !is_kubelets && port != self.gate_port && self.parameters.covers(port)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub connections: u64,
    pub last: Uptime,
}

#[derive(Debug, Default)]
pub struct Arrivals {
    /// Each with its origin cgroup and port.
    pub tallies: Vec<(u64, u16, Tally)>,
    /// When the node's map last had no room for an arrival, which may have been one here.
    pub last_lost: Uptime,
}

impl Arrivals {
    pub fn tally(&self, filter: &Filter) -> Tally {
        let counted = self.tallies.iter().filter(|(origin, port, _)| filter.counts(*origin, *port));
        counted.fold(Tally { connections: 0, last: self.last_lost }, |sum, (.., tally)| Tally {
            connections: sum.connections + tally.connections,
            last: sum.last.max(tally.last),
        })
    }
}

/// A hook that was answered, kept to count the connections that come too late.
#[derive(Clone, Debug)]
pub struct Answered {
    pub run: GateRun,
    pub filter: Filter,
    pub arrivals_by_then: u64,
}

impl Answered {
    /// The run with its late connections filled in, if it had any.
    pub fn with_late(self, arrivals: &Arrivals) -> Option<GateRun> {
        let all = arrivals.tally(&self.filter).connections;
        let late_connections = all.saturating_sub(self.arrivals_by_then);
        (late_connections > 0).then_some(GateRun { late_connections, ..self.run })
    }
}
