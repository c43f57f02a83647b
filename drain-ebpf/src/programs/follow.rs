//! Feeds each connection's payload to its [`Http1State`].

use core::{ffi::c_void, mem, ptr};

use aya_ebpf::{
    Global,
    bindings::{
        __sk_buff, BPF_NOEXIST, BPF_SK_STORAGE_GET_F_CREATE, BPF_TCP_ESTABLISHED, BPF_TCP_LISTEN,
        BPF_TCP_NEW_SYN_RECV, BPF_TCP_SYN_RECV, bpf_sock, bpf_tcp_sock,
    },
    helpers::{
        self, bpf_loop, bpf_sk_release, bpf_sk_storage_get, bpf_skb_load_bytes, bpf_skc_lookup_tcp,
    },
    programs::TcContext,
};
use drain_ebpf::{Dial, Tuple};
use drain_wire::{
    arrivals::Source,
    http1::{Http1State, Patch, Received},
    payload::{Payload, WINDOW, Window},
    pod::Address,
};

use crate::{
    address::leaves_the_pod,
    arrivals,
    maps::{drain_connections, drain_early, drain_scrape_paths},
    origin,
    packet::find_socket,
    segment::{RST, SYN, Segment},
};

/// Whether the kernel has `bpf_loop`, from Linux 5.17. If not, the verifier drops all of this file.
#[unsafe(no_mangle)]
static HAS_LOOP: Global<u8> = Global::new(0);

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
pub fn received(ctx: &TcContext, segment: &Segment) {
    if HAS_LOOP.load() == 0 || segment.flags & (SYN | RST) != 0 {
        return;
    }
    let socket = find_socket(ctx, bpf_skc_lookup_tcp, &segment.tuple, segment.is_v4);
    if socket.is_null() {
        return;
    }
    if let Some(state) = state_of_receiver(socket, segment)
        && let Some(received) = state.receive(|| read(ctx, segment, state, request_step))
    {
        // SAFETY: both types are sixteen bytes, of which any are valid.
        let [first, second] = unsafe { mem::transmute::<Address, [u64; 2]>(segment.tuple.source) };
        drain_note_received(state.netns_cookie.get(), state.source.get(), first, second, received);
    }
    // SAFETY: the lookup took this reference, and the socket is not used again.
    unsafe { bpf_sk_release(socket.cast()) };
}

/// The verifier checks a global function once, and not for each path that leads to it. Inlined, this
/// is too much for Linux 6.1. Such a function takes only numbers, and must give one.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn drain_note_received(
    netns_cookie: u64,
    source: u64,
    first_of_address: u64,
    second_of_address: u64,
    received: Received,
) -> i32 {
    // SAFETY: both types are sixteen bytes, of which any are valid.
    let from =
        unsafe { mem::transmute::<[u64; 2], Address>([first_of_address, second_of_address]) };
    let Some((source, tables)) = Source::unpack(source).zip(arrivals::tables(netns_cookie)) else {
        return 0;
    };
    tables.note_received(source, &from, received, origin::now_ns());
    1
}

/// For a segment from the pod, with payload. Gives the line that could say `close`.
#[inline(always)]
pub fn sent(ctx: &TcContext, segment: &Segment, state: &Http1State) -> Option<Patch> {
    state.send(segment.seq, segment.ack, || read(ctx, segment, state, response_step))
}

/// Also gives the socket's oldest unacknowledged byte.
#[inline(always)]
pub fn state_of_sender(ctx: &TcContext, segment: &Segment) -> Option<(&'static Http1State, u32)> {
    // SAFETY: the kernel passes a valid context.
    let socket = unsafe { (*ctx.skb.skb).__bindgen_anon_2.sk };
    if HAS_LOOP.load() == 0 || socket.is_null() {
        return None;
    }
    let tcp = tcp_of(socket)?;
    let state =
        stored(socket, None).or_else(|| first_state(socket, tcp, &segment.tuple.reversed()))?;
    Some((state, tcp.snd_una))
}

#[inline(always)]
fn state_of_receiver(socket: *mut bpf_sock, segment: &Segment) -> Option<&'static Http1State> {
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
        tcp_state => stored(socket, None).or_else(|| {
            let tcp = tcp_of(socket)?;
            let state = first_state(socket, tcp, &segment.tuple)?;
            // On an outbound connection the SYN counts as an acknowledged byte.
            let is_unused =
                tcp.bytes_received == 0 && tcp.bytes_acked == 0 && tcp.data_segs_out == 0;
            if is_unused && tcp_state == BPF_TCP_ESTABLISHED && state.netns_cookie.get() == 0 {
                begin(state, &segment.tuple, tcp.rcv_nxt, tcp.snd_nxt);
            }
            Some(state)
        }),
    }
}

/// Gives a socket its early state, if that begins where it did, and otherwise one of unknown kind.
#[inline(always)]
fn first_state(
    socket: *mut bpf_sock,
    tcp: &bpf_tcp_sock,
    tuple: &Tuple,
) -> Option<&'static Http1State> {
    let Some(early) = early_state(tuple) else { return stored(socket, Some(unknown())) };
    let is_its_own = early.began_at(
        tcp.rcv_nxt.wrapping_sub(tcp.bytes_received as u32),
        tcp.snd_una.wrapping_sub(tcp.bytes_acked as u32),
    );
    let state = stored(socket, Some(if is_its_own { early } else { unknown() }));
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
    // On `lo`, a proxy's hop keeps its client's address, and what the pod asks of itself does not.
    let is_a_clients = leaves_the_pod(&tuple.destination, &tuple.source);
    let gated = origin::gated_netns(&tuple.destination).filter(|_| is_a_clients);
    let Some(netns_cookie) = gated else { return };
    let dial = Dial::of(tuple);
    state.netns_cookie.set(netns_cookie);
    state.source.set(Source::tcp(origin::cgroup_of(&dial), dial.port).pack());
    state.begin(first_received, first_sent);
}

/// The socket's state. If it has none, it gets a copy of `initial`.
#[inline(always)]
pub fn stored(socket: *mut bpf_sock, initial: Option<&Http1State>) -> Option<&'static Http1State> {
    let map = ptr::from_ref(&drain_connections).cast_mut().cast();
    let flags = initial.map_or(0, |_| BPF_SK_STORAGE_GET_F_CREATE.into());
    let initial = initial.map_or(ptr::null(), ptr::from_ref).cast_mut().cast();
    // SAFETY: the helper only reads `initial`, and RCU keeps the value until the program returns.
    unsafe { bpf_sk_storage_get(map, socket.cast(), initial, flags).cast::<Http1State>().as_ref() }
}

#[inline(always)]
fn tcp_of(socket: *mut bpf_sock) -> Option<&'static bpf_tcp_sock> {
    // SAFETY: the helper gives null for anything but a full TCP socket.
    unsafe { helpers::bpf_tcp_sock(socket).as_ref() }
}

/// The steps change only the state, which the verifier does not track, so it checks one pass.
#[repr(C)]
struct Reading<'a> {
    skb: *mut __sk_buff,
    state: &'a Http1State,
    seq: u32,
    start: u32,
    length: u32,
}

type Step = extern "C" fn(u64, &Reading<'_>) -> u64;

#[inline(always)]
fn read(ctx: &TcContext, segment: &Segment, state: &Http1State, step: Step) {
    let (seq, start, length) = (segment.seq, segment.payload_start(), segment.payload_len);
    let mut reading = Reading { skb: ctx.skb.skb, state, seq, start, length };
    // SAFETY: the helper calls `step` with `reading`, which outlives the call.
    let steps = unsafe { bpf_loop(MOST_STEPS, step as *mut c_void, (&raw mut reading).cast(), 0) };
    if steps >= MOST_STEPS.into() {
        state.give_up();
    }
}

extern "C" fn request_step(_: u64, reading: &Reading<'_>) -> u64 {
    // SAFETY: RCU keeps the value until the program returns, and only the agent replaces it.
    let scrape_path = || unsafe { drain_scrape_paths.get(reading.state.netns_cookie.get()) };
    (!reading.state.read_request(reading, scrape_path)).into()
}

extern "C" fn response_step(_: u64, reading: &Reading<'_>) -> u64 {
    (!reading.state.read_response(reading)).into()
}

impl Payload for Reading<'_> {
    #[inline(always)]
    fn seq(&self) -> u32 {
        self.seq
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        self.length
    }

    #[inline(always)]
    fn copy(&self, offset: u32, length: u32, window: &Window, at: u32) -> bool {
        // The compiler knows these bounds. It must not leave them out, or the verifier would not.
        // SAFETY: both are plain reads of a local.
        let (at, last) = unsafe { (ptr::read_volatile(&at), ptr::read_volatile(&(length - 1))) };
        let to = window.as_ptr().cast::<u8>().wrapping_add((at % WINDOW) as usize).cast_mut();
        let (from, length) = (self.start + offset, last % WINDOW + 1);
        // SAFETY: the bytes fit, by the trait's promise. The window is made of cells, which only the
        // holder of its direction's lock uses.
        unsafe { bpf_skb_load_bytes(self.skb.cast(), from, to.cast(), length) == 0 }
    }
}
