//! The connections that eBPF saw arrive at a gated sandbox.

use std::collections::HashMap;

use drain_core::{hook::Parameters, time::Uptime};

/// A port scan must not grow the tally without bound. The rest is kept under `ANY_PORT`.
const MAX_KINDS: usize = 1024;
const ANY_PORT: u16 = 0;

/// Which inbound connections one hook cares about.
#[derive(Clone)]
pub struct Filter {
    /// The cgroup that the hook came from, or 0 if the kernel cannot tell.
    pub kubelet_cgroup: u64,
    pub gate_port: u16,
    pub parameters: Parameters,
}

impl Filter {
    pub fn counts(&self, origin_cgroup: u64, port: u16) -> bool {
        let is_kubelets = origin_cgroup != 0 && origin_cgroup == self.kubelet_cgroup;
        !is_kubelets && port != self.gate_port && (port == ANY_PORT || self.parameters.covers(port))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub connections: u64,
    pub last: Uptime,
}

/// By origin cgroup and port.
#[derive(Default)]
pub struct Arrivals(HashMap<(u64, u16), Tally>);

impl Arrivals {
    pub fn note(&mut self, origin_cgroup: u64, port: u16) {
        let kind = (origin_cgroup, port);
        let has_room = self.0.len() < MAX_KINDS || self.0.contains_key(&kind);
        let tally = self.0.entry(if has_room { kind } else { (0, ANY_PORT) }).or_default();
        *tally = Tally { connections: tally.connections + 1, last: Uptime::now() };
    }

    pub fn tally(&self, filter: &Filter) -> Tally {
        let counted = self.0.iter().filter(|((origin, port), _)| filter.counts(*origin, *port));
        counted.fold(Tally::default(), |sum, (_, tally)| Tally {
            connections: sum.connections + tally.connections,
            last: sum.last.max(tally.last),
        })
    }
}
