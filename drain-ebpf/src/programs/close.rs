//! Overwrites one header line of a response with `Connection: close`, while the pod's gate runs.

use aya_ebpf::{bindings::TC_ACT_SHOT, programs::TcContext};
use drain_ebpf::{Notes, PodPort, Span, is_after};

use crate::{arrivals, maps::drain_closing, origin::now_ns, packet::NEXT, segment::Segment};

/// Keeps a line from being found again when the sequence numbers have wrapped.
#[inline(always)]
pub fn forget_acknowledged(notes: &mut Notes, oldest_unacked: u32) {
    let Span { seq, length } = notes.rewritten;
    if length != 0 && !is_after(seq.wrapping_add(length), oldest_unacked) {
        notes.rewritten.length = 0;
    }
}

/// Once chosen, the line says `close` in every segment that carries it, whatever the gate does.
#[inline(always)]
pub fn choose(ctx: &TcContext, segment: &Segment, notes: &mut Notes, line: Span) {
    let port = PodPort { netns_cookie: notes.netns_cookie, port: segment.ports()[0].into() };
    // SAFETY: the value is copied at once.
    let until_ns = unsafe { drain_closing.get(port) }.copied();
    if until_ns.is_some_and(|until_ns| now_ns() < until_ns) && segment.has_plain_options(ctx) {
        notes.rewritten = line;
        if core::mem::replace(&mut notes.was_told, 1) == 0 {
            arrivals::note_told(notes.netns_cookie, notes.source);
        }
    }
}

/// A segment that cannot be changed is dropped, and TCP sends it again.
#[inline(always)]
pub fn rewrite(ctx: &TcContext, segment: &Segment, line: Span) -> i32 {
    if line.length == 0 {
        return NEXT;
    }
    // From the end, so that the kernel copies the payload once.
    for index in (0..Span::LONGEST).rev() {
        let offset = line.seq.wrapping_add(index).wrapping_sub(segment.seq);
        if index < line.length
            && offset < segment.payload_len
            && segment.overwrite(ctx, offset, line.closing_byte(index)).is_none()
        {
            return TC_ACT_SHOT;
        }
    }
    NEXT
}
