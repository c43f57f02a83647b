//! Has the shifter insert a GOAWAY, while the gate of a deleted pod runs.

use aya_ebpf::{
    bindings::{BPF_TCP_ESTABLISHED, bpf_sock},
    programs::TcContext,
};
use drain_ebpf::PodPort;
use drain_wire::{arrivals::Source, http2::Http2State};

use crate::{
    arrivals,
    maps::{drain_closing, drain_http2},
    marks,
    origin::now_ns,
    segment::{ACK, FIN, RST, SYN, Segment},
    sockets::{Socket, stored},
};

/// For a segment that begins between two frames.
#[inline(always)]
pub fn offer(ctx: &TcContext, segment: &Segment, socket: Socket, state: &Http2State) {
    let port = PodPort::for_http2(state.netns_cookie.get(), segment.ports()[0]);
    // SAFETY: the value is copied at once.
    let Some(&until_ns) = (unsafe { drain_closing.get(port) }) else { return };
    let (tcp, now_ns) = (socket.tcp, now_ns());
    let bytes_sent = tcp.bytes_acked + u64::from(tcp.snd_nxt.wrapping_sub(tcp.snd_una));
    // SAFETY: the packet holds a reference to its socket.
    let is_open = unsafe { (*socket.common).state } == BPF_TCP_ESTABLISHED;
    if now_ns < until_ns
        && is_open
        && segment.seq == tcp.snd_nxt
        && segment.flags & (ACK | FIN | RST | SYN) == ACK
        && segment.has_plain_options(ctx)
        && state.take_turn(bytes_sent, tcp.bytes_received, now_ns)
    {
        marks::send_copy(ctx);
    }
}

/// For a segment that the shifter has marked. The client is counted only now, when it has the GOAWAY.
#[inline(always)]
pub fn note_told(socket: *mut bpf_sock) -> Option<()> {
    let state = stored(&drain_http2, socket).filter(|state| state.note_told(now_ns()))?;
    arrivals::tables(state.netns_cookie.get())?.note_told(Source::unpack(state.source.get())?);
    Some(())
}
