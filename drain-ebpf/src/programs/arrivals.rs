//! Counts the connections that arrive at a sandbox whose gate is running.

use aya_ebpf::bindings::BPF_NOEXIST;
use drain_ebpf::{ArrivalKind, Arrivals};

use crate::{
    maps::{add, drain_arrivals},
    origin::now_ns,
};

#[inline(always)]
pub fn note(netns_cookie: u64, origin_cgroup: u64, port: u16) {
    let mut kind = ArrivalKind { netns_cookie, origin_cgroup, port: port.into() };
    if drain_arrivals.get_ptr_mut(kind).is_none() {
        let _ = drain_arrivals.insert(kind, Arrivals::default(), BPF_NOEXIST.into());
        if drain_arrivals.get_ptr_mut(kind).is_none() {
            kind = ArrivalKind::LOST;
        }
    }
    let Some(arrivals) = drain_arrivals.get_ptr_mut(kind) else { return };
    add!(arrivals.connections, 1);
    // SAFETY: `arrivals` came from a map lookup.
    unsafe { (*arrivals).last_ns = now_ns() };
}
