//! Reads and rewrites a TCP segment.

use aya_ebpf::{
    bindings::bpf_sock,
    helpers::{bpf_sk_lookup_tcp, bpf_skb_change_tail},
    programs::TcContext,
};
use drain_ebpf::Tuple;

use crate::packet::{IP, Packet, TCP, find_socket};

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

pub const TCP_HEADER: usize = 20;
pub const TCP_FLAGS: usize = 13;
pub const TCP_CHECKSUM: usize = 16;

/// The first 16 bytes of a TCP header, in network order.
#[repr(C)]
struct TcpHeader {
    ports: [u16; 2],
    seq: u32,
    ack: u32,
    offset: u8,
    flags: u8,
    window: u16,
}

pub struct Segment {
    pub tuple: Tuple,
    pub seq: u32,
    pub ack: u32,
    pub flags: u8,
    pub payload_len: u32,
    pub is_v4: bool,
    pub tcp_start: usize,
    pub tcp_len: usize,
}

impl Segment {
    /// `None` for anything but unfragmented TCP straight after IP.
    #[inline(always)]
    pub fn parse(ctx: &TcContext, packet: &Packet) -> Option<Self> {
        let &Packet { source, destination, is_v4, start: tcp_start, end, .. } = packet;
        if packet.protocol != TCP || !packet.is_whole {
            return None;
        }
        let tcp: TcpHeader = ctx.load(tcp_start).ok()?;
        let tcp_len = usize::from(tcp.offset >> 4) * 4;
        if tcp_len < TCP_HEADER {
            return None;
        }
        Some(Self {
            tuple: Tuple { source, destination, ports: tcp.ports },
            seq: u32::from_be(tcp.seq),
            ack: u32::from_be(tcp.ack),
            flags: tcp.flags,
            payload_len: end.checked_sub(tcp_start + tcp_len)? as u32,
            is_v4,
            tcp_start,
            tcp_len,
        })
    }

    /// The source and the destination port.
    #[inline(always)]
    pub fn ports(&self) -> [u16; 2] {
        [u16::from_be(self.tuple.ports[0]), u16::from_be(self.tuple.ports[1])]
    }

    /// The socket that would get this segment if it came to `port`, or null. The caller must
    /// release it.
    #[inline(always)]
    pub fn lookup_socket(&self, ctx: &TcContext, port: u16) -> *mut bpf_sock {
        let tuple = Tuple { ports: [self.tuple.ports[0], port.to_be()], ..self.tuple };
        find_socket(ctx, bpf_sk_lookup_tcp, &tuple, self.is_v4)
    }

    #[inline(always)]
    pub fn payload_start(&self) -> u32 {
        (self.tcp_start + self.tcp_len) as u32
    }

    /// Whether it has no option but a timestamp. MPTCP and signatures cover the payload too.
    #[inline(always)]
    pub fn has_plain_options(&self, ctx: &TcContext) -> bool {
        const TIMESTAMP: [u8; 4] = [1, 1, 8, 10];

        self.tcp_len == TCP_HEADER
            || (self.tcp_len == TCP_HEADER + 12
                && ctx.load(self.tcp_start + TCP_HEADER) == Ok(u32::from_ne_bytes(TIMESTAMP)))
    }

    #[inline(always)]
    pub fn overwrite(&self, ctx: &TcContext, offset: u32, byte: u8) -> Option<()> {
        overwrite(ctx, self.tcp_start, self.payload_start(), offset, byte)
    }

    /// Cuts the segment down to its header, with these flags.
    #[inline(always)]
    pub fn strip(&self, ctx: &TcContext, flags: u8) -> Option<()> {
        self.resize(ctx, 0, flags)?;
        ctx.store(self.tcp_start + TCP_CHECKSUM, &0u16, 0).ok()?;
        ctx.store(self.tcp_start + TCP_CHECKSUM, &self.header_checksum(ctx)?, 0).ok()
    }

    /// Gives it this much payload, and these flags. The caller must make TCP's checksum.
    #[inline(always)]
    pub fn resize(&self, ctx: &TcContext, payload_len: usize, flags: u8) -> Option<()> {
        let end = self.tcp_start + self.tcp_len + payload_len;
        // SAFETY: the helper takes this context, and no packet pointer is held across it.
        if unsafe { bpf_skb_change_tail(ctx.skb.skb, end as u32, 0) } != 0 {
            return None;
        }
        if self.is_v4 {
            let (old, new) = (ctx.load::<u16>(IP + 2).ok()?, ((end - IP) as u16).to_be());
            ctx.l3_csum_replace(IP + 10, old.into(), new.into(), 2).ok()?;
            ctx.store(IP + 2, &new, 0).ok()?;
        } else {
            ctx.store(IP + 4, &((self.tcp_len + payload_len) as u16).to_be(), 0).ok()?;
        }
        ctx.store(self.tcp_start + TCP_FLAGS, &flags, 0).ok()
    }

    /// The sum of the pseudo-header, if it had this much payload. It is not folded.
    #[inline(always)]
    pub fn pseudo_sum(&self, payload_len: usize) -> u64 {
        let mut sum = u64::from(((self.tcp_len + payload_len) as u32 + u32::from(TCP)).to_be());
        // The 0xffff of a mapped IPv4 address is zero in ones' complement.
        for word in 0..4 {
            sum += u64::from(self.tuple.source[word]) + u64::from(self.tuple.destination[word]);
        }
        sum
    }

    #[inline(always)]
    fn header_checksum(&self, ctx: &TcContext) -> Option<u16> {
        let mut sum = self.pseudo_sum(0);
        for offset in (0..60).step_by(4) {
            if offset >= self.tcp_len {
                break;
            }
            sum += u64::from(ctx.load::<u32>(self.tcp_start + offset).ok()?);
        }
        Some(!fold(sum))
    }
}

/// One byte of the payload. The kernel first copies what the segment shares with the socket or the page cache.
#[inline(always)]
pub fn overwrite(
    ctx: &TcContext,
    tcp_start: usize,
    payload_start: u32,
    offset: u32,
    byte: u8,
) -> Option<()> {
    let at = (payload_start + offset) as usize;
    let in_word = |byte: u8| u64::from(byte) << (offset % 2 * 8);
    let old = ctx.load(at).ok()?;
    // This leaves a checksum alone that the device has yet to make.
    ctx.l4_csum_replace(tcp_start + TCP_CHECKSUM, in_word(old), in_word(byte), 2).ok()?;
    ctx.store(at, &byte, 0).ok()
}

/// A sum in ones' complement.
#[inline(always)]
pub fn fold(mut sum: u64) -> u16 {
    for _ in 0..4 {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}
