//! The TCP segments that we read from a flow, and forge for it.

use std::net::SocketAddr;

use etherparse::{LaxNetSlice, LaxSlicedPacket, PacketBuilder, TcpHeader, TransportSlice};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the pod's socket, as if from the peer.
    Inward,
    Outward,
}

/// A segment with no addresses yet.
pub struct Forged {
    pub direction: Direction,
    header: TcpHeader,
    payload: &'static [u8],
}

impl Forged {
    pub fn poke(seq: u32, ack: u32, payload: &'static [u8]) -> Self {
        let header = TcpHeader {
            sequence_number: seq,
            acknowledgment_number: ack,
            ack: true,
            ..TcpHeader::default()
        };
        Self { direction: Direction::Inward, header, payload }
    }

    fn reset(direction: Direction, seq: u32) -> Self {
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

/// A segment that one of the pod's sockets sent.
pub struct Seen {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    header: TcpHeader,
    /// The sequence number after this segment.
    next: u32,
}

impl Seen {
    /// `captured` is the start of an IP packet of `length` bytes.
    pub fn parse(captured: &[u8], length: usize) -> Option<Self> {
        let packet = LaxSlicedPacket::from_ip(captured).ok()?;
        let Some(TransportSlice::Tcp(tcp)) = packet.transport else { return None };
        let (from, to) = match packet.net? {
            LaxNetSlice::Ipv4(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Ipv6(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Arp(_) => return None,
        };
        let payload = tcp.payload().len() + length.saturating_sub(captured.len());
        (tcp.ack() && !tcp.rst() && !tcp.syn()).then(|| Self {
            local: SocketAddr::new(from, tcp.source_port()),
            peer: SocketAddr::new(to, tcp.destination_port()),
            next: tcp.sequence_number().wrapping_add(payload as u32).wrapping_add(tcp.fin().into()),
            header: tcp.to_header(),
        })
    }

    /// The RSTs for both ends, in the order in which to send them.
    ///
    /// A peer takes only an RST at exactly the next byte that it expects. That is after what is
    /// in flight, or before it if it was all dropped. And an empty segment may be one of the
    /// kernel's own probes, which start a byte early.
    pub fn resets(&self, in_flight: u32) -> Vec<Forged> {
        let after_probe =
            (self.next == self.header.sequence_number).then(|| self.next.wrapping_add(1));
        let before_flight = (in_flight > 0).then(|| self.next.wrapping_sub(in_flight));
        let guesses = [self.next].into_iter().chain(after_probe).chain(before_flight);
        let mut resets: Vec<_> =
            guesses.map(|seq| Forged::reset(Direction::Outward, seq)).collect();
        // With data in flight the socket must go first, so that the kernel answers the peer's next
        // ACK with an exact RST. Otherwise it goes last: if we are killed, a retry still finds it.
        let inward = Forged::reset(Direction::Inward, self.header.acknowledgment_number);
        resets.insert(if in_flight > 0 { 0 } else { resets.len() }, inward);
        resets
    }

    /// An empty segment just below what the peer has acknowledged, which it must answer. The
    /// window and the timestamps are the socket's own, so that firewalls let it through.
    pub fn keepalive(&self, in_flight: u32) -> Forged {
        let sequence_number = self.next.wrapping_sub(in_flight).wrapping_sub(1);
        let header = TcpHeader { sequence_number, fin: false, psh: false, ..self.header.clone() };
        Forged { direction: Direction::Outward, header, payload: &[] }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_overheard_window_probe_still_gives_the_right_reset() {
        let [local, peer] = ["10.0.0.1:80", "10.0.0.2:9"].map(|end| end.parse().unwrap());
        let expected_by_peer = 1000;
        let probe = Forged::poke(expected_by_peer - 1, 7, &[]).packet(local, peer).unwrap();
        let seen = Seen::parse(&probe, probe.len()).unwrap();
        let resets: Vec<_> = seen
            .resets(0)
            .iter()
            .map(|reset| (reset.direction, reset.header.sequence_number))
            .collect();
        assert!(resets.contains(&(Direction::Outward, expected_by_peer)));
        assert_eq!(resets.last(), Some(&(Direction::Inward, 7)));
    }

    proptest! {
        #![proptest_config(drain_core::seeded!())]

        #[test]
        fn a_cut_capture_still_gives_the_next_sequence_number(seq: u32, ack: u32, v6: bool) {
            let ends = if v6 { ["[fd00::1]:80", "[fd00::2]:9"] } else { ["10.0.0.1:80", "10.0.0.2:9"] };
            let [local, peer] = ends.map(|end| end.parse().unwrap());
            let packet = Forged::poke(seq, ack, &[7; 1000]).packet(local, peer).unwrap();
            let seen = Seen::parse(&packet[..128], packet.len()).unwrap();
            prop_assert_eq!((seen.local, seen.peer, seen.next), (local, peer, seq.wrapping_add(1000)));
        }
    }
}
