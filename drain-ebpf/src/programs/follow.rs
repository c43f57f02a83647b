//! Feeds each connection's payload to its [`Notes`].

use core::{
    ffi::c_void,
    intrinsics::{AtomicOrdering, atomic_xchg},
    ptr,
};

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
use drain_ebpf::{Dial, Notes, Payload, Source, Span, Tuple, WINDOW};

use crate::{
    arrivals,
    maps::{drain_early, drain_notes},
    origin,
    packet::find_socket,
    segment::{RST, SYN, Segment},
};

/// Whether the kernel has `bpf_loop`, from Linux 5.17. If not, the verifier drops all of this file.
#[unsafe(no_mangle)]
static HAS_LOOP: Global<u8> = Global::new(0);

/// The lines and chunks that are read of one segment. With more, the connection is of unknown kind.
const MOST_STEPS: u32 = 2048;

static UNKNOWN: Notes = Notes::UNKNOWN;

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
    if let Some(notes) = notes_of_receiver(socket, segment)
        && notes.is_http != 0
        && try_lock(&raw mut notes.requests.lock)
    {
        let asked = notes.asked;
        read(ctx, segment, notes, request_step);
        unlock(&raw mut notes.requests.lock);
        if notes.asked != asked {
            arrivals::note(notes.netns_cookie, notes.source);
        }
    }
    // SAFETY: the lookup took this reference, and the socket is not used again.
    unsafe { bpf_sk_release(socket.cast()) };
}

/// For a segment from the pod, with payload. Gives the line that could say `close`.
#[inline(always)]
pub fn sent(ctx: &TcContext, segment: &Segment, notes: &mut Notes) -> Option<Span> {
    if notes.is_http == 0 || !try_lock(&raw mut notes.responses.lock) {
        // The peer gets this segment as it is, so its retransmission must not be taken for new.
        notes.give_up();
        return None;
    }
    if notes.begin_segment(segment.seq, segment.ack) {
        read(ctx, segment, notes, response_step);
    }
    let line = notes.line_to_rewrite(segment.ack);
    unlock(&raw mut notes.responses.lock);
    line
}

/// Also gives the socket's oldest unacknowledged byte.
#[inline(always)]
pub fn notes_of_sender(ctx: &TcContext, segment: &Segment) -> Option<(&'static mut Notes, u32)> {
    // SAFETY: the kernel passes a valid context.
    let socket = unsafe { (*ctx.skb.skb).__bindgen_anon_2.sk };
    if HAS_LOOP.load() == 0 || socket.is_null() {
        return None;
    }
    let tcp = tcp_of(socket)?;
    let notes = stored(socket, None).or_else(|| {
        let Tuple { source, destination, ports: [from, to] } = segment.tuple;
        first_notes(
            socket,
            tcp,
            &Tuple { source: destination, destination: source, ports: [to, from] },
        )
    })?;
    Some((notes, tcp.snd_una))
}

#[inline(always)]
fn notes_of_receiver(socket: *mut bpf_sock, segment: &Segment) -> Option<&'static mut Notes> {
    // SAFETY: the caller holds a reference to the socket.
    match unsafe { (*socket).state } {
        BPF_TCP_LISTEN => None,
        // Under TCP_DEFER_ACCEPT, or if the handshake's last segment was lost.
        BPF_TCP_NEW_SYN_RECV | BPF_TCP_SYN_RECV => {
            // By reference, because a copy would not fit on the stack.
            let blank = &UNKNOWN;
            let is_new = drain_early.insert(segment.tuple, blank, BPF_NOEXIST.into()).is_ok();
            // SAFETY: the map is preallocated, so its memory is never freed.
            let notes = unsafe { &mut *drain_early.get_ptr_mut(segment.tuple)? };
            if is_new {
                begin(notes, &segment.tuple, segment.seq, segment.ack);
            }
            Some(notes)
        }
        state => stored(socket, None).or_else(|| {
            let tcp = tcp_of(socket)?;
            let notes = first_notes(socket, tcp, &segment.tuple)?;
            // On an outbound connection the SYN counts as an acknowledged byte.
            let is_unused =
                tcp.bytes_received == 0 && tcp.bytes_acked == 0 && tcp.data_segs_out == 0;
            if is_unused && state == BPF_TCP_ESTABLISHED && notes.netns_cookie == 0 {
                begin(notes, &segment.tuple, tcp.rcv_nxt, tcp.snd_nxt);
            }
            Some(notes)
        }),
    }
}

/// Gives a socket its early notes, if they begin where it did, and otherwise those of unknown kind.
#[inline(always)]
fn first_notes(
    socket: *mut bpf_sock,
    tcp: &bpf_tcp_sock,
    tuple: &Tuple,
) -> Option<&'static mut Notes> {
    // SAFETY: the map is preallocated, so its memory is never freed.
    let Some(early) = (unsafe { drain_early.get(tuple) }) else {
        return stored(socket, Some(&UNKNOWN));
    };
    let is_its_own = early.requests.first == tcp.rcv_nxt.wrapping_sub(tcp.bytes_received as u32)
        && early.responses.first == tcp.snd_una.wrapping_sub(tcp.bytes_acked as u32);
    let notes = stored(socket, Some(if is_its_own { early } else { &UNKNOWN }));
    let _ = drain_early.remove(tuple);
    notes
}

#[inline(always)]
fn begin(notes: &mut Notes, tuple: &Tuple, first_received: u32, first_sent: u32) {
    let Some(netns_cookie) = origin::gated_netns(&tuple.destination) else { return };
    let [source_port, port] = tuple.ports.map(u16::from_be);
    let cgroup = origin::cgroup_of(&Dial { address: tuple.destination, port, source_port });
    (notes.netns_cookie, notes.source) = (netns_cookie, Source::tcp(cgroup, port).pack());
    notes.begin(first_received, first_sent);
}

/// The socket's notes. If it has none, it gets a copy of `initial`.
#[inline(always)]
pub fn stored(socket: *mut bpf_sock, initial: Option<&Notes>) -> Option<&'static mut Notes> {
    let map = ptr::from_ref(&drain_notes).cast_mut().cast();
    let flags = initial.map_or(0, |_| BPF_SK_STORAGE_GET_F_CREATE.into());
    let initial = initial.map_or(ptr::null(), ptr::from_ref).cast_mut().cast();
    // SAFETY: the helper only reads `initial`, and RCU keeps the value until the program returns.
    unsafe { bpf_sk_storage_get(map, socket.cast(), initial, flags).cast::<Notes>().as_mut() }
}

#[inline(always)]
fn tcp_of(socket: *mut bpf_sock) -> Option<&'static bpf_tcp_sock> {
    // SAFETY: the helper gives null for anything but a full TCP socket.
    unsafe { helpers::bpf_tcp_sock(socket).as_ref() }
}

/// A segment that finds its direction locked is left unread, which the notes then notice.
#[inline(always)]
fn try_lock(lock: *mut u32) -> bool {
    // SAFETY: `lock` points into a map value.
    unsafe { atomic_xchg::<u32, { AtomicOrdering::Acquire }>(lock, 1) == 0 }
}

#[inline(always)]
fn unlock(lock: *mut u32) {
    // SAFETY: `lock` points into a map value.
    unsafe { atomic_xchg::<u32, { AtomicOrdering::Release }>(lock, 0) };
}

/// The steps change only the notes, which the verifier does not track, so it checks one pass.
#[repr(C)]
struct Reading {
    skb: *mut __sk_buff,
    notes: *mut Notes,
    seq: u32,
    start: u32,
    length: u32,
}

type Step = extern "C" fn(u64, &Reading) -> u64;

#[inline(always)]
fn read(ctx: &TcContext, segment: &Segment, notes: &mut Notes, step: Step) {
    let (seq, start, length) = (segment.seq, segment.payload_start(), segment.payload_len);
    let mut reading = Reading { skb: ctx.skb.skb, notes, seq, start, length };
    // SAFETY: the helper calls `step` with `reading`, which outlives the call.
    let steps = unsafe { bpf_loop(MOST_STEPS, step as *mut c_void, (&raw mut reading).cast(), 0) };
    if steps >= MOST_STEPS.into() {
        notes.give_up();
    }
}

extern "C" fn request_step(_: u64, reading: &Reading) -> u64 {
    // SAFETY: `read`'s caller holds the lock of this direction.
    let goes_on = unsafe { &mut *reading.notes }.read_request(reading);
    (!goes_on).into()
}

extern "C" fn response_step(_: u64, reading: &Reading) -> u64 {
    // SAFETY: `read`'s caller holds the lock of this direction.
    let goes_on = unsafe { &mut *reading.notes }.read_response(reading);
    (!goes_on).into()
}

impl Payload for Reading {
    #[inline(always)]
    fn seq(&self) -> u32 {
        self.seq
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        self.length
    }

    #[inline(always)]
    fn copy(&self, offset: u32, length: u32, window: &mut [u8; WINDOW as usize], at: u32) -> bool {
        // The compiler knows these bounds. It must not leave them out, or the verifier would not.
        // SAFETY: both are plain reads of a local.
        let (at, last) = unsafe { (ptr::read_volatile(&at), ptr::read_volatile(&(length - 1))) };
        let (to, length) = (&raw mut window[(at % WINDOW) as usize], last % WINDOW + 1);
        // SAFETY: the bytes fit in the window, by the trait's promise.
        unsafe { bpf_skb_load_bytes(self.skb.cast(), self.start + offset, to.cast(), length) == 0 }
    }
}
