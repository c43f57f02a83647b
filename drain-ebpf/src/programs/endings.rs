//! Gathers what `drain_wire::endings` needs to judge how a terminating pod's connections end.

use core::ptr;

use aya_ebpf::{
    bindings::{BPF_TCP_ESTABLISHED, bpf_sock},
    programs::TcContext,
};
use drain_wire::{
    arrivals::Source,
    endings::{Close, Ending, Endings, Read},
    heard::{Heard, Protocol, Start},
};

use crate::{
    arrivals,
    maps::{drain_connections, drain_endings, drain_heard, drain_http2, watch},
    origin,
    segment::Segment,
    sockets::{store, stored},
};

/// For a segment from a peer, and its socket.
#[inline(always)]
pub fn hear(ctx: &TcContext, segment: &Segment, socket: *mut bpf_sock) -> Option<()> {
    // SAFETY: the caller holds a reference to the socket.
    if segment.payload_len == 0 || unsafe { (*socket).state } != BPF_TCP_ESTABLISHED {
        return None;
    }
    let endings = of(origin::gated_netns(&segment.tuple.destination)?)?;
    let is_long_enough = segment.payload_len as usize >= size_of::<Start>();
    let start = ctx.load(segment.payload_start() as usize).ok().filter(|_| is_long_enough);
    let heard = stored(&drain_heard, socket).or_else(|| store(&drain_heard, socket, unheard()))?;
    if heard.note(start.unwrap_or_default(), segment.ack, origin::now_ns()) == Protocol::Http1 {
        endings.note_http1_port(segment.ports()[1]);
    }
    Some(())
}

/// For an inbound connection that is leaving ESTABLISHED.
#[inline(always)]
pub fn note(netns_cookie: u64, source: Source, socket: *mut bpf_sock, close: &Close, read: Read) {
    let heard = stored(&drain_heard, socket).map_or(ptr::null(), ptr::from_ref);
    // SAFETY: each pointer is null, or comes from a reference.
    unsafe { drain_note_end(netns_cookie, source.pack(), close, read.pack(), heard) };
}

/// What the filters know of a connection, if all that was written to it ends at `written`.
#[inline(always)]
pub fn read(socket: *mut bpf_sock, written: u32, bytes_received: u64) -> Read {
    stored(&drain_http2, socket)
        .and_then(|state| state.read_at(written, bytes_received))
        .or_else(|| Some(stored(&drain_connections, socket)?.read_at(written, bytes_received)))
        .unwrap_or(Read::Nothing)
}

/// Global, so that the verifier checks it once, and not for each way in which a connection can end.
///
/// # Safety
///
/// Each pointer is null, or valid for the call.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn drain_note_end(
    netns_cookie: u64,
    source: u64,
    close: *const Close,
    read: u64,
    heard: *const Heard,
) -> i32 {
    // SAFETY: by the caller's promise.
    let (close, heard) = unsafe { (close.as_ref(), heard.as_ref()) };
    let note = || {
        let (source, close, heard) = (Source::unpack(source)?, close?, heard.unwrap_or(unheard()));
        let (endings, tables) = (of(netns_cookie)?, arrivals::tables(netns_cookie)?);
        let ending =
            Ending::of(close, Read::unpack(read), heard, endings.is_http1_port(source.port));
        if watch(netns_cookie)?.is_terminating != 0 {
            tables.note_end(endings, source, close.last_sent_ns.max(heard.at_ns()), ending);
        } else if !close.is_by_peer {
            tables.note_early_end(endings, source, ending, close.now_ns);
        }
        Some(())
    };
    note().is_some().into()
}

/// `None` unless the pod is followed or terminating.
#[inline(always)]
fn of(netns_cookie: u64) -> Option<&'static Endings> {
    // SAFETY: RCU keeps the value until the program returns, and it is made of shared cells.
    unsafe { drain_endings.get(netns_cookie) }
}

#[inline(always)]
fn unheard() -> &'static Heard {
    static ZEROS: [u64; size_of::<Heard>() / 8] = [0; _];
    // SAFETY: all zeros are such a value, and the callers only read it.
    unsafe { &*ZEROS.as_ptr().cast() }
}
