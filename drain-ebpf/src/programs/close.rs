//! Overwrites one header line of a response with `Connection: close`, while the pod's gate runs.

use aya_ebpf::{bindings::TC_ACT_SHOT, programs::TcContext};
use drain_ebpf::PodPort;
use drain_wire::{
    arrivals::Source,
    http1::{Http1State, Patch},
};

use crate::{arrivals, maps::drain_closing, origin::now_ns, packet::NEXT, segment::Segment};

#[inline(always)]
pub fn choose(ctx: &TcContext, segment: &Segment, state: &Http1State, line: Patch) -> Option<()> {
    let netns_cookie = state.netns_cookie.get();
    let port = PodPort::for_http1(netns_cookie, segment.ports()[0]);
    // SAFETY: the value is copied at once.
    let (until_ns, now_ns) = (*unsafe { drain_closing.get(port) }?, now_ns());
    if now_ns < until_ns && segment.has_plain_options(ctx) {
        let (source, peer) = (Source::unpack(state.source.get())?, &segment.tuple.destination);
        arrivals::tables(netns_cookie)?.offer_close(source, peer, state, line, now_ns);
    }
    Some(())
}

/// A segment that cannot be changed is dropped, and TCP sends it again.
#[inline(always)]
pub fn rewrite(ctx: &TcContext, segment: &Segment, patch: Patch) -> i32 {
    let write = |offset, byte| segment.overwrite(ctx, offset, byte);
    patch.apply(segment.seq, segment.payload_len, write).map_or(TC_ACT_SHOT, |()| NEXT)
}
