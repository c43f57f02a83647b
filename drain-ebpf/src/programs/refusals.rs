//! Counts what a terminating pod refuses, by the answers that its kernel sends.
//!
//! What comes in would not do. A SYN that seems to have no listener may be redirected in the pod, or
//! take over a tuple in TIME_WAIT.

use aya_ebpf::{macros::classifier, programs::TcContext};
use drain_ebpf::Dial;
use drain_wire::{
    arrivals::{FIRST_EPHEMERAL_PORT, Source},
    pod::Tables,
};

use crate::{
    address::leaves_the_pod,
    arrivals,
    maps::watch,
    origin,
    packet::{NEXT, Packet, UDP},
    segment::{ACK, RST, Segment},
};

const ICMP: u8 = 1;
const ICMP_V6: u8 = 58;
const ICMP_HEADER: usize = 8;

/// It changes and drops nothing.
#[classifier]
pub fn drain_refusals(ctx: TcContext) -> i32 {
    let Some(packet) = Packet::parse(&ctx) else { return NEXT };
    if let Some(segment) = Segment::parse(&ctx, &packet) {
        // Only a segment that acknowledges nothing is answered so.
        if segment.flags & (RST | ACK) == RST | ACK
            && segment.seq == 0
            && let Some(tables) = tables_of_sender(&packet)
        {
            let dial = Dial::of(&segment.tuple.reversed());
            let source = Source::tcp(origin::cgroup_of(&dial), dial.port);
            tables.note_connection(source, &packet.destination, true, origin::now_ns());
        }
    } else if let Some(port) = unreachable_port(&ctx, &packet)
        // The others get late replies to what the pod itself has asked.
        && port < FIRST_EPHEMERAL_PORT
        && let Some(tables) = tables_of_sender(&packet)
    {
        tables.note_refused_datagram(port);
    }
    NEXT
}

#[inline(always)]
fn tables_of_sender(packet: &Packet) -> Option<Tables<'static>> {
    let netns_cookie = origin::gated_netns(&packet.source)?;
    watch(netns_cookie).filter(|watch| {
        watch.is_terminating != 0 && leaves_the_pod(&packet.source, &packet.destination)
    })?;
    arrivals::tables(netns_cookie)
}

/// The UDP port that an ICMP error calls unreachable. The error quotes the datagram's headers.
#[inline(always)]
fn unreachable_port(ctx: &TcContext, packet: &Packet) -> Option<u16> {
    let quote = packet.start + ICMP_HEADER;
    let (protocol_at, header_len) = match (packet.protocol, ctx.load::<[u8; 2]>(packet.start).ok()?)
    {
        (ICMP, [3, 3]) => (9, usize::from(ctx.load::<u8>(quote).ok()? & 0xf) * 4),
        (ICMP_V6, [1, 4]) => (6, 40),
        _ => return None,
    };
    let port = ctx.load(quote + header_len + 2).ok().map(u16::from_be);
    port.filter(|_| ctx.load(quote + protocol_at) == Ok(UDP))
}
