//! Finds the tables in which `drain-wire` counts what arrives at a pod.

use drain_wire::{clients::Clients, pod::Tables};

use crate::maps::{drain_arrivals, drain_clients};

/// `None` unless the pod has a gate, or is terminating.
#[inline(always)]
pub fn tables(netns_cookie: u64) -> Option<Tables<'static>> {
    // SAFETY: RCU keeps the value until the program returns, and it is made of shared cells.
    let arrivals = unsafe { drain_arrivals.get(netns_cookie) }?;
    Some(Tables { arrivals, clients: clients(netns_cookie) })
}

/// `None` unless the pod has a gate.
#[inline(always)]
pub fn clients(netns_cookie: u64) -> Option<&'static Clients> {
    // SAFETY: as above.
    unsafe { drain_clients.get(netns_cookie) }
}
