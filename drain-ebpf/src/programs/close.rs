//! Has a response say `Connection: close`, while the pod's gate runs.

use aya_ebpf::{
    bindings::{__sk_buff, TC_ACT_SHOT, bpf_sock},
    programs::TcContext,
};
use drain_ebpf::PodPort;
use drain_wire::{
    arrivals::Source,
    http1::{Chance, Http1State, Patch},
};
use zerocopy::transmute;

use crate::{
    arrivals,
    maps::{drain_closing, drain_connections},
    marks,
    origin::now_ns,
    packet::NEXT,
    segment::{ACK, FIN, RST, SYN, Segment, overwrite},
    sockets::{Socket, stored},
};

#[inline(always)]
pub fn offer(
    ctx: &TcContext,
    segment: &Segment,
    socket: Socket,
    state: &Http1State,
    chance: Chance,
) -> Option<()> {
    let (netns_cookie, port) = (state.netns_cookie.get(), segment.ports()[0]);
    let port = match chance {
        Chance::Overwrite(_) => PodPort::for_http1(netns_cookie, port),
        // No byte that follows the place may have gone out yet.
        Chance::Insert { .. }
            if segment.seq == socket.tcp.snd_nxt
                && segment.flags & (ACK | FIN | RST | SYN) == ACK =>
        {
            PodPort::for_header(netns_cookie, port)
        }
        Chance::Insert { .. } => return None,
    };
    // SAFETY: the value is copied at once.
    let (until_ns, now_ns) = (*unsafe { drain_closing.get(port) }?, now_ns());
    if now_ns < until_ns && segment.has_plain_options(ctx) {
        let (source, peer) = (Source::unpack(state.source.get())?, &segment.tuple.destination);
        let is_due =
            arrivals::tables(netns_cookie)?.offer_close(source, peer, state, chance, now_ns);
        if let (Chance::Insert { before }, true) = (chance, is_due) {
            marks::ask_for_header(ctx, before);
        }
    }
    Some(())
}

/// For a segment that the shifter has marked. The client is counted only now, when it has the header.
#[inline(always)]
pub fn note_told(socket: *mut bpf_sock) -> Option<()> {
    let state = stored(&drain_connections, socket).filter(|state| state.note_told())?;
    arrivals::tables(state.netns_cookie.get())?.note_told(Source::unpack(state.source.get())?);
    Some(())
}

/// A segment that cannot be changed is dropped, and TCP sends it again.
#[inline(always)]
pub fn rewrite(ctx: &TcContext, segment: &Segment, patch: Patch) -> i32 {
    if patch.length == 0 {
        return NEXT;
    }
    let patch = transmute!(Patch { seq: patch.seq.wrapping_sub(segment.seq), ..patch });
    let (tcp_start, payload_start) = (segment.tcp_start, segment.payload_start());
    drain_rewrite(ctx.skb.skb, tcp_start, payload_start, segment.payload_len, patch)
}

/// Global, so that the verifier checks the loop only once. The patch counts from the payload's start.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn drain_rewrite(
    skb: *mut __sk_buff,
    tcp_start: usize,
    payload_start: u32,
    payload_len: u32,
    patch: u64,
) -> i32 {
    let (ctx, patch): (_, Patch) = (TcContext::new(skb), transmute!(patch));
    let write = |offset, byte| overwrite(&ctx, tcp_start, payload_start, offset, byte);
    patch.apply(0, payload_len, write).map_or(TC_ACT_SHOT, |()| NEXT)
}
