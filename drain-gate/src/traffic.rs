//! Sums the arrivals that count for a hook.

use std::time::Duration;

use drain_api::time::Uptime;
use drain_wire::{
    arrivals::{MEMORY_NS, Pauses, Source, Tally},
    clients::{Clients, ONE_CALL_MS},
    pod::Tables,
};

use crate::ArrivalSelector;

/// How far back the tables tell of pauses.
pub const MEMORY: Duration = Duration::from_nanos(MEMORY_NS);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub connections: u64,
    pub last_connection: Uptime,
    /// Of a connection, a request or a datagram.
    pub last: Option<Uptime>,
    /// Of a client's connection, or a datagram.
    pub last_new: Uptime,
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
    /// Until when a client found no room in the tables.
    pub full_until: Option<Uptime>,
}

impl Traffic {
    pub fn of(tables: Tables<'_>, selector: &ArrivalSelector) -> Self {
        let Tables { arrivals, clients, .. } = tables;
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
            // `last_connection_ns` includes monitors, and `last_ns` requests.
            let is_udp = tally.source().is_some_and(|source| source.is_udp);
            let last_new_ns = if is_udp { u64::MAX } else { tally.last_connection_ns.get() };
            sum.last_new =
                sum.last_new.max(Uptime::from_nanos(last_new_ns.min(tally.last_ns.get())));
            sum.expect_more(tally, expected_ns(tally.last_ns.get(), &tally.pauses));
        }
        let Some(clients) = clients else { return sum };
        (sum.calls_dropped, sum.full_until) =
            (clients.calls_dropped.get(), time(clients.full_ns.get()));
        for peer in clients.peers.iter().filter(|peer| counted[peer.tally()]) {
            sum.expect_more(
                &arrivals.tallies[peer.tally()],
                expected_ns(peer.last_ns.get(), &peer.pauses),
            );
        }
        for (number, together) in
            clients.sums.iter().enumerate().filter(|&(number, _)| counted[number])
        {
            let tally = &arrivals.tallies[number];
            sum.expect_more(tally, together.crowd_expected_ns.get());
            if has_passers_by(clients, number) {
                sum.expect_more(
                    tally,
                    expected_ns(together.last_newcomer_ns.get(), &together.newcomers),
                );
            }
        }
        sum
    }

    fn expect_more(&mut self, tally: &Tally, until_ns: u64) {
        let until = Uptime::from_nanos(until_ns);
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
    let began = tables.clients.into_iter().flat_map(|clients| &clients.traffic_began_ns);
    tables.arrivals.tallies.iter().zip(began).any(|(tally, began_ns)| {
        let (last_ns, began) = (tally.last_ns.get(), time(began_ns.get()));
        let [last, expected] =
            [last_ns, expected_ns(last_ns, &tally.pauses)].map(Uptime::from_nanos);
        counts(tally, selector)
            && began.is_some_and(|began| {
                began < at && last.since(began) >= Duration::from_millis(ONE_CALL_MS.into())
            })
            && at < expected.max(last + quiet)
    })
}

fn expected_ns(last_ns: u64, pauses: &Pauses) -> u64 {
    if last_ns == 0 { 0 } else { pauses.expected_until_ns(last_ns) }
}

/// Whether a tally's new addresses are mostly ones that never come again, as far as can be told.
fn has_passers_by(clients: &Clients, tally: usize) -> bool {
    let since_ns = clients.sums[tally].last_newcomer_ns.get().saturating_sub(MEMORY_NS);
    let peers = clients.peers.iter().filter(|peer| peer.tally() == tally);
    clients.crowded_ns.get() > since_ns
        || peers.filter(|peer| peer.was_seen_once() && peer.last_ns.get() > since_ns).count() > 1
}

/// The shared tally counts for every hook.
pub fn counts(tally: &Tally, selector: &ArrivalSelector) -> bool {
    tally.source().is_none_or(|source| selector.counts(source))
}

/// The tables say 0 for never.
pub fn time(nanos: u64) -> Option<Uptime> {
    (nanos != 0).then(|| Uptime::from_nanos(nanos))
}
