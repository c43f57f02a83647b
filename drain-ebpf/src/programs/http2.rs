//! Feeds a connection's payload to its [`Http2State`].

use aya_ebpf::{
    Global,
    bindings::{BPF_ANY, TC_ACT_SHOT, bpf_sock},
    programs::TcContext,
};
use drain_ebpf::{Address, Tuple};
use drain_wire::{
    http1::{Http1State, Received},
    http2::{HIDDEN_KIND, Http2State, Http2StateV1, Passage, Sent},
    shared::opaque,
};

use crate::{
    arrivals, goaway,
    maps::{drain_connections, drain_http2, drain_http2_early, drain_http2_old},
    origin::now_ns,
    packet::NEXT,
    payload::{self, HAS_LOOP, Reading, Step, step},
    proxy,
    segment::{FIN, Segment},
    sockets::{self, Socket, stored},
};

/// Whether `drain_http2_old` is an earlier release's. If not, the verifier drops all that reads it.
#[unsafe(no_mangle)]
static HAS_HTTP2_V1: Global<u8> = Global::new(0);

/// Enough for 64 KiB of empty frames.
const MOST_STEPS: u32 = 8192;

/// The state of a connection that has not begun, to be copied. One on the stack would not fit.
#[inline(always)]
fn blank() -> &'static Http2State {
    static ZEROS: [u64; size_of::<Http2State>() / 8] = [0; _];
    // SAFETY: all zeros are such a state, and the callers only read it.
    unsafe { &*ZEROS.as_ptr().cast() }
}

/// For a segment from the peer, with payload. Gives the filter's verdict.
#[inline(always)]
pub fn received(
    ctx: &TcContext,
    segment: &Segment,
    socket: *mut bpf_sock,
    state: &Http2State,
) -> i32 {
    let mut was_busy = true;
    let read = || {
        was_busy = false;
        read(ctx, segment, state, client_step);
    };
    if let Some(received) = state.receive(read) {
        note_arrival(state, segment.tuple.source, received);
    }
    // The compiler would share one load between the two, which the verifier refuses.
    let expected = || Socket::new(socket).map_or(segment.seq, |it| opaque(it.tcp.rcv_nxt));
    let passed = match state.passage(segment.seq, segment.payload_len, was_busy, expected) {
        Passage::Unchanged => Some(()),
        Passage::Hide(offset) => segment.overwrite(ctx, offset, HIDDEN_KIND),
        Passage::Drop => None,
    };
    passed.map_or(TC_ACT_SHOT, |()| NEXT)
}

/// For any segment from the pod. Gives the filter's verdict.
#[inline(always)]
pub fn sent(ctx: &TcContext, segment: &Segment, socket: Socket, state: &Http2State) -> i32 {
    let numbers = segment.payload_len + u32::from(segment.flags & FIN != 0);
    let offer = || goaway::offer(ctx, segment, socket, state);
    match state.send(segment.seq, numbers, offer, || read(ctx, segment, state, server_step)) {
        Sent::Passed => {}
        Sent::ShowedAnArrival => note_arrival(state, segment.tuple.destination, Received::Call),
        Sent::MustBeDropped => return TC_ACT_SHOT,
    }
    NEXT
}

/// `None` unless the connection may be HTTP/2. A PROXY header that came alone has begun `as_http1`.
#[inline(always)]
pub fn state_of_receiver(
    ctx: &TcContext,
    segment: &Segment,
    socket: *mut bpf_sock,
    as_http1: Option<&Http1State>,
) -> Option<&'static Http2State> {
    let full = Socket::new(socket);
    let may_be_first =
        full.is_none_or(|it| it.tcp.bytes_received == 0 && segment.seq == it.tcp.rcv_nxt);
    // The bytes of a PROXY header before this segment, and in it.
    let earlier = as_http1.and_then(|state| state.proxy_header_before(segment.seq)).unwrap_or(0);
    let own = if may_be_first { proxy::header_length(ctx, segment) } else { 0 };
    let is_first = may_be_first || earlier != 0;
    let may_be_preface =
        || is_first && ctx.load((segment.payload_start() + own) as usize) == Ok(*b"PRI ");
    let (state, is_first) = match full {
        Some(socket) => (state_of(socket, &segment.tuple, may_be_preface)?, is_first),
        // The handshake is not complete, as under TCP_DEFER_ACCEPT.
        None if may_be_preface() => {
            drain_http2_early.insert(segment.tuple, blank(), BPF_ANY.into()).ok()?;
            (early_state(&segment.tuple)?, true)
        }
        None => (early_state(&segment.tuple)?, false),
    };
    if is_first {
        begin(state, &segment.tuple)?;
        state.begin_client(segment.seq.wrapping_sub(earlier), earlier + own);
        if earlier != 0 {
            sockets::delete(&drain_connections, socket);
        }
    }
    Some(state)
}

/// `None` unless the connection may be HTTP/2.
#[inline(always)]
pub fn state_of_sender(
    ctx: &TcContext,
    segment: &Segment,
    socket: Socket,
    as_http1: Option<&Http1State>,
) -> Option<&'static Http2State> {
    let (tcp, tuple) = (socket.tcp, segment.tuple.reversed());
    let is_first = tcp.bytes_acked == 0 && segment.seq == tcp.snd_una && segment.payload_len > 0;
    // No SETTINGS frame is as long as 64 KiB.
    let may_be_settings = || ctx.load(segment.payload_start() as usize) == Ok(0u8);
    let is_client_silent =
        || tcp.bytes_received == 0 || as_http1.is_some_and(Http1State::is_silent);
    let state = state_of(socket, &tuple, || is_first && is_client_silent() && may_be_settings())?;
    if is_first {
        begin(state, &tuple)?;
        state.begin_server(segment.seq);
    }
    Some(state)
}

/// A socket gets its state before the peer has acknowledged any of its bytes, or never. On an
/// outbound connection the SYN counts as one.
#[inline(always)]
fn state_of(
    socket: Socket,
    tuple: &Tuple,
    may_begin: impl FnOnce() -> bool,
) -> Option<&'static Http2State> {
    // Read first: the other direction makes the state before it sends what is acknowledged.
    let is_too_late = opaque(socket.tcp.bytes_acked) != 0;
    let known = stored(&drain_http2, socket.common).or_else(|| take_over(socket));
    if known.is_some() || is_too_late {
        return known;
    }
    let early =
        early_state(tuple).filter(|early| early.first_received() == socket.first_received());
    let Some(initial) = early.or_else(|| may_begin().then(blank)) else {
        // The other direction may have begun since the first look.
        return stored(&drain_http2, socket.common);
    };
    let state = sockets::store(&drain_http2, socket.common, initial);
    let _ = drain_http2_early.remove(tuple);
    state
}

/// Converts the state that version 0.3.0 left with the socket, if it left one.
#[inline(always)]
fn take_over(socket: Socket) -> Option<&'static Http2State> {
    let old = (HAS_HTTP2_V1.load() != 0).then(|| stored(&drain_http2_old, socket.common))??;
    // Only the direction that takes the old value away may fill the new one in.
    sockets::delete(&drain_http2_old, socket.common).then_some(())?;
    sockets::delete(&drain_connections, socket.common);
    let state = sockets::store(&drain_http2, socket.common, blank())?;
    // SAFETY: both pointers come from references.
    unsafe { drain_take_over(state, old) };
    Some(state)
}

/// Global, so that the verifier checks it only once.
///
/// # Safety
///
/// Each pointer is null, or valid for the call.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn drain_take_over(state: *const Http2State, old: *const Http2StateV1) -> i32 {
    // SAFETY: by the caller's promise.
    let both = unsafe { state.as_ref().zip(old.as_ref()) };
    both.map(|(state, old)| state.take_over(old)).is_some().into()
}

#[inline(always)]
fn early_state(tuple: &Tuple) -> Option<&'static Http2State> {
    // SAFETY: the map is preallocated, so its memory is never freed, and is made of shared cells.
    unsafe { drain_http2_early.get(tuple) }
}

/// Both directions may do this at once, and write the same. `None` unless it is a client's.
#[inline(always)]
fn begin(state: &Http2State, tuple: &Tuple) -> Option<()> {
    if state.netns_cookie.get() == 0 {
        let (netns_cookie, source) = sockets::counted_as(tuple)?;
        state.began_ns.set(now_ns());
        state.source.set(source);
        state.netns_cookie.set(netns_cookie);
    }
    Some(())
}

#[inline(always)]
fn note_arrival(state: &Http2State, from: Address, received: Received) {
    state.note_arrival(now_ns());
    if arrivals::note_received(state.netns_cookie.get(), state.source.get(), from, received) {
        state.spare();
    }
}

#[inline(always)]
fn read(ctx: &TcContext, segment: &Segment, state: &Http2State, step: Step<Http2State>) {
    if !payload::read(ctx, segment, state, step, MOST_STEPS) {
        state.give_up();
    }
}

step!(client_step, drain_read_client, |reading: Http2State| {
    let note = |stream, is_reset| {
        // SAFETY: the pointer comes from a reference.
        _ = unsafe { drain_note_stream(reading.state, stream, u32::from(is_reset)) }
    };
    reading.state.read_client_with(reading, note)
});

/// Global, so that the verifier checks the search for a slot only once.
///
/// # Safety
///
/// The pointer is null, or valid for the call.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn drain_note_stream(
    state: *const Http2State,
    stream: u32,
    is_reset: u32,
) -> i32 {
    // SAFETY: by the caller's promise.
    let state = unsafe { state.as_ref() };
    // Old kernels check and keep a global function even if nothing calls it.
    let state = state.filter(|_| HAS_LOOP.load() != 0);
    state.map(|state| state.note_stream(stream, is_reset != 0)).is_some().into()
}

step!(server_step, drain_read_server, |reading: Http2State| reading.state.read_server(reading));
