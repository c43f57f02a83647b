//! The changes that the shifter makes to a segment.

use aya_ebpf::{bindings::__sk_buff, programs::TcContext};
use drain_wire::{
    shared::opaque,
    shift::{MOST_BEFORE, Text},
};

use crate::{
    packet::{Packet, TCP},
    segment::{self, ACK, FIN, Segment, TCP_CHECKSUM, fold},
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

    /// For a copy, which has `before` bytes before the text's place.
    #[inline(always)]
    pub fn make_lead(&self, ctx: &TcContext, text: Text, before: u32) -> Option<()> {
        self.resize(ctx, text.length() as usize, ACK | PSH)?;
        let at = |index| (self.segment.payload_start() + index) as usize;
        for index in 0..Text::LONGEST {
            if index >= text.length() {
                break;
            }
            let byte = text.wire_byte(index, before, |index| ctx.load(at(index)).ok())?;
            ctx.store(at(index), &byte, 0).ok()?;
        }
        Some(())
    }

    /// For the segment that a lead was made from.
    #[inline(always)]
    pub fn follow_lead(&self, ctx: &TcContext, text: Text, before: u32) -> Option<()> {
        let (tcp_start, payload_start) = (self.segment.tcp_start, self.segment.payload_start());
        let is_header = u32::from(text == Text::Header);
        // SAFETY: this is the program's own context.
        let is_done =
            unsafe { drain_follow_lead(ctx.skb.skb, tcp_start, payload_start, is_header, before) };
        (is_done != 0).then_some(())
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

/// Global, so that the verifier checks the loop only once. Each byte is read before it is overwritten.
///
/// # Safety
///
/// `skb` is the program's context.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn drain_follow_lead(
    skb: *mut __sk_buff,
    tcp_start: usize,
    payload_start: u32,
    is_header: u32,
    before: u32,
) -> i32 {
    let (ctx, text) =
        (TcContext::new(skb), if is_header != 0 { Text::Header } else { Text::Goaway });
    let own = |index| ctx.load((payload_start + index) as usize).ok();
    for index in 0..MOST_BEFORE {
        // The compiler would otherwise count to `before`, which the verifier knows nothing of.
        if index >= opaque(before) {
            break;
        }
        let byte = text.wire_byte(text.length() + index, before, own);
        if byte
            .and_then(|byte| segment::overwrite(&ctx, tcp_start, payload_start, index, byte))
            .is_none()
        {
            return 0;
        }
    }
    1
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
