//! Feeds a connection's payload to its [`Http1State`].

use aya_ebpf::{
    bindings::{
        BPF_NOEXIST, BPF_TCP_ESTABLISHED, BPF_TCP_LISTEN, BPF_TCP_NEW_SYN_RECV, BPF_TCP_SYN_RECV,
        bpf_sock,
    },
    programs::TcContext,
};
use drain_ebpf::Tuple;
use drain_wire::http1::{Chance, Http1State};

use crate::{
    arrivals,
    maps::{drain_connections, drain_early, drain_scrape_paths},
    payload::{self, Reading, Step, step},
    proxy,
    segment::Segment,
    sockets::{self, Socket},
};

/// The lines and chunks that are read of one segment. With more, the connection is of unknown kind.
const MOST_STEPS: u32 = 2048;

/// The state of a connection of unknown kind, to be copied. One on the stack would not fit.
#[inline(always)]
fn unknown() -> &'static Http1State {
    static ZEROS: [u64; size_of::<Http1State>() / 8] = [0; _];
    // SAFETY: all zeros are such a state, and the callers only read it.
    unsafe { &*ZEROS.as_ptr().cast() }
}

/// For a segment from the peer, with payload.
#[inline(always)]
pub fn received(ctx: &TcContext, segment: &Segment, state: &Http1State) {
    let read = || {
        state.skip_proxy_header(segment.seq, || proxy::header_length(ctx, segment));
        read(ctx, segment, state, request_step);
    };
    if let Some(received) = state.receive(read) {
        let (netns_cookie, source) = (state.netns_cookie.get(), state.source.get());
        arrivals::note_received(netns_cookie, source, segment.tuple.source, received);
    }
}

/// For a segment from the pod, with payload. Gives its chance to say `close`.
#[inline(always)]
pub fn sent(ctx: &TcContext, segment: &Segment, state: &Http1State) -> Option<Chance> {
    state.send(segment.seq, segment.ack, || read(ctx, segment, state, response_step))
}

/// For a socket that has none stored.
#[inline(always)]
pub fn first_state_of_receiver(
    socket: *mut bpf_sock,
    segment: &Segment,
) -> Option<&'static Http1State> {
    // SAFETY: the caller holds a reference to the socket.
    match unsafe { (*socket).state } {
        BPF_TCP_LISTEN => None,
        // Under TCP_DEFER_ACCEPT, or if the handshake's last segment was lost.
        BPF_TCP_NEW_SYN_RECV | BPF_TCP_SYN_RECV => {
            let is_new = drain_early.insert(segment.tuple, unknown(), BPF_NOEXIST.into()).is_ok();
            let state = early_state(&segment.tuple)?;
            if is_new {
                begin(state, &segment.tuple, segment.seq, segment.ack);
            }
            Some(state)
        }
        tcp_state => {
            let socket @ Socket { tcp, .. } = Socket::new(socket)?;
            let state = first_state(socket, &segment.tuple)?;
            // On an outbound connection the SYN counts as an acknowledged byte.
            let is_unused =
                tcp.bytes_received == 0 && tcp.bytes_acked == 0 && tcp.data_segs_out == 0;
            if is_unused && tcp_state == BPF_TCP_ESTABLISHED && state.netns_cookie.get() == 0 {
                begin(state, &segment.tuple, tcp.rcv_nxt, tcp.snd_nxt);
            }
            Some(state)
        }
    }
}

/// Gives a socket its early state, if that begins where it did, and otherwise one of unknown kind.
#[inline(always)]
pub fn first_state(socket: Socket, tuple: &Tuple) -> Option<&'static Http1State> {
    let store = |initial| sockets::store(&drain_connections, socket.common, initial);
    let Some(early) = early_state(tuple) else { return store(unknown()) };
    let first_sent = socket.tcp.snd_una.wrapping_sub(socket.tcp.bytes_acked as u32);
    let is_its_own = early.began_at(socket.first_received(), first_sent);
    let state = store(if is_its_own { early } else { unknown() });
    let _ = drain_early.remove(tuple);
    state
}

#[inline(always)]
fn early_state(tuple: &Tuple) -> Option<&'static Http1State> {
    // SAFETY: the map is preallocated, so its memory is never freed, and is made of shared cells.
    unsafe { drain_early.get(tuple) }
}

#[inline(always)]
fn begin(state: &Http1State, tuple: &Tuple, first_received: u32, first_sent: u32) {
    let Some((netns_cookie, source)) = sockets::counted_as(tuple) else { return };
    state.netns_cookie.set(netns_cookie);
    state.source.set(source);
    state.begin(first_received, first_sent);
}

#[inline(always)]
fn read(ctx: &TcContext, segment: &Segment, state: &Http1State, step: Step<Http1State>) {
    if !payload::read(ctx, segment, state, step, MOST_STEPS) {
        state.give_up();
    }
}

step!(request_step, drain_read_request, |reading: Http1State| {
    // SAFETY: RCU keeps the value until the program returns, and only the agent replaces it.
    let scrape_path = || unsafe { drain_scrape_paths.get(reading.state.netns_cookie.get()) };
    reading.state.read_request(reading, scrape_path)
});

step!(response_step, drain_read_response, |reading: Http1State| {
    reading.state.read_response(reading)
});
