//! Remembers which cgroup dialled a gated sandbox, so that the gate can ignore kubelet's probes.

use aya_ebpf::{bindings::BPF_ANY, helpers::bpf_ktime_get_ns};
use drain_ebpf::{Address, Dial, Origin};

use crate::maps::{drain_gated, drain_origins};

/// Long enough for one lost SYN. An older entry belongs to an earlier use of the source port.
const HANDSHAKE_NS: u64 = 2_000_000_000;

/// The netns cookie of the gated sandbox that has this address.
#[inline(always)]
pub fn gated_netns(address: &Address) -> Option<u64> {
    // SAFETY: the value is copied at once.
    unsafe { drain_gated.get(address) }.copied()
}

#[inline(always)]
pub fn note(dial: &Dial, source: &Address, cgroup: u64) {
    let origin = Origin { cgroup, dialled_ns: now_ns() };
    let _ = drain_origins.insert(dial, origin, BPF_ANY.into());
    let _ = drain_origins.insert(dial.to_any_port(source), origin, BPF_ANY.into());
}

/// As [`cgroup_of`], for a connection that has been through the pod's own NAT.
#[inline(always)]
pub fn cgroup_of_accepted(dial: &Dial, source: &Address) -> u64 {
    of(dial).or_else(|| of(&dial.to_any_port(source))).map_or(0, |origin| origin.cgroup)
}

/// The cgroup that is dialling, or 0 for a connection from elsewhere.
#[inline(always)]
pub fn cgroup_of(dial: &Dial) -> u64 {
    of(dial).map_or(0, |origin| origin.cgroup)
}

/// `None` unless the node itself is dialling.
#[inline(always)]
pub fn of(dial: &Dial) -> Option<Origin> {
    // SAFETY: the value is copied at once.
    let origin = unsafe { drain_origins.get(dial) }.copied();
    origin.filter(|origin| now_ns().wrapping_sub(origin.dialled_ns) < HANDSHAKE_NS)
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}
