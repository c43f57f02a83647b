//! What each event at a pod does to its tables.

use crate::{
    Address,
    arrivals::{Arrivals, MEMORY_NS, Source, TALLIES, Tally},
    clients::{self, Clients, Crowd, Peer, PeerKey},
    endings::{Ending, Endings},
    http1::{Chance, Http1State, Received},
};

/// The tables of a pod that has a gate, or is terminating.
#[derive(Clone, Copy)]
pub struct Tables<'a> {
    pub arrivals: &'a Arrivals,
    /// Only a pod with a gate has this.
    pub clients: Option<&'a Clients>,
    /// The node's crowd, and the netns cookie by which the pod is known there. Only a writer needs it.
    pub crowd: Option<(&'a Crowd, u64)>,
}

/// Where one event is counted.
struct Entries<'a> {
    number: usize,
    tally: &'a Tally,
    peer: Option<&'a Peer>,
    is_in_crowd: bool,
    clients: Option<&'a Clients>,
    now_ns: u64,
}

impl<'a> Tables<'a> {
    /// A new connection is an arrival, unless its address has sent scrapes or health checks to the
    /// port. Then its first bytes decide.
    #[inline(always)]
    pub fn note_connection(self, source: Source, from: &Address, is_refused: bool, now_ns: u64) {
        let entries @ Entries { tally, peer, .. } = self.entries(source, from, now_ns);
        tally.last_connection_ns.set(now_ns);
        let monitor = peer.filter(|peer| peer.has_monitored.get());
        if monitor.is_none() {
            entries.note_arrival();
        }
        if monitor.is_none_or(|peer| peer.is_client.get()) {
            tally.connections.increment();
            if is_refused {
                tally.refused.increment();
            }
        }
    }

    /// Says whether the address has dropped calls at a GOAWAY, and so must get no other.
    #[inline(always)]
    pub fn note_received(
        self,
        source: Source,
        from: &Address,
        received: Received,
        now_ns: u64,
    ) -> bool {
        let entries = self.entries(source, from, now_ns);
        if received == Received::Monitoring {
            entries.peer.inspect(|peer| peer.has_monitored.set(true));
            return false;
        }
        entries.note_arrival();
        entries.peer.inspect(|peer| peer.is_client.set(true));
        if let Some(clients) = self.clients {
            clients.requests[entries.number % TALLIES].note(received);
        }
        entries.peer.is_some_and(|peer| peer.returns.drops_calls.get())
    }

    #[inline(always)]
    pub fn note_datagram(self, port: u16, from: &Address, now_ns: u64) {
        self.entries(Source::udp(port), from, now_ns).note_arrival();
    }

    /// While a gate runs, for a response that can be made to say `close`. Says whether it should.
    ///
    /// A client that comes straight back each time has nowhere else to go, and would use up its
    /// ports. Its new connections are spared for a second each.
    #[inline(always)]
    pub fn offer_close(
        self,
        source: Source,
        to: &Address,
        state: &Http1State,
        chance: Chance,
        now_ns: u64,
    ) -> bool {
        if state.is_spared(now_ns) {
            return false;
        }
        let Entries { tally, peer, .. } = self.entries(source, to, now_ns);
        if let Some(clients) = self.clients.filter(|_| state.is_new())
            && peer.map_or(&clients.other_returns, |peer| &peer.returns).are_too_many(now_ns)
        {
            state.spare(now_ns);
            return false;
        }
        if let Chance::Overwrite(line) = chance
            && state.overwrite(line)
        {
            tally.sent_close.increment();
        }
        true
    }

    /// For a connection whose client has acknowledged what was inserted.
    #[inline(always)]
    pub fn note_told(self, source: Source) {
        self.tally(source).sent_close.increment();
    }

    /// For calls that a client has dropped at its GOAWAY. They count as cut.
    #[inline(always)]
    pub fn note_dropped(self, source: Source, from: &Address, calls: u32, now_ns: u64) {
        let Entries { tally, peer, .. } = self.entries(source, from, now_ns);
        tally.cut.add(calls.into());
        self.clients.inspect(|clients| clients.calls_dropped.add(calls.into()));
        peer.inspect(|peer| peer.returns.drops_calls.set(true));
    }

    /// For a connection of a terminating pod. `last_used_ns` is 0 if it is not known to have been.
    #[inline(always)]
    pub fn note_end(self, endings: &Endings, source: Source, last_used_ns: u64, ending: Ending) {
        let number = self.arrivals.claim(source);
        let tally = &self.arrivals.tallies[number % TALLIES];
        tally.cut.add(ending.requests_cut.into());
        tally.last_sent_ns.set(last_used_ns.max(tally.last_sent_ns.get()));
        endings.note(number, ending);
    }

    /// For a connection that a followed pod closes while it is not known to be terminating.
    #[inline(always)]
    pub fn note_early_end(self, endings: &Endings, source: Source, ending: Ending, now_ns: u64) {
        if ending.requests_cut > 0 || ending.is_unread {
            endings.note_early(self.arrivals.claim(source), ending, now_ns);
        }
    }

    /// It is no arrival, because the pod does not serve the port.
    #[inline(always)]
    pub fn note_refused_datagram(self, port: u16) {
        self.tally(Source::udp(port)).refused.increment();
    }

    #[inline(always)]
    fn tally(self, source: Source) -> &'a Tally {
        &self.arrivals.tallies[self.arrivals.claim(source) % TALLIES]
    }

    #[inline(always)]
    fn entries(self, source: Source, address: &Address, now_ns: u64) -> Entries<'a> {
        // This adds 0 for 36 years of uptime, but the verifier no longer knows the number. Linux 6.1
        // would check all that follows once for each tally, and give up.
        let number = (self.arrivals.claim(source) + (now_ns >> 60) as usize) % TALLIES;
        let (crowd, netns_cookie) = self.crowd.map_or((None, 0), |(crowd, pod)| (Some(crowd), pod));
        let key = PeerKey { netns_cookie, tally: number, hash: clients::hash(source, address) };
        // A closure this large would not be inlined, and the kernel refuses its type.
        let found = match self.clients {
            Some(clients) => clients.peer(crowd, key, now_ns),
            None => None,
        };
        Entries {
            number,
            tally: &self.arrivals.tallies[number % TALLIES],
            peer: found.map(|(peer, _)| peer),
            is_in_crowd: found.is_some_and(|(_, is_in_crowd)| is_in_crowd),
            clients: self.clients,
            now_ns,
        }
    }
}

impl Entries<'_> {
    #[inline(always)]
    fn note_arrival(&self) {
        if let Some(clients) = self.clients {
            let began_ns = &clients.traffic_began_ns[self.number % TALLIES];
            if began_ns.get() == 0 || self.now_ns >= self.tally.last_ns.get() + MEMORY_NS {
                began_ns.set(self.now_ns);
            }
        }
        self.tally.note(self.now_ns);
        let Some((peer, clients)) = self.peer.zip(self.clients) else { return };
        let sum = &clients.sums[self.number % TALLIES];
        if peer.note_arrival(self.now_ns) {
            sum.newcomers.note(&sum.last_newcomer_ns, self.now_ns);
        } else if self.is_in_crowd {
            let expected_ns = peer.pauses.expected_until_ns(self.now_ns);
            sum.crowd_expected_ns.set(expected_ns.max(sum.crowd_expected_ns.get()));
        }
    }
}
