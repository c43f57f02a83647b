//! Measures the PROXY header that a connection's first segment may begin with.

use aya_ebpf::{bindings::__sk_buff, helpers::bpf_skb_load_bytes, programs::TcContext};
use drain_wire::{
    proxy::{self, Start},
    shared::opaque,
};

use crate::{payload::HAS_LOOP, segment::Segment};

/// 0 if it has none.
#[inline(always)]
pub fn header_length(ctx: &TcContext, segment: &Segment) -> u32 {
    // SAFETY: this is the program's own context.
    unsafe { drain_proxy_header(ctx.skb.skb, segment.payload_start(), segment.payload_len) }
}

/// Global, so that the verifier does not check all that follows once for each length.
///
/// # Safety
///
/// `skb` is the program's context.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn drain_proxy_header(skb: *mut __sk_buff, from: u32, length: u32) -> u32 {
    // Old kernels check and keep a global function even if nothing calls it.
    if HAS_LOOP.load() == 0 {
        return 0;
    }
    let load = |offset: u32, to: *mut u8, count: u32| {
        // SAFETY: each caller has room for that many bytes.
        unsafe { bpf_skb_load_bytes(skb.cast(), from.wrapping_add(offset), to.cast(), count) == 0 }
    };
    let byte = |index: u32| {
        let mut byte = 0;
        (index < length && load(index, &raw mut byte, 1)).then_some(byte)
    };
    let (mut start, size) = (Start::default(), size_of::<Start>() as u32);
    // The compiler knows these bounds. It must not leave them out, or the verifier would not.
    let count = opaque(length.min(size).wrapping_sub(1)) % size + 1;
    if load(0, start.as_mut_ptr(), count) { proxy::header_length(start, byte) } else { 0 }
}
