//! Finds the tables in which `drain-wire` counts what arrives at a pod.

use drain_wire::pod::Tables;

use crate::maps::{drain_arrivals, drain_clients};

/// `None` unless the pod has a gate, or is terminating.
#[inline(always)]
pub fn tables(netns_cookie: u64) -> Option<Tables<'static>> {
    // SAFETY: RCU keeps the values until the program returns, and they are made of shared cells.
    unsafe {
        Some(Tables {
            arrivals: drain_arrivals.get(netns_cookie)?,
            clients: drain_clients.get(netns_cookie),
        })
    }
}
