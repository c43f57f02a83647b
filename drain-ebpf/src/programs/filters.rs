//! The gate's two filters, on the interface of each pod that has a hook.

use aya_ebpf::{
    Global,
    bindings::BPF_TCP_ESTABLISHED,
    helpers::{bpf_sk_lookup_udp, bpf_sk_release},
    macros::classifier,
    programs::TcContext,
};
use drain_ebpf::{FIRST_EPHEMERAL_PORT, Source, Tuple};

use crate::{
    arrivals, close, follow, origin,
    packet::{NEXT, Packet, UDP, find_socket},
    segment::Segment,
    stand_in,
};

#[unsafe(no_mangle)]
static GATE_PORT: Global<u16> = Global::new(0);

const DNS: u16 = 53;

/// It changes and drops nothing.
#[classifier]
pub fn drain_gate_in(ctx: TcContext) -> i32 {
    let Some(packet) = Packet::parse(&ctx) else { return NEXT };
    if packet.protocol == UDP {
        note_datagram(&ctx, &packet);
    } else if let Some(segment) = Segment::parse(&ctx, &packet) {
        if segment.ports()[1] == GATE_PORT.load() {
            stand_in::note_call(&segment);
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
        return stand_in::verdict(&segment);
    }
    if segment.payload_len == 0 {
        return NEXT;
    }
    let Some((notes, oldest_unacked)) = follow::notes_of_sender(&ctx, &segment) else {
        return NEXT;
    };
    close::forget_acknowledged(notes, oldest_unacked);
    if let Some(line) = follow::sent(&ctx, &segment, notes) {
        close::choose(&ctx, &segment, notes, line);
    }
    close::rewrite(&ctx, &segment, notes.rewritten)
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
    (!is_reply).then(|| arrivals::note(netns_cookie, Source::udp(port).pack()))
}
