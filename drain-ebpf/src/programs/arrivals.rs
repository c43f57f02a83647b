//! Finds the tables in which `drain-wire` counts what arrives at a pod.

use drain_wire::{Address, arrivals::Source, clients::Clients, http1::Received, pod::Tables};
use zerocopy::transmute;

use crate::{
    maps::{drain_arrivals, drain_clients, drain_crowd},
    origin,
};

/// `None` unless the pod has a gate, or is terminating.
#[inline(always)]
pub fn tables(netns_cookie: u64) -> Option<Tables<'static>> {
    // SAFETY: RCU keeps the value until the program returns, and it is made of shared cells.
    let arrivals = unsafe { drain_arrivals.get(netns_cookie) }?;
    let crowd = drain_crowd.get(0).map(|crowd| (crowd, netns_cookie));
    Some(Tables { arrivals, clients: clients(netns_cookie), crowd })
}

/// `None` unless the pod has a gate.
#[inline(always)]
pub fn clients(netns_cookie: u64) -> Option<&'static Clients> {
    // SAFETY: as above.
    unsafe { drain_clients.get(netns_cookie) }
}

/// `source` is packed. Says whether the address must get no GOAWAY.
#[inline(always)]
pub fn note_received(netns_cookie: u64, source: u64, from: Address, received: Received) -> bool {
    let [first, second]: [u64; 2] = transmute!(from);
    drain_note_received(netns_cookie, source, first, second, received) != 0
}

/// The verifier checks a global function once, and not for each path that leads to it. Inlined, this
/// is too much for Linux 6.1. Such a function takes no struct by value, and must give a number.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn drain_note_received(
    netns_cookie: u64,
    source: u64,
    first_of_address: u64,
    second_of_address: u64,
    received: Received,
) -> i32 {
    let from: Address = transmute!([first_of_address, second_of_address]);
    let Some((source, tables)) = Source::unpack(source).zip(tables(netns_cookie)) else {
        return 0;
    };
    tables.note_received(source, &from, received, origin::now_ns()).into()
}
