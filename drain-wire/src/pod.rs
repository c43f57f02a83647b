//! What each event at a pod does to its tables.

use crate::{
    arrivals::{Arrivals, Source},
    http1::{Http1State, Patch, Received},
};

/// An IP address as it is on the wire. IPv4 is mapped into IPv6.
pub type Address = [u32; 4];

/// The tables of a pod that has a gate, or is terminating.
#[derive(Clone, Copy)]
pub struct Tables<'a> {
    pub arrivals: &'a Arrivals,
}

impl Tables<'_> {
    #[inline(always)]
    pub fn note_connection(self, source: Source, _: &Address, is_refused: bool, now_ns: u64) {
        let tally = self.arrivals.tally(source);
        if is_refused {
            tally.refused.increment();
        }
        tally.connections.increment();
        tally.last_connection_ns.set(now_ns);
        tally.note(now_ns);
    }

    #[inline(always)]
    pub fn note_received(self, source: Source, _: &Address, _: Received, now_ns: u64) {
        self.arrivals.tally(source).note(now_ns);
    }

    #[inline(always)]
    pub fn note_datagram(self, port: u16, _: &Address, now_ns: u64) {
        self.arrivals.tally(Source::udp(port)).note(now_ns);
    }

    /// While a gate runs, for a response that has a line which can say `close`.
    #[inline(always)]
    pub fn offer_close(self, source: Source, _: &Address, state: &Http1State, line: Patch, _: u64) {
        if state.send_close(line) {
            self.arrivals.tally(source).sent_close.increment();
        }
    }

    /// For a connection of a terminating pod. `last_sent_ns` is 0 if the pod sent nothing on it.
    #[inline(always)]
    pub fn note_end(self, source: Source, last_sent_ns: u64, is_cut: bool) {
        let tally = self.arrivals.tally(source);
        if is_cut {
            tally.cut.increment();
        }
        tally.last_sent_ns.set(last_sent_ns.max(tally.last_sent_ns.get()));
    }
}
