//! Has the shifter insert a GOAWAY, while the gate of a deleted pod runs.

use aya_ebpf::{
    bindings::{BPF_TCP_ESTABLISHED, bpf_sock},
    programs::TcContext,
};
use drain_ebpf::PodPort;
use drain_wire::{Address, arrivals::Source, http2::Http2State};
use zerocopy::transmute;

use crate::{
    arrivals,
    maps::{drain_closing, drain_http2},
    marks::{self, Mark},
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
        marks::send_copy(ctx, Mark::Copy);
    }
}

/// For a segment that the shifter has marked. The client is counted only now, when it has the GOAWAY.
#[inline(always)]
pub fn note_told(socket: *mut bpf_sock) -> Option<()> {
    let state = stored(&drain_http2, socket).filter(|state| state.note_told(now_ns()))?;
    arrivals::tables(state.netns_cookie.get())?.note_told(Source::unpack(state.source.get())?);
    Some(())
}

/// For a connection that its client closes.
#[inline(always)]
pub fn note_close(socket: *mut bpf_sock, peer: Address) {
    if let Some(state) = stored(&drain_http2, socket) {
        let [first, second]: [u64; 2] = transmute!(peer);
        // SAFETY: the pointer comes from a reference.
        unsafe { drain_note_dropped(state, first, second) };
    }
}

/// Global, so that the verifier checks it only once.
///
/// # Safety
///
/// The pointer is null, or valid for the call.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn drain_note_dropped(
    state: *const Http2State,
    first_of_address: u64,
    second_of_address: u64,
) -> i32 {
    // SAFETY: by the caller's promise.
    let state = unsafe { state.as_ref() };
    let note = |state: &Http2State| {
        let (peer, now_ns) = (transmute!([first_of_address, second_of_address]), now_ns());
        let calls = Some(state.calls_dropped(now_ns)).filter(|&calls| calls > 0)?;
        let source = Source::unpack(state.source.get())?;
        arrivals::tables(state.netns_cookie.get())?.note_dropped(source, &peer, calls, now_ns);
        Some(())
    };
    state.and_then(note).is_some().into()
}
