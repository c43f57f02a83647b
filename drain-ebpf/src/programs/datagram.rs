//! Counts a datagram as an arrival, unless it answers one of the pod's own.

use aya_ebpf::{
    bindings::BPF_TCP_ESTABLISHED,
    helpers::{bpf_sk_lookup_udp, bpf_sk_release},
    programs::TcContext,
};
use drain_ebpf::Tuple;
use drain_wire::arrivals::FIRST_EPHEMERAL_PORT;

use crate::{
    address::leaves_the_pod,
    arrivals, origin,
    packet::{Packet, find_socket},
};

const DNS: u16 = 53;

#[inline(always)]
pub fn note(ctx: &TcContext, packet: &Packet) -> Option<()> {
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
