//! Which addresses are a pod's own. `Flow::is_internal` says the same of a snapshot's.

use drain_ebpf::Address;

pub const V4_MAPPED: u32 = 0xffff_u32.to_be();

#[inline(always)]
pub fn leaves_the_pod(local: &Address, remote: &Address) -> bool {
    let difference = (local[0] ^ remote[0])
        | (local[1] ^ remote[1])
        | (local[2] ^ remote[2])
        | (local[3] ^ remote[3]);
    difference != 0 && !is_loopback(local) && !is_loopback(remote)
}

/// Istio's sidecar puts `::6` on `lo`, as its IPv6 twin of 127.0.0.6.
#[inline(always)]
pub fn is_loopback(&[a, b, c, d]: &Address) -> bool {
    let last = u32::from_be(d);
    a | b == 0 && ((c == V4_MAPPED && last >> 24 == 127) || (c == 0 && matches!(last, 1 | 6)))
}
