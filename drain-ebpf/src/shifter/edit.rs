//! The changes that the shifter makes to a segment.

use aya_ebpf::programs::TcContext;
use drain_wire::shift::GOAWAY;

use crate::{
    packet::{Packet, TCP},
    segment::{ACK, FIN, Segment, TCP_CHECKSUM, fold},
};

const PSH: u8 = 0x08;
const TCP_SEQ: usize = 4;
const TCP_ACK: usize = 8;

/// Unlike the filters, the shifter may pass over no TCP segment. So this can also be a first
/// fragment, or lie behind IPv6's extension headers.
pub struct Editable {
    pub segment: Segment,
    is_whole: bool,
    has_extensions: bool,
}

impl Editable {
    #[inline(always)]
    pub fn parse(ctx: &TcContext) -> Option<Self> {
        let mut packet = Packet::parse(ctx)?;
        let has_extensions = !packet.is_v4 && packet.protocol != TCP;
        if has_extensions {
            skip_extensions(ctx, &mut packet)?;
        }
        let is_whole = packet.is_whole;
        let segment = Segment::parse(ctx, &Packet { is_whole: true, ..packet })?;
        Some(Self { segment, is_whole, has_extensions })
    }

    /// A first fragment does not say how long its segment is.
    #[inline(always)]
    pub fn longest_payload(&self) -> u32 {
        if self.is_whole { self.segment.payload_len } else { u16::MAX.into() }
    }

    #[inline(always)]
    pub fn set_seq(&self, ctx: &TcContext, seq: u32) -> Option<()> {
        replace(ctx, self.segment.tcp_start, TCP_SEQ, self.segment.seq, seq)
    }

    #[inline(always)]
    pub fn set_ack(&self, ctx: &TcContext, ack: u32) -> Option<()> {
        replace(ctx, self.segment.tcp_start, TCP_ACK, self.segment.ack, ack)
    }

    #[inline(always)]
    pub fn make_goaway(&self, ctx: &TcContext) -> Option<()> {
        self.resize(ctx, GOAWAY.len(), ACK | PSH)?;
        ctx.store(self.segment.payload_start() as usize, &GOAWAY, 0).ok()
    }

    /// What is left is no longer split by the device, so it must fit one packet.
    #[inline(always)]
    pub fn trim(&self, ctx: &TcContext, length: u32) -> Option<()> {
        /// The kernel resizes to nothing much larger.
        const LONGEST: u32 = 8192;

        // SAFETY: the kernel passes a valid context.
        let segment_size = match unsafe { (*ctx.skb.skb).gso_size } {
            0 => LONGEST,
            size => size.min(LONGEST),
        };
        self.resize(ctx, length.min(segment_size) as usize, self.segment.flags & !FIN)
    }

    /// Until the device makes the checksum, its field has only the pseudo-header's sum.
    #[inline(always)]
    fn resize(&self, ctx: &TcContext, payload_len: usize, flags: u8) -> Option<()> {
        let Self { segment, is_whole: true, has_extensions: false } = self else { return None };
        let checksum = segment.tcp_start + TCP_CHECKSUM;
        // This changes only a checksum that is made already. Nothing else tells a program of that.
        let before: u16 = ctx.load(checksum).ok()?;
        ctx.l4_csum_replace(checksum, 0, 1, 2).ok()?;
        if ctx.load(checksum) != Ok(before) {
            return None;
        }
        segment.resize(ctx, payload_len, flags)?;
        ctx.store(checksum, &fold(segment.pseudo_sum(payload_len)), 0).ok()
    }
}

/// Replaces the number at this offset in the TCP header.
#[inline(always)]
pub fn replace(ctx: &TcContext, tcp_start: usize, offset: usize, old: u32, new: u32) -> Option<()> {
    // At an odd offset, each byte is in the other half of its word of the sum.
    let in_sum =
        |number: u32| if offset.is_multiple_of(2) { number.to_be() } else { number.to_le() };
    ctx.l4_csum_replace(tcp_start + TCP_CHECKSUM, in_sum(old).into(), in_sum(new).into(), 4)
        .ok()?;
    ctx.store(tcp_start + offset, &new.to_be(), 0).ok()
}

/// `None` for a fragment that is not the first.
#[inline(always)]
fn skip_extensions(ctx: &TcContext, packet: &mut Packet) -> Option<()> {
    const HOP_BY_HOP: u8 = 0;
    const ROUTING: u8 = 43;
    const FRAGMENT: u8 = 44;
    const DESTINATION: u8 = 60;

    // Each comes once, and the last of them may come twice.
    for _ in 0..5 {
        if !matches!(packet.protocol, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION) {
            break;
        }
        let [next, words, high, low]: [u8; 4] = ctx.load(packet.start).ok()?;
        if packet.protocol == FRAGMENT {
            if u16::from_be_bytes([high, low]) >> 3 != 0 {
                return None;
            }
            packet.is_whole = false;
        }
        (packet.protocol, packet.start) = (next, packet.start + 8 + 8 * usize::from(words));
    }
    Some(())
}
