//! Sums the arrivals that count for a hook.

use std::time::Duration;

use drain_api::time::Uptime;
use drain_wire::{
    arrivals::{MEMORY_NS, Pauses, Source, Tally},
    pod::Tables,
};

use crate::ArrivalSelector;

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
    /// Where that other would go.
    pub expected_at: Option<Source>,
    /// Connections whose client was told to close.
    pub sent_close: u64,
    /// The calls that clients have dropped at their GOAWAY.
    pub calls_dropped: u64,
    /// The connections that found no listener.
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
            // Refused datagrams are among no connections.
            sum.refused += tally.refused.get().min(tally.connections.get());
            sum.last_connection =
                sum.last_connection.max(Uptime::from_nanos(tally.last_connection_ns.get()));
            sum.last = sum.last.max(time(tally.last_ns.get()));
            sum.expect_more(tally, tally.last_ns.get(), &tally.pauses);
        }
        let peers = clients.into_iter().flat_map(|clients| &clients.peers);
        for peer in peers.filter(|peer| counted[peer.tally()]) {
            sum.expect_more(&arrivals.tallies[peer.tally()], peer.last_ns.get(), &peer.pauses);
            sum.calls_dropped += u64::from(peer.calls_dropped.get());
        }
        sum
    }

    fn expect_more(&mut self, tally: &Tally, last_ns: u64, pauses: &Pauses) {
        let Some(last) = time(last_ns) else { return };
        let until = last + longest_silence(last_ns, pauses);
        if until > self.expected_until {
            (self.expected_until, self.expected_at) = (until, tally.source());
        }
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

/// The shared tally counts for every hook.
pub fn counts(tally: &Tally, selector: &ArrivalSelector) -> bool {
    tally.source().is_none_or(|source| selector.counts(source))
}

/// The tables say 0 for never.
pub fn time(nanos: u64) -> Option<Uptime> {
    (nanos != 0).then(|| Uptime::from_nanos(nanos))
}
