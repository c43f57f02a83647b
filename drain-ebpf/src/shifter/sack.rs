//! Gives the edges of a peer's selective acknowledgements in the socket's numbers.

use core::ffi::c_void;

use aya_ebpf::{bindings::__sk_buff, helpers::bpf_loop, programs::TcContext};
use drain_wire::shift::Shift;

use crate::{
    edit,
    segment::{Segment, TCP_HEADER},
};

const END: u8 = 0;
const NOTHING: u8 = 1;
const SACK: u8 = 5;

/// A header has at most 40 bytes of options, and so four blocks.
const MOST_OPTIONS: u32 = 40;
const MOST_EDGES: usize = 8;

/// Offsets are from the start of the TCP header.
#[repr(C)]
struct Options {
    skb: *mut __sk_buff,
    tcp_start: usize,
    end: usize,
    /// The rest is changed by the steps.
    next: usize,
    /// Where the edges of the SACK option begin and end, once that is found.
    edges: [usize; 2],
}

#[inline(always)]
pub fn unshift(ctx: &TcContext, segment: &Segment, shift: &Shift) -> Option<()> {
    let (skb, tcp_start, end) = (ctx.skb.skb, segment.tcp_start, segment.tcp_len);
    let mut options = Options { skb, tcp_start, end, next: TCP_HEADER, edges: [0; 2] };
    let step: extern "C" fn(u64, &mut Options) -> u64 = find_edges;
    // SAFETY: the helper calls `step` with `options`, which outlives the call.
    unsafe { bpf_loop(MOST_OPTIONS, step as *mut c_void, (&raw mut options).cast(), 0) };
    let [first, end] = options.edges;
    for offset in (0..MOST_EDGES).map(|edge| first + 4 * edge) {
        if offset + 4 > end {
            break;
        }
        let edge = u32::from_be(ctx.load(tcp_start + offset).ok()?);
        edit::replace(ctx, tcp_start, offset, edge, shift.unshift(edge))?;
    }
    Some(())
}

/// Reads one option, and gives 1 when there is no need for another.
extern "C" fn find_edges(_: u64, options: &mut Options) -> u64 {
    let (ctx, at) = (TcContext::new(options.skb), options.next);
    let Ok([kind, length]) = ctx.load::<[u8; 2]>(options.tcp_start + at) else { return 1 };
    options.next += if kind == NOTHING { 1 } else { usize::from(length) };
    if kind == END || options.next > options.end || (kind != NOTHING && length < 2) {
        return 1;
    }
    if kind == SACK {
        options.edges = [at + 2, options.next];
    }
    (kind == SACK).into()
}
