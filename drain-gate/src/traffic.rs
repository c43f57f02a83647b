//! Sums the arrivals that count for a hook.

use std::time::Duration;

use drain_api::time::Uptime;
use drain_wire::{
    arrivals::{MEMORY_NS, Pauses, Source, Tally},
    pod::Tables,
};

use crate::{ArrivalSelector, PortHints};

/// How far back the tables tell of pauses.
pub const MEMORY: Duration = Duration::from_nanos(MEMORY_NS);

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
    pub fn of(tables: Tables<'_>, selector: &ArrivalSelector) -> Self {
        let Tables { arrivals, clients } = tables;
        let of_clients = clients.map_or(0, |clients| clients.unwatched_until_ns.get());
        let unwatched_until = time(arrivals.unwatched_until_ns.get().max(of_clients));
        let mut sum = Self { unwatched_until, ..Self::default() };
        let counted = arrivals.tallies.each_ref().map(|tally| counts(tally, selector));
        // A port's own pauses are for traffic in which no client comes twice.
        for (tally, _) in arrivals.tallies.iter().zip(counted).filter(|&(_, counts)| counts) {
            sum.connections += tally.connections.get();
            sum.sent_close += tally.sent_close.get();
            sum.refused += tally.refused.get();
            sum.last_connection =
                sum.last_connection.max(Uptime::from_nanos(tally.last_connection_ns.get()));
            sum.last = sum.last.max(time(tally.last_ns.get()));
            sum.expect_more(tally.last_ns.get(), &tally.pauses);
        }
        let peers = clients.into_iter().flat_map(|clients| &clients.peers);
        for peer in peers.filter(|peer| counted[peer.tally()]) {
            sum.expect_more(peer.last_ns.get(), &peer.pauses);
        }
        sum
    }

    fn expect_more(&mut self, last_ns: u64, pauses: &Pauses) {
        let Some(last) = time(last_ns) else { return };
        self.expected_until = self.expected_until.max(last + longest_silence(last_ns, pauses));
    }

    pub fn accepted(&self) -> u64 {
        self.connections.saturating_sub(self.refused)
    }
}

/// Whether traffic had been coming to some port, and had not yet stopped. Only then does its end
/// show that the balancers have heard.
pub fn was_steady_at(
    at: Uptime,
    quiet: Duration,
    tables: Tables<'_>,
    selector: &ArrivalSelector,
) -> bool {
    /// One call's connection and request are closer together than this.
    const LEAST_SPAN: Duration = Duration::from_millis(500);

    let began = tables.clients.into_iter().flat_map(|clients| &clients.traffic_began_ns);
    tables.arrivals.tallies.iter().zip(began).any(|(tally, began_ns)| {
        let (last_ns, began) = (tally.last_ns.get(), time(began_ns.get()));
        let (last, silence) =
            (Uptime::from_nanos(last_ns), longest_silence(last_ns, &tally.pauses));
        counts(tally, selector)
            && began.is_some_and(|began| began < at && last.since(began) >= LEAST_SPAN)
            && at < last + silence.max(quiet)
    })
}

/// How long after an arrival another would be no surprise.
fn longest_silence(last_ns: u64, pauses: &Pauses) -> Duration {
    (Duration::from_millis(pauses.longest_ms(last_ns).into()) * PAUSES).min(MEMORY)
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
    /// `kubelet_cgroup` is 0 if it is not known.
    pub fn of(tables: Tables<'_>, hints: &PortHints, kubelet_cgroup: u64, gate_port: u16) -> Self {
        let is_ambient = hints.is_ambient;
        let selector =
            &mut ArrivalSelector { kubelet_cgroup, gate_port, is_ambient, ..Default::default() };
        // The listeners have gone by now. Any port that has had traffic, or is declared, was served.
        let served =
            tables.arrivals.tcp_ports().filter(|&port| selector.counts(Source::tcp(0, port)));
        let served = served.chain(hints.has_other_port.then_some(0));
        let by_name = PortHints { scraped_port: None, ..hints.clone() };
        let left_out = by_name.left_out(served, selector.ports_with_requests(tables).as_ref());
        selector.left_out = left_out;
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
