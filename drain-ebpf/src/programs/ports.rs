//! Remembers the ports on which each pod accepts connections.
//!
//! A sidecar's REDIRECT changes the port after the shield has seen a segment. These are the ports
//! that it can have changed it to.

use aya_ebpf::bindings::BPF_ANY;
use drain_ebpf::{Address, Ports};

use crate::maps::drain_ports;

/// Two CPUs at once can drop a port. Its next connection brings it back.
#[inline(always)]
pub fn note(address: &Address, port: u16) {
    let known @ [a, b, c, d, e, f, g, _] = of(address);
    if !has(known, port) {
        let _ = drain_ports.insert(address, [port, a, b, c, d, e, f, g], BPF_ANY.into());
    }
}

#[inline(always)]
pub fn has([a, b, c, d, e, f, g, h]: Ports, port: u16) -> bool {
    a == port
        || b == port
        || c == port
        || d == port
        || e == port
        || f == port
        || g == port
        || h == port
}

/// Newest first, and 0 where there is none.
#[inline(always)]
pub fn of(address: &Address) -> Ports {
    // SAFETY: the value is copied at once.
    unsafe { drain_ports.get(address) }.copied().unwrap_or([0; 8])
}
