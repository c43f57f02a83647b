//! Gives the edges of a peer's selective acknowledgements in the socket's numbers.

use core::ops::Range;

use aya_ebpf::programs::TcContext;
use drain_wire::shift::Shift;

use crate::{
    edit,
    segment::{Segment, TCP_HEADER},
};

const END: u8 = 0;
const NOTHING: u8 = 1;
const SACK: u8 = 5;

/// A header has at most 40 bytes of options, and so four blocks.
const MOST_OPTIONS: usize = 40;
const MOST_EDGES: usize = 8;

#[inline(always)]
pub fn unshift(ctx: &TcContext, segment: &Segment, shift: &Shift) -> Option<()> {
    let Some(edges) = find_edges(ctx, segment) else { return Some(()) };
    for offset in (0..MOST_EDGES).map(|edge| edges.start + 4 * edge) {
        if offset + 4 > edges.end {
            break;
        }
        let edge = u32::from_be(ctx.load(segment.tcp_start + offset).ok()?);
        edit::replace(ctx, segment.tcp_start, offset, edge, shift.unshift(edge))?;
    }
    Some(())
}

/// Offsets are from the start of the TCP header.
#[inline(always)]
fn find_edges(ctx: &TcContext, segment: &Segment) -> Option<Range<usize>> {
    let mut at = TCP_HEADER;
    for _ in 0..MOST_OPTIONS {
        let [kind, length]: [u8; 2] = ctx.load(segment.tcp_start + at).ok()?;
        let next = drain_option_end(at, kind, length);
        if next > segment.tcp_len {
            break;
        }
        if kind == SACK {
            return Some(at + 2..next);
        }
        at = next;
    }
    None
}

/// Beyond any header if no option can follow.
///
/// The verifier knows nothing of what a global function gives. It would otherwise follow each sum of
/// lengths, and Linux 6.12 gives up on that, in a `bpf_loop` too.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn drain_option_end(at: usize, kind: u8, length: u8) -> usize {
    match (kind, length) {
        (NOTHING, _) => at + 1,
        (END, _) | (_, ..2) => usize::MAX,
        _ => at + usize::from(length),
    }
}
