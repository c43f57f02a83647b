//! Forges TCP segments for a pod's flows, and sends them from inside its netns.

use std::{
    io,
    net::{SocketAddr, SocketAddrV4, SocketAddrV6},
};

use drain_api::flow::Connection;
use etherparse::{Ipv6Header, PacketBuilder, TcpHeader};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt},
};
use socket2::{Domain, Protocol, SockAddr, SockFilter, Socket, Type};

/// The last instruction of a socket filter that keeps nothing.
pub const DROP: SockFilter = SockFilter::new(libc::BPF_RET as u16, 0, 0, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the pod's socket, as if from the peer.
    Inward,
    Outward,
}

/// A segment with no addresses yet.
pub struct Forged {
    pub direction: Direction,
    pub header: TcpHeader,
    pub payload: &'static [u8],
}

impl Forged {
    /// A segment for the pod's socket, with the flags of `flags`.
    pub fn poke(seq: u32, ack: u32, payload: &'static [u8], flags: TcpHeader) -> Self {
        let header = TcpHeader { sequence_number: seq, acknowledgment_number: ack, ..flags };
        Self { direction: Direction::Inward, header, payload }
    }

    /// The pod's socket answers this with an acknowledgement. conntrack takes no notice of it.
    pub fn challenge(seq: u32) -> Self {
        Self::poke(seq, 0, &[], TcpHeader { syn: true, ack: true, ..TcpHeader::default() })
    }

    pub fn reset(direction: Direction, seq: u32) -> Self {
        Self {
            direction,
            header: TcpHeader { sequence_number: seq, rst: true, ..TcpHeader::default() },
            payload: &[],
        }
    }

    /// The whole IP packet.
    pub fn packet(&self, from: SocketAddr, to: SocketAddr) -> Option<Vec<u8>> {
        const HOPS: u8 = 64;

        let ip = match (from, to) {
            (SocketAddr::V4(from), SocketAddr::V4(to)) => {
                PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), HOPS)
            }
            (SocketAddr::V6(from), SocketAddr::V6(to)) => {
                PacketBuilder::ipv6(from.ip().octets(), to.ip().octets(), HOPS)
            }
            _ => return None,
        };
        let header = TcpHeader {
            source_port: from.port(),
            destination_port: to.port(),
            ..self.header.clone()
        };
        let mut packet = Vec::new();
        ip.tcp_header(header).write(&mut packet, self.payload).ok()?;
        Some(packet)
    }
}

/// One for each family. The shifter knows them by their type and protocol, and leaves what they send
/// as it is.
pub struct RawSockets {
    v4: Socket,
    /// `None` on a kernel without IPv6.
    v6: Option<Socket>,
}

impl RawSockets {
    /// Opens them in this thread's netns. Inward segments need its `lo` to be up.
    pub fn open() -> io::Result<Self> {
        let raw = |domain, protocol| {
            let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
            socket.attach_filter(&[DROP])?;
            // What waits in a shaper's queue counts against this.
            setsockopt(&socket, sockopt::SndBufForce, &(32 << 20))?;
            io::Result::Ok(socket)
        };
        // An IPv6 packet that brings its own header gets a private route. The pod's socket would
        // cache that, and while it lived the main plugin could never delete the interface.
        let v6 =
            raw(Domain::IPV6, Protocol::TCP).and_then(|v6| v6.set_freebind_v6(true).map(|()| v6));
        Ok(Self { v4: raw(Domain::IPV4, libc::IPPROTO_RAW.into())?, v6: v6.ok() })
    }

    /// `bound_interface` is the one to which the pod's socket is bound, or 0.
    pub fn send(&self, ends: Connection, bound_interface: u32, segment: &Forged) -> io::Result<()> {
        let (from, to) = match segment.direction {
            Direction::Inward => (ends.peer, ends.local),
            Direction::Outward => (ends.local, ends.peer),
        };
        let packet = segment.packet(from, to).ok_or(io::ErrorKind::InvalidInput)?;
        // A raw socket takes no port.
        let address = |end| match end {
            SocketAddr::V4(end) => SockAddr::from(SocketAddrV4::new(*end.ip(), 0)),
            SocketAddr::V6(end) => SocketAddrV6::new(*end.ip(), 0, 0, bound_interface).into(),
        };
        if to.is_ipv4() {
            return self.v4.send_to(&packet, &address(to)).map(drop);
        }
        let socket = self.v6.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        socket.bind(&address(from))?;
        socket.send_to(&packet[Ipv6Header::LEN..], &address(to)).map(drop)
    }
}
