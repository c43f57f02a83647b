//! Reads and rewrites an inbound TCP segment.

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, bpf_sock},
    helpers::{bpf_sk_lookup_tcp, bpf_skb_change_tail},
    programs::TcContext,
};
use drain_ebpf::Address;

use crate::count::V4_MAPPED;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

const ETHERTYPE: usize = 12;
const IP: usize = 14;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const IPV6_HEADER: usize = 40;
const PROTOCOL_TCP: u8 = 6;
const FRAGMENTED: u16 = 0x3fff;
const TCP_FLAGS: usize = 13;
const TCP_CHECKSUM: usize = 16;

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

/// Laid out as `bpf_sock_tuple` is for IPv6.
#[repr(C)]
pub struct Tuple {
    pub source: Address,
    pub destination: Address,
    ports: [u16; 2],
}

pub struct Segment {
    pub tuple: Tuple,
    pub seq: u32,
    pub ack: u32,
    pub flags: u8,
    pub payload_len: u32,
    is_v4: bool,
    tcp_start: usize,
    tcp_len: usize,
}

impl Segment {
    /// `None` for anything but unfragmented TCP straight after IP, in an Ethernet frame.
    #[inline(always)]
    pub fn parse(ctx: &TcContext) -> Option<Self> {
        let be16 = |offset| ctx.load(offset).ok().map(u16::from_be);
        let byte = |offset| ctx.load::<u8>(offset).ok();
        let ethertype = be16(ETHERTYPE)?;
        // On a device with no Ethernet header the two differ.
        if ethertype != u16::from_be(ctx.skb.protocol() as u16) {
            return None;
        }
        let (source, destination, tcp_start, stated_len, stated_from) = match ethertype {
            IPV4 if byte(IP + 9)? == PROTOCOL_TCP && be16(IP + 6)? & FRAGMENTED == 0 => {
                let [from, to]: [u32; 2] = ctx.load(IP + 12).ok()?;
                let tcp_start = IP + usize::from(byte(IP)? & 0xf) * 4;
                ([0, 0, V4_MAPPED, from], [0, 0, V4_MAPPED, to], tcp_start, be16(IP + 2)?, IP)
            }
            IPV6 if byte(IP + 6)? == PROTOCOL_TCP => {
                let [from, to]: [Address; 2] = ctx.load(IP + 8).ok()?;
                (from, to, IP + IPV6_HEADER, be16(IP + 4)?, IP + IPV6_HEADER)
            }
            _ => return None,
        };
        // An aggregate of more than 64 KiB states a length of zero.
        let end = if stated_len == 0 {
            ctx.len() as usize
        } else {
            stated_from + usize::from(stated_len)
        };
        let tcp: TcpHeader = ctx.load(tcp_start).ok()?;
        let tcp_len = usize::from(tcp.offset >> 4) * 4;
        if tcp_len < 20 {
            return None;
        }
        Some(Self {
            tuple: Tuple { source, destination, ports: tcp.ports },
            seq: u32::from_be(tcp.seq),
            ack: u32::from_be(tcp.ack),
            flags: tcp.flags,
            payload_len: end.checked_sub(tcp_start + tcp_len)? as u32,
            is_v4: ethertype == IPV4,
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
        #[repr(C)]
        struct TupleV4([u32; 2], [u16; 2]);

        #[inline(always)]
        fn lookup<T>(ctx: &TcContext, tuple: &T) -> *mut bpf_sock {
            let tuple = core::ptr::from_ref(tuple).cast_mut().cast();
            let netns = BPF_F_CURRENT_NETNS as u64;
            // SAFETY: the helper only reads the tuple, and tells the family by its size.
            unsafe { bpf_sk_lookup_tcp(ctx.skb.skb.cast(), tuple, size_of::<T>() as u32, netns, 0) }
        }

        let Tuple { source, destination, ports } = self.tuple;
        let ports = [ports[0], port.to_be()];
        if self.is_v4 {
            lookup(ctx, &TupleV4([source[3], destination[3]], ports))
        } else {
            lookup(ctx, &Tuple { source, destination, ports })
        }
    }

    /// Cuts the segment down to its header, with these flags.
    #[inline(always)]
    pub fn strip(&self, ctx: &TcContext, flags: u8) -> Option<()> {
        let end = self.tcp_start + self.tcp_len;
        // SAFETY: the helper takes this context, and no packet pointer is held across it.
        if unsafe { bpf_skb_change_tail(ctx.skb.skb, end as u32, 0) } != 0 {
            return None;
        }
        if self.is_v4 {
            let (old, new) = (ctx.load::<u16>(IP + 2).ok()?, ((end - IP) as u16).to_be());
            ctx.l3_csum_replace(IP + 10, old.into(), new.into(), 2).ok()?;
            ctx.store(IP + 2, &new, 0).ok()?;
        } else {
            ctx.store(IP + 4, &(self.tcp_len as u16).to_be(), 0).ok()?;
        }
        ctx.store(self.tcp_start + TCP_FLAGS, &flags, 0).ok()?;
        ctx.store(self.tcp_start + TCP_CHECKSUM, &0u16, 0).ok()?;
        ctx.store(self.tcp_start + TCP_CHECKSUM, &self.header_checksum(ctx)?, 0).ok()
    }

    #[inline(always)]
    fn header_checksum(&self, ctx: &TcContext) -> Option<u16> {
        let mut sum = u64::from((self.tcp_len as u32 + u32::from(PROTOCOL_TCP)).to_be());
        // The 0xffff of a mapped IPv4 address is zero in ones' complement.
        for word in 0..4 {
            sum += u64::from(self.tuple.source[word]) + u64::from(self.tuple.destination[word]);
        }
        for offset in (0..60).step_by(4) {
            if offset >= self.tcp_len {
                break;
            }
            sum += u64::from(ctx.load::<u32>(self.tcp_start + offset).ok()?);
        }
        for _ in 0..4 {
            sum = (sum & 0xffff) + (sum >> 16);
        }
        Some(!(sum as u16))
    }
}
