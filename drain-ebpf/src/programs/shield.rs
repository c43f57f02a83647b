//! Keeps a peer's payload away from closed sockets that still owe it data.
//!
//! Linux answers new data for such a socket with a reset, and drops what the socket had queued.
//! The shield changes only the segments that would cause that.

use aya_ebpf::{
    bindings::{BPF_SK_STORAGE_GET_F_CREATE, BPF_TCP_FIN_WAIT1, TC_ACT_SHOT, bpf_sock},
    helpers::{bpf_sk_release, bpf_sk_storage_get, bpf_tcp_sock},
    programs::TcContext,
};

use crate::{
    kernel::TcpSock,
    maps::{add, drain_counts, drain_shielded, watch},
    packet::NEXT,
    ports,
    segment::{ACK, FIN, RST, SYN, Segment},
};

/// The socket to which a REDIRECT in the pod will take the segment, or null. The caller must
/// release it.
#[inline(always)]
pub fn redirected_socket(ctx: &TcContext, segment: &Segment) -> *mut bpf_sock {
    /// More than is ever in flight, and a small part of all sequence numbers.
    const NEAR: u32 = 1 << 24;

    for port in ports::of(&segment.tuple.destination) {
        if port == 0 {
            break;
        }
        let socket = segment.lookup_socket(ctx, port);
        if socket.is_null() {
            continue;
        }
        // The peer may use one port for two connections, so the numbers must fit too.
        // SAFETY: the lookup took a reference. The helper gives null for all but a full TCP socket.
        let oldest = unsafe { bpf_tcp_sock(socket).as_ref() }.map(|tcp| tcp.snd_una);
        // SAFETY: as above.
        let is_closed = unsafe { (*socket).state } == BPF_TCP_FIN_WAIT1;
        if is_closed
            && oldest.is_some_and(|oldest| {
                segment.ack.wrapping_sub(oldest).wrapping_add(NEAR) < 2 * NEAR
            })
        {
            return socket;
        }
        // SAFETY: as above, and the socket is not used again.
        unsafe { bpf_sk_release(socket.cast()) };
    }
    core::ptr::null_mut()
}

/// The flags with which the segment's header may go on alone, or `None` to leave it as it is.
#[inline(always)]
pub fn safe_flags(segment: &Segment, socket: *mut bpf_sock) -> Option<u8> {
    // SAFETY: the caller holds a reference to the socket.
    let state = unsafe { (*socket).state };
    // In other states the process can still read, or the peer has finished, or nothing is owed.
    if state != BPF_TCP_FIN_WAIT1 || segment.flags & (SYN | RST | ACK) != ACK {
        return None;
    }
    // SAFETY: as above. The helper gives null for anything but a full TCP socket.
    let rcv_nxt = unsafe { bpf_tcp_sock(socket).as_ref() }?.rcv_nxt;
    let reaches_past_rcv_nxt =
        segment.seq.wrapping_add(segment.payload_len).wrapping_sub(rcv_nxt).cast_signed() > 0;
    let tcp = TcpSock::new(socket.cast())?;
    if !reaches_past_rcv_nxt || !tcp.is_closed() {
        return None;
    }
    let netns_cookie = tcp.netns_cookie();
    if watch(netns_cookie)?.shielded == 0 {
        return None;
    }
    let is_bare_ack = segment.payload_len == 0 && segment.flags & FIN == 0;
    if segment.ack == tcp.write_seq() {
        // The peer has every byte, and would go on sending what was withheld. Data or a FIN
        // past `rcv_nxt` makes the kernel take the acknowledgement and then reset the peer.
        return is_bare_ack.then_some(segment.flags | FIN);
    }
    if is_bare_ack {
        return None;
    }
    count_once(socket, netns_cookie);
    Some(segment.flags & !FIN)
}

/// Lets the segment's header go on alone.
#[inline(always)]
pub fn strip(ctx: &TcContext, segment: &Segment, flags: u8) -> i32 {
    // A dropped segment is sent again. A whole one would reset the socket.
    segment.strip(ctx, flags).map_or(TC_ACT_SHOT, |_| NEXT)
}

#[inline(always)]
fn count_once(socket: *mut bpf_sock, netns_cookie: u64) {
    let map = core::ptr::from_ref(&drain_shielded).cast_mut().cast();
    let create = BPF_SK_STORAGE_GET_F_CREATE.into();
    // SAFETY: the caller holds a reference to the socket, and the map's values are `u32`.
    let mark = unsafe {
        bpf_sk_storage_get(map, socket.cast(), core::ptr::null_mut(), create).cast::<u32>().as_mut()
    };
    if let Some(mark @ 0) = mark
        && let Some(counts) = drain_counts.get_ptr_mut(netns_cookie)
    {
        *mark = 1;
        add!(counts.shielded, 1);
    }
}
