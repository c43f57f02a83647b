//! Sums the arrivals that count for a hook.

use std::time::Duration;

use drain_api::time::Uptime;
use drain_wire::{arrivals::Tally, pod::Tables};

use crate::ArrivalSelector;

/// Under sparse traffic, a silence proves something only when it is this many times the longest.
const PAUSES: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub connections: u64,
    pub last_connection: Uptime,
    /// Of a connection, a request or a datagram.
    pub last: Option<Uptime>,
    /// Until when another would be no surprise, going by the pauses so far.
    pub expected_until: Uptime,
    /// Connections whose client was told to close.
    pub sent_close: u64,
    /// Those of `connections` that found no listener.
    pub refused: u64,
    /// Until when traffic may have come unseen.
    pub unwatched_until: Option<Uptime>,
}

impl Traffic {
    pub fn of(tables: Tables<'_>, selector: &ArrivalSelector, now: Uptime) -> Self {
        let unwatched_until = time(tables.arrivals.unwatched_until_ns.get());
        let mut sum = Self { unwatched_until, ..Self::default() };
        for tally in tables.arrivals.tallies.iter().filter(|tally| counts(tally, selector)) {
            let last = Uptime::from_nanos(tally.last_ns.get());
            let pause = Duration::from_millis(tally.pauses.longest_ms(now.as_nanos()).into());
            sum.connections += tally.connections.get();
            sum.sent_close += tally.sent_close.get();
            sum.refused += tally.refused.get();
            sum.last_connection =
                sum.last_connection.max(Uptime::from_nanos(tally.last_connection_ns.get()));
            sum.last = sum.last.max(time(tally.last_ns.get()));
            sum.expected_until = sum.expected_until.max(last + pause * PAUSES);
        }
        sum
    }

    pub fn accepted(&self) -> u64 {
        self.connections.saturating_sub(self.refused)
    }
}

/// What a pod's clients met while it terminated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failures {
    pub requests_cut: u64,
    pub connections_refused: u64,
    /// When something last arrived, or was sent to a client.
    pub last_used: Option<Uptime>,
}

impl Failures {
    pub fn of(tables: Tables<'_>, selector: &ArrivalSelector) -> Self {
        // If kubelet's cgroup is not known, anything from the node may be a probe.
        let may_be_probes = |tally: &Tally| {
            selector.kubelet_cgroup == 0 && tally.source().is_some_and(|source| source.cgroup != 0)
        };
        let all = tables.arrivals.tallies.iter();
        let tallies = all.filter(|tally| counts(tally, selector) && !may_be_probes(tally));
        let last_ns = |tally: &Tally| tally.last_ns.get().max(tally.last_sent_ns.get());
        Self {
            requests_cut: tallies.clone().map(|tally| tally.cut.get()).sum(),
            connections_refused: tallies.clone().map(|tally| tally.refused.get()).sum(),
            last_used: tallies.map(last_ns).max().and_then(time),
        }
    }
}

/// The shared tally counts for every hook.
fn counts(tally: &Tally, selector: &ArrivalSelector) -> bool {
    tally.source().is_none_or(|source| selector.counts(source))
}

/// The tables say 0 for never.
fn time(nanos: u64) -> Option<Uptime> {
    (nanos != 0).then(|| Uptime::from_nanos(nanos))
}
