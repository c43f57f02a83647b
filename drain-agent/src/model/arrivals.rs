//! What eBPF saw arrive at a gated netns, and which of it a hook cares about.

use std::time::Duration;

use drain_api::gate::GateRun;
use drain_core::{hook::Parameters, time::Uptime};
use drain_wire::arrivals::{Arrivals, FIRST_EPHEMERAL_PORT, Source};

/// Under sparse traffic, a silence proves something only when it is this many times the longest.
const PAUSES: u32 = 3;

#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The cgroup that the hook came from, or 0 if the kernel cannot tell.
    pub kubelet_cgroup: u64,
    pub gate_port: u16,
    /// The pod's ports for metrics and health checks.
    pub left_out: Vec<u16>,
    pub parameters: Parameters,
}

impl Filter {
    pub fn counts(&self, source: Source) -> bool {
        let Source { cgroup, port, is_udp } = source;
        if is_udp {
            let is_meant = |&named: &u16| named.min(FIRST_EPHEMERAL_PORT) == port;
            return self.parameters.ports.is_empty() || self.parameters.ports.iter().any(is_meant);
        }
        let is_kubelets = cgroup != 0 && cgroup == self.kubelet_cgroup as u32;
        let is_left_out = port == self.gate_port || self.left_out.contains(&port);
        !is_kubelets && !is_left_out && self.parameters.covers(port)
    }
}

/// The sum of the arrivals that count for a hook.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub connections: u64,
    pub last_connection: Uptime,
    /// Of a connection, a request or a datagram.
    pub last: Option<Uptime>,
    /// Until when another would be no surprise, going by the pauses so far.
    pub expected_until: Uptime,
    /// Connections whose client was told to close.
    pub told: u64,
    /// Those of `connections` that found no listener.
    pub refused: u64,
}

impl Traffic {
    pub fn of(arrivals: &Arrivals, filter: &Filter, now: Uptime) -> Self {
        let mut sum = Self::default();
        for tally in arrivals.tallies.iter() {
            if tally.source().is_none_or(|source| filter.counts(source)) {
                let last = Uptime::from_nanos(tally.last_ns.get());
                let pause = Duration::from_millis(tally.pauses.longest_ms(now.as_nanos()).into());
                sum = Self {
                    connections: sum.connections + tally.connections.get(),
                    last_connection: sum
                        .last_connection
                        .max(Uptime::from_nanos(tally.last_connection_ns.get())),
                    last: sum.last.max((tally.last_ns.get() != 0).then_some(last)),
                    expected_until: sum.expected_until.max(last + pause * PAUSES),
                    told: sum.told + tally.sent_close.get(),
                    refused: sum.refused + tally.refused.get(),
                };
            }
        }
        sum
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
        let all = Traffic::of(arrivals, &self.filter, self.run.ended).connections;
        let late_connections = all.saturating_sub(self.arrivals_by_then);
        (late_connections > 0).then_some(GateRun { late_connections, ..self.run })
    }
}
