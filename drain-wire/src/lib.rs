//! What a pod's packets mean: how far each HTTP connection has come, and what has arrived.
//!
//! The eBPF programs keep these types in their maps, and only fetch the bytes and the time for them.
//! So the same code runs in the kernel, in the simulator and under the fuzzer. Each type that goes
//! into a map is `repr(C)`, has no padding, and starts as all zeros.

#![no_std]
// The BPF target has no atomic read-modify-write in `core::sync`.
#![cfg_attr(target_arch = "bpf", feature(core_intrinsics), allow(internal_features))]

pub mod arrivals;
pub mod clients;
pub mod endings;
pub mod heard;
pub mod http1;
pub mod http2;
pub mod inner;
pub mod payload;
pub mod pod;
pub mod proxy;
pub mod shared;
pub mod shift;

/// An IP address as it is on the wire. IPv4 is mapped into IPv6.
pub type Address = [u32; 4];

/// Compares sequence numbers, which wrap.
#[inline(always)]
pub fn is_after(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() > 0
}
