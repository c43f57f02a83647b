//! The program on the ingress of a terminating pod. It finds each segment's socket once, for the
//! pod's counts and for the shield.

use aya_ebpf::{
    bindings::BPF_TCP_LISTEN, helpers::bpf_sk_release, macros::classifier, programs::TcContext,
};

use crate::{
    datagram, endings,
    packet::{NEXT, Packet, UDP},
    segment::Segment,
    shield,
};

#[classifier]
pub fn drain_shield(ctx: TcContext) -> i32 {
    let Some(packet) = Packet::parse(&ctx) else { return NEXT };
    if packet.protocol == UDP {
        datagram::note(&ctx, &packet);
        return NEXT;
    }
    let Some(segment) = Segment::parse(&ctx, &packet) else { return NEXT };
    let mut socket = segment.lookup_socket(&ctx, segment.ports()[1]);
    // SAFETY: the lookup took a reference to the socket.
    if !socket.is_null() && unsafe { (*socket).state } == BPF_TCP_LISTEN {
        // SAFETY: as above, and the socket is not used again.
        unsafe { bpf_sk_release(socket.cast()) };
        socket = core::ptr::null_mut();
    }
    if socket.is_null() {
        socket = shield::redirected_socket(&ctx, &segment);
    }
    if socket.is_null() {
        return NEXT;
    }
    endings::hear(&ctx, &segment, socket);
    let flags = shield::safe_flags(&segment, socket);
    // SAFETY: the lookup took this reference, and the socket is not used again.
    unsafe { bpf_sk_release(socket.cast()) };
    flags.map_or(NEXT, |flags| shield::strip(&ctx, &segment, flags))
}
