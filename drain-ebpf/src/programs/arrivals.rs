//! Counts what arrives at a pod that has a gate, or is terminating.

use drain_ebpf::{Source, Tally};

use crate::{
    maps::{add, drain_arrivals},
    origin::now_ns,
};

#[inline(always)]
pub fn note_connection(netns_cookie: u64, source: Source, is_refused: bool) {
    let Some(tally) = tally(netns_cookie, source.pack()) else { return };
    if is_refused {
        add!(tally.refused, 1);
    }
    add!(tally.connections, 1);
    let now = now_ns();
    // SAFETY: `tally` points into a map value.
    let tally = unsafe { &mut *tally };
    tally.last_connection_ns = now;
    tally.note(now);
}

/// For a request or a datagram.
#[inline(always)]
pub fn note(netns_cookie: u64, source: u64) {
    if let Some(tally) = tally(netns_cookie, source) {
        // SAFETY: `tally` points into a map value.
        unsafe { (*tally).note(now_ns()) };
    }
}

#[inline(always)]
pub fn note_told(netns_cookie: u64, source: u64) {
    if let Some(tally) = tally(netns_cookie, source) {
        add!(tally.told, 1);
    }
}

/// `last_sent_ns` is 0 for a connection on which the pod sent nothing.
#[inline(always)]
pub fn note_end(netns_cookie: u64, source: Source, last_sent_ns: u64, is_cut: bool) {
    let Some(tally) = tally(netns_cookie, source.pack()) else { return };
    add!(tally.cut, u64::from(is_cut));
    // SAFETY: `tally` points into a map value.
    unsafe { (*tally).last_sent_ns = last_sent_ns.max((*tally).last_sent_ns) };
}

/// If two CPUs claim one tally at once, one arrival counts for the other's source.
#[inline(always)]
fn tally(netns_cookie: u64, source: u64) -> Option<*mut Tally> {
    // SAFETY: RCU keeps the value until the program returns.
    let arrivals = unsafe { &mut *drain_arrivals.get_ptr_mut(netns_cookie)? };
    for tally in &mut arrivals.tallies {
        if tally.source == 0 {
            tally.source = source;
            return Some(tally);
        }
        if tally.source == source {
            return Some(tally);
        }
    }
    Some(&raw mut arrivals.others)
}
