//! Raw sockets in the pod's netns: one to overhear its flows, and one a family to speak for them.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    os::fd::{AsFd, AsRawFd},
};

use drain_api::{
    flow::{Connection, State},
    tcp::Flow,
    time::Uptime,
};
use drain_core::{
    client::wait_readable,
    forge::{DROP, Forged, RawSockets},
};
use etherparse::TcpHeader;
use nix::{
    libc,
    sys::socket::{MsgFlags, recv, setsockopt, sockopt},
};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::{conntrack::Conntrack, link, segment::Seen};

/// Enough for the IP and TCP headers with their options.
const CAPTURE_BYTES: usize = 160;

/// Flows poked before their answers are read, so that the answers fit the socket's buffer.
pub const BATCH: usize = 64;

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
    raw: RawSockets,
    /// `None` in a pod that tracks no connection, and so has no NAT.
    conntrack: Option<Conntrack>,
    random: u64,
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
        Ok(Self {
            tap,
            raw: RawSockets::open()?,
            conntrack: Conntrack::open(),
            random: RandomState::new().hash_one(()),
        })
    }

    /// Provokes the flow's socket into sending a segment. A failure shows as no answer.
    pub fn poke(&self, flow: &Flow, poke: Poke, round: u32) {
        const HALF: u32 = 1 << 31;

        // Of four rounds' guesses, one lies behind the socket in both directions.
        let seq = (self.random as u32).wrapping_add((round & 1) * HALF);
        let ack = ((self.random >> 32) as u32).wrapping_add((round >> 1 & 1) * HALF);
        // conntrack would take a plain ACK for a new connection, and under a REDIRECT change its
        // port. With either of these flags it leaves the segment alone.
        let is_tracked = self.conntrack.is_some();
        // A handshake answers only a segment with no ACK. It may be complete by a later round.
        let has_ack = flow.state != State::SynRecv || round >= 2;
        let flags = TcpHeader { ack: has_ack, ..TcpHeader::default() };
        let forged = match poke {
            Poke::Harmless => Forged::poke(seq, ack, &[], TcpHeader { syn: is_tracked, ..flags }),
            Poke::Insistent => Forged::poke(seq, ack, &[0], TcpHeader { fin: is_tracked, ..flags }),
        };
        let _ = self.send(flow, &forged);
    }

    pub fn send(&self, flow: &Flow, segment: &Forged) -> io::Result<()> {
        self.raw.send(flow.connection(), flow.bound_interface, segment)
    }

    /// Whether the pod has sent something by `until`.
    pub fn await_segment(&self, until: Uptime) -> io::Result<bool> {
        wait_readable([self.tap.as_fd()], until)
    }

    /// The next segment that the pod has sent, with its socket's addresses. It does not wait.
    /// conntrack is asked only about addresses that are not `is_known`.
    pub fn overhear(
        &mut self,
        limit: Uptime,
        is_known: impl Fn(&Connection) -> bool,
    ) -> io::Result<Option<Seen>> {
        let mut buffer = [0; CAPTURE_BYTES];
        while Uptime::now() < limit {
            let length = match recv(self.tap.as_raw_fd(), &mut buffer, MsgFlags::MSG_TRUNC) {
                Err(nix::Error::EAGAIN) => break,
                result => result?,
            };
            let Some(mut seen) = Seen::parse(&buffer[..length.min(CAPTURE_BYTES)], length) else {
                continue;
            };
            if let Some(conntrack) = self.conntrack.as_mut().filter(|_| !is_known(&seen.ends)) {
                seen.ends = conntrack.socket_behind(seen.ends);
            }
            return Ok(Some(seen));
        }
        Ok(None)
    }
}

/// A classic BPF filter that keeps the packets which leave the pod.
fn outgoing_only() -> [SockFilter; 6] {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};

    let load =
        |field| SockFilter::new((BPF_LD | BPF_ABS) as u16, 0, 0, (libc::SKF_AD_OFF + field) as u32);
    let compare =
        |value, if_so, if_not| SockFilter::new((BPF_JMP | BPF_JEQ) as u16, if_so, if_not, value);
    [
        load(libc::SKF_AD_IFINDEX),
        compare(link::LOOPBACK, 3, 0),
        load(libc::SKF_AD_PKTTYPE),
        compare(libc::PACKET_OUTGOING.into(), 0, 1),
        SockFilter::new(BPF_RET as u16, 0, 0, u32::MAX),
        DROP,
    ]
}
