//! Gathers what `drain_wire::endings` needs to judge how a terminating pod's connections end.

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
    maps::{drain_connections, drain_endings, drain_heard, drain_http2},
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
    let heard = store(&drain_heard, socket, unheard())?;
    if heard.note(start.unwrap_or_default(), segment.ack, origin::now_ns()) == Protocol::Http1 {
        endings.note_http1_port(segment.ports()[1]);
    }
    Some(())
}

/// What the filters know of a connection, if all that was written to it ends at `written`.
#[inline(always)]
pub fn read(socket: *mut bpf_sock, written: u32, bytes_received: u64) -> Read {
    stored(&drain_http2, socket)
        .and_then(|state| state.read_at(written, bytes_received))
        .or_else(|| Some(stored(&drain_connections, socket)?.read_at(written, bytes_received)))
        .unwrap_or(Read::Nothing)
}

/// An inbound connection that is leaving ESTABLISHED.
pub struct End {
    pub netns_cookie: u64,
    pub source: Source,
    pub is_pods_doing: bool,
    pub read: Read,
    pub close: Close,
}

#[inline(always)]
pub fn note(end: &End, socket: *mut bpf_sock) -> Option<()> {
    let End { netns_cookie, source, close, .. } = end;
    let (endings, heard) = (of(*netns_cookie)?, stored(&drain_heard, socket).unwrap_or(unheard()));
    let ending = if end.is_pods_doing {
        let is_http1_port = endings.is_http1_port(source.port);
        Ending::by_pod(close, end.read, heard, is_http1_port)
    } else {
        Ending::by_peer(heard)
    };
    let last_used_ns = close.last_sent_ns.max(heard.at_ns());
    arrivals::tables(*netns_cookie)?.note_end(endings, *source, last_used_ns, ending);
    Some(())
}

/// `None` unless the pod is terminating.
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
