//! The gate's two filters, on the interface of each pod that has a hook.

use aya_ebpf::{
    bindings::BPF_TCP_ESTABLISHED,
    helpers::{bpf_sk_lookup_udp, bpf_sk_release},
    macros::classifier,
    programs::TcContext,
};
use drain_ebpf::Tuple;
use drain_wire::arrivals::FIRST_EPHEMERAL_PORT;

use crate::{
    address::leaves_the_pod,
    arrivals, close, fallback_sleep, follow,
    gate_port::GATE_PORT,
    origin,
    packet::{NEXT, Packet, UDP, find_socket},
    segment::Segment,
};

const DNS: u16 = 53;

/// It changes and drops nothing.
#[classifier]
pub fn drain_gate_in(ctx: TcContext) -> i32 {
    let Some(packet) = Packet::parse(&ctx) else { return NEXT };
    if packet.protocol == UDP {
        note_datagram(&ctx, &packet);
    } else if let Some(segment) = Segment::parse(&ctx, &packet) {
        if segment.ports()[1] == GATE_PORT.load() {
            fallback_sleep::note_call(&segment);
        } else if segment.payload_len > 0 {
            follow::received(&ctx, &segment);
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
    if segment.payload_len == 0 {
        return NEXT;
    }
    let Some((state, oldest_unacked)) = follow::state_of_sender(&ctx, &segment) else {
        return NEXT;
    };
    state.forget_acknowledged(oldest_unacked);
    if let Some(line) = follow::sent(&ctx, &segment, state) {
        close::choose(&ctx, &segment, state, line);
    }
    close::rewrite(&ctx, &segment, state.patch())
}

#[inline(always)]
fn note_datagram(ctx: &TcContext, packet: &Packet) -> Option<()> {
    let ports: [u16; 2] = ctx.load(packet.start).ok()?;
    let tuple = Tuple { source: packet.source, destination: packet.destination, ports };
    let netns_cookie = origin::gated_netns(&tuple.destination)?;
    let socket = find_socket(ctx, bpf_sk_lookup_udp, &tuple, packet.is_v4);
    // SAFETY: the lookup took a reference to the socket.
    let is_connected = unsafe { socket.as_ref() }?.state == BPF_TCP_ESTABLISHED;
    // SAFETY: as above, and the socket is not used again.
    unsafe { bpf_sk_release(socket.cast()) };
    let [source_port, port] = ports.map(u16::from_be);
    let is_reply = port >= FIRST_EPHEMERAL_PORT && (is_connected || source_port == DNS);
    if !is_reply && leaves_the_pod(&tuple.destination, &tuple.source) {
        arrivals::tables(netns_cookie)?.note_datagram(port, &tuple.source, origin::now_ns());
    }
    Some(())
}
