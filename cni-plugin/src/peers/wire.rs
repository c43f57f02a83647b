//! Raw sockets in the pod's netns: one to overhear its flows, and one a family to speak for them.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    io,
    net::{SocketAddr, SocketAddrV4, SocketAddrV6},
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

use drain_core::{client::wait_readable, flow::Flow, time::Uptime};
use etherparse::Ipv6Header;
use nix::{
    libc,
    sys::socket::{MsgFlags, recv, setsockopt, sockopt},
};
use socket2::{Domain, Protocol, SockAddr, SockFilter, Socket, Type};

use super::{
    link,
    segment::{Direction, Forged, Seen},
};

/// Enough for the IP and TCP headers with their options.
const CAPTURE_BYTES: usize = 160;

/// Flows poked before their answers are read, so that the answers fit the socket's buffer.
const BATCH: usize = 64;

const DROP: SockFilter = SockFilter::new(libc::BPF_RET as u16, 0, 0, 0);

/// How a socket is provoked. Both kinds lie outside its window, but for a tiny chance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Poke {
    /// Empty, so that it cannot reset an orphan. The kernel answers two a second.
    Harmless,
    /// One byte, which the kernel always answers.
    Insistent,
}

pub struct Wire {
    tap: Socket,
    v4: Socket,
    /// `None` on a kernel without IPv6.
    v6: Option<Socket>,
}

impl Wire {
    /// Opens the sockets in this thread's netns.
    pub fn open() -> io::Result<Self> {
        // Inward segments travel over `lo`, which containerd has set down.
        link::set_loopback_up()?;
        let all = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
        let tap = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), Some(all))?;
        tap.attach_filter(&outgoing_only())?;
        setsockopt(&tap, sockopt::RcvBufForce, &(8 << 20))?;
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
        Ok(Self { tap, v4: raw(Domain::IPV4, libc::IPPROTO_RAW.into())?, v6: v6.ok() })
    }

    /// Pokes the flows until each has sent a segment or `limit` passes, and shows `act` the first.
    pub fn provoke(
        &mut self,
        flows: &[Flow],
        poke: Poke,
        limit: Uptime,
        mut act: impl FnMut(&Self, &Flow, &Seen),
    ) -> io::Result<()> {
        const HALF: u32 = 1 << 31;

        let mut waiting: HashMap<_, _> =
            flows.iter().map(|flow| ((flow.local, flow.peer), flow)).collect();
        let random = RandomState::new().hash_one(());
        let payload: &[u8] = if poke == Poke::Insistent { &[0] } else { &[] };
        let mut pause = Duration::from_millis(2);
        for round in 0u32.. {
            // Of these four guesses, one lies behind the socket in both directions.
            let seq = (random as u32).wrapping_add((round & 1) * HALF);
            let ack = ((random >> 32) as u32).wrapping_add((round >> 1 & 1) * HALF);
            let unanswered: Vec<&Flow> = waiting.values().copied().collect();
            for batch in unanswered.chunks(BATCH).take_while(|_| Uptime::now() < limit) {
                for flow in batch {
                    let _ = self.send(flow, &Forged::poke(seq, ack, payload));
                }
                self.overhear(&mut waiting, limit, &mut act)?;
            }
            let next_round = limit.min(Uptime::now() + pause);
            while !waiting.is_empty()
                && Uptime::now() < next_round
                && wait_readable([self.tap.as_fd()], next_round)?
            {
                self.overhear(&mut waiting, limit, &mut act)?;
            }
            if waiting.is_empty() || Uptime::now() >= limit {
                break;
            }
            pause *= 2;
        }
        Ok(())
    }

    pub fn send(&self, flow: &Flow, segment: &Forged) -> io::Result<()> {
        let (from, to) = match segment.direction {
            Direction::Inward => (flow.peer, flow.local),
            Direction::Outward => (flow.local, flow.peer),
        };
        let packet = segment.packet(from, to).ok_or(io::ErrorKind::InvalidInput)?;
        // A raw socket takes no port.
        let address = |end| match end {
            SocketAddr::V4(end) => SockAddr::from(SocketAddrV4::new(*end.ip(), 0)),
            SocketAddr::V6(end) => SocketAddrV6::new(*end.ip(), 0, 0, flow.bound_interface).into(),
        };
        if to.is_ipv4() {
            return self.v4.send_to(&packet, &address(to)).map(drop);
        }
        let socket = self.v6.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        socket.bind(&address(from))?;
        socket.send_to(&packet[Ipv6Header::LEN..], &address(to)).map(drop)
    }

    fn overhear(
        &self,
        waiting: &mut HashMap<(SocketAddr, SocketAddr), &Flow>,
        limit: Uptime,
        act: &mut impl FnMut(&Self, &Flow, &Seen),
    ) -> io::Result<()> {
        let mut buffer = [0; CAPTURE_BYTES];
        while !waiting.is_empty() && Uptime::now() < limit {
            let length = match recv(self.tap.as_raw_fd(), &mut buffer, MsgFlags::MSG_TRUNC) {
                Err(nix::Error::EAGAIN) => break,
                result => result?,
            };
            if let Some(seen) = Seen::parse(&buffer[..length.min(CAPTURE_BYTES)], length)
                && let Some(flow) = waiting.remove(&(seen.local, seen.peer))
            {
                act(self, flow, &seen);
            }
        }
        Ok(())
    }
}

/// A classic BPF filter that keeps the packets which the pod sends.
fn outgoing_only() -> [SockFilter; 4] {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};

    [
        SockFilter::new(
            (BPF_LD | BPF_ABS) as u16,
            0,
            0,
            (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32,
        ),
        SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 0, 1, libc::PACKET_OUTGOING.into()),
        SockFilter::new(BPF_RET as u16, 0, 0, u32::MAX),
        DROP,
    ]
}
