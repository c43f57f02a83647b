//! Reads a packet's IP header, and finds the socket that it is for.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, TC_ACT_UNSPEC, bpf_sock, bpf_sock_tuple},
    programs::TcContext,
};
use drain_ebpf::{Address, Tuple};

use crate::address::V4_MAPPED;

/// Hands the packet to the next program, under both tcx and clsact.
pub const NEXT: i32 = TC_ACT_UNSPEC;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

/// Where the IP header starts.
pub const IP: usize = 14;

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const IPV6_HEADER: usize = 40;
const MORE_FRAGMENTS: u16 = 0x2000;
const FRAGMENT_OFFSET: u16 = 0x1fff;

/// From the end of the Ethernet header to that of the shortest IP header. In network order.
#[repr(C)]
struct Ipv4Header {
    _mac: u16,
    ethertype: u16,
    version_and_words: u8,
    _class: u8,
    length: u16,
    _id: u16,
    fragment: u16,
    _hops: u8,
    protocol: u8,
    _checksum: u16,
    source: u32,
    destination: u32,
}

#[repr(C)]
struct Ipv6Header {
    _mac: u16,
    ethertype: u16,
    _label: u32,
    length: u16,
    protocol: u8,
    _hops: u8,
    source: Address,
    destination: Address,
}

pub struct Packet {
    pub source: Address,
    pub destination: Address,
    pub protocol: u8,
    pub is_v4: bool,
    pub is_whole: bool,
    /// Where the IP header ends, and the packet.
    pub start: usize,
    pub end: usize,
}

impl Packet {
    /// `None` for anything but IP in an Ethernet frame, and for a fragment that is not the first.
    #[inline(always)]
    pub fn parse(ctx: &TcContext) -> Option<Self> {
        // An aggregate of more than 64 KiB states a length of zero.
        let end = |from: usize, length: u16| match u16::from_be(length) {
            0 => ctx.len() as usize,
            length => from + usize::from(length),
        };
        // On a device with no Ethernet header the frame's own type differs from this.
        match u16::from_be(ctx.skb.protocol() as u16) {
            IPV4 => {
                let ip: Ipv4Header = ctx.load(IP - 4).ok()?;
                let fragment = u16::from_be(ip.fragment);
                (ip.ethertype == IPV4.to_be() && fragment & FRAGMENT_OFFSET == 0).then(|| Self {
                    source: [0, 0, V4_MAPPED, ip.source],
                    destination: [0, 0, V4_MAPPED, ip.destination],
                    protocol: ip.protocol,
                    is_v4: true,
                    is_whole: fragment & MORE_FRAGMENTS == 0,
                    start: IP + usize::from(ip.version_and_words & 0xf) * 4,
                    end: end(IP, ip.length),
                })
            }
            IPV6 => {
                let ip: Ipv6Header = ctx.load(IP - 4).ok()?;
                (ip.ethertype == IPV6.to_be()).then(|| Self {
                    source: ip.source,
                    destination: ip.destination,
                    protocol: ip.protocol,
                    is_v4: false,
                    is_whole: true,
                    start: IP + IPV6_HEADER,
                    end: end(IP + IPV6_HEADER, ip.length),
                })
            }
            _ => None,
        }
    }
}

/// One of the kernel's helpers that look a socket up.
pub type Lookup = unsafe fn(*mut c_void, *mut bpf_sock_tuple, u32, u64, u64) -> *mut bpf_sock;

/// The socket, or null. The caller must release it.
#[inline(always)]
pub fn find_socket(ctx: &TcContext, lookup: Lookup, tuple: &Tuple, is_v4: bool) -> *mut bpf_sock {
    #[repr(C)]
    struct TupleV4([u32; 2], [u16; 2]);

    #[inline(always)]
    fn find<T>(ctx: &TcContext, lookup: Lookup, tuple: &T) -> *mut bpf_sock {
        let tuple = core::ptr::from_ref(tuple).cast_mut().cast();
        let netns = BPF_F_CURRENT_NETNS as u64;
        // SAFETY: the helper only reads the tuple, and tells the family by its size.
        unsafe { lookup(ctx.skb.skb.cast(), tuple, size_of::<T>() as u32, netns, 0) }
    }

    if is_v4 {
        find(ctx, lookup, &TupleV4([tuple.source[3], tuple.destination[3]], tuple.ports))
    } else {
        find(ctx, lookup, tuple)
    }
}
