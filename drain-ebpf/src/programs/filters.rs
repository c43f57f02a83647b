//! The gate's two filters, on the interface of each pod that has a hook.

use aya_ebpf::{
    bindings::bpf_sock,
    helpers::{bpf_sk_release, bpf_skc_lookup_tcp},
    macros::classifier,
    programs::TcContext,
};

use crate::{
    close, datagram, fallback_sleep,
    gate_port::GATE_PORT,
    goaway, http1, http2,
    maps::drain_connections,
    marks::Mark,
    packet::{NEXT, Packet, UDP, find_socket},
    payload::HAS_LOOP,
    segment::{RST, SYN, Segment},
    sockets::{Socket, stored},
};

/// It changes or drops a segment only to hide a client's answer to its GOAWAY.
#[classifier]
pub fn drain_gate_in(ctx: TcContext) -> i32 {
    let Some(packet) = Packet::parse(&ctx) else { return NEXT };
    if packet.protocol == UDP {
        datagram::note(&ctx, &packet);
    } else if let Some(segment) = Segment::parse(&ctx, &packet) {
        if segment.ports()[1] == GATE_PORT.load() {
            fallback_sleep::note_call(&segment);
        } else if HAS_LOOP.load() != 0 && (segment.payload_len > 0 || Mark::Told.is_on(&ctx)) {
            return received(&ctx, &segment);
        }
    }
    NEXT
}

#[classifier]
pub fn drain_gate_out(ctx: TcContext) -> i32 {
    let segment = Packet::parse(&ctx).and_then(|packet| Segment::parse(&ctx, &packet));
    let Some(segment) = segment else { return NEXT };
    if segment.ports()[0] == GATE_PORT.load() {
        return fallback_sleep::verdict(&segment);
    }
    // SAFETY: the kernel passes a valid context.
    let socket = unsafe { (*ctx.skb.skb).__bindgen_anon_2.sk };
    if HAS_LOOP.load() == 0 || socket.is_null() {
        return NEXT;
    }
    Socket::new(socket).map_or(NEXT, |socket| sent(&ctx, &segment, socket))
}

#[inline(always)]
fn received(ctx: &TcContext, segment: &Segment) -> i32 {
    let socket = find_socket(ctx, bpf_skc_lookup_tcp, &segment.tuple, segment.is_v4);
    if socket.is_null() {
        return NEXT;
    }
    let has_payload = segment.payload_len > 0 && segment.flags & (SYN | RST) == 0;
    let verdict = if has_payload { read_payload(ctx, segment, socket) } else { NEXT };
    if Mark::Told.is_on(ctx) {
        goaway::note_told(socket).or_else(|| close::note_told(socket));
    }
    // SAFETY: the lookup took this reference, and the socket is not used again.
    unsafe { bpf_sk_release(socket.cast()) };
    verdict
}

/// A connection gets the state of only one protocol. HTTP/2 is tried first, as its first bytes show it.
#[inline(always)]
fn read_payload(ctx: &TcContext, segment: &Segment, socket: *mut bpf_sock) -> i32 {
    let as_http1 = stored(&drain_connections, socket);
    if as_http1.is_none_or(|state| state.asked() == 0)
        && let Some(state) = http2::state_of_receiver(ctx, segment, socket, as_http1)
    {
        return http2::received(ctx, segment, socket, state);
    }
    if let Some(state) = as_http1.or_else(|| http1::first_state_of_receiver(socket, segment)) {
        http1::received(ctx, segment, state);
    }
    NEXT
}

#[inline(always)]
fn sent(ctx: &TcContext, segment: &Segment, socket: Socket) -> i32 {
    let has_payload = segment.payload_len > 0;
    let as_http1 = has_payload.then(|| stored(&drain_connections, socket.common)).flatten();
    if as_http1.is_none_or(|state| state.asked() == 0)
        && let Some(state) = http2::state_of_sender(ctx, segment, socket, as_http1)
    {
        return http2::sent(ctx, segment, socket, state);
    }
    let first = || has_payload.then(|| http1::first_state(socket, &segment.tuple.reversed()))?;
    let Some(state) = as_http1.or_else(first) else { return NEXT };
    state.forget_acknowledged(socket.tcp.snd_una);
    if let Some(chance) = http1::sent(ctx, segment, state) {
        close::offer(ctx, segment, socket, state, chance);
    }
    close::rewrite(ctx, segment, state.patch())
}
