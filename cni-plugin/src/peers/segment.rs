//! The TCP segments that we read from a flow, and those that answer them.

use std::net::SocketAddr;

use drain_api::flow::Connection;
use drain_core::forge::{Direction, Forged};
use etherparse::{LaxNetSlice, LaxSlicedPacket, TcpHeader, TransportSlice};

/// A segment that one of the pod's sockets sent.
pub struct Seen {
    pub ends: Connection,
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
        (tcp.rst() || (tcp.ack() && !tcp.syn())).then(|| Self {
            ends: Connection {
                local: SocketAddr::new(from, tcp.source_port()),
                peer: SocketAddr::new(to, tcp.destination_port()),
            },
            next: tcp.sequence_number().wrapping_add(payload as u32).wrapping_add(tcp.fin().into()),
            header: tcp.to_header(),
        })
    }

    pub fn is_reset(&self) -> bool {
        self.header.rst
    }

    pub fn is_empty(&self) -> bool {
        self.next == self.header.sequence_number
    }

    pub fn sequence_number(&self) -> u32 {
        self.header.sequence_number
    }

    /// The sequence numbers that the peer may expect next, the likeliest first.
    ///
    /// That is after what is in flight, or before it if it was all dropped, or at one of its first
    /// `boundaries` segments.
    pub fn expected_by_peer(&self, in_flight: u32, segment_size: u32, boundaries: u32) -> Vec<u32> {
        let mut guesses = vec![self.next];
        let oldest = self.next.wrapping_sub(in_flight);
        let arrived = (0..=boundaries).map(|count| count.saturating_mul(segment_size));
        for bytes in arrived.take_while(|&bytes| bytes < in_flight) {
            let guess = oldest.wrapping_add(bytes);
            if !guesses.contains(&guess) {
                guesses.push(guess);
            }
        }
        guesses
    }

    /// The RST that ends the socket which sent this.
    pub fn reset_for_sender(&self) -> Forged {
        Forged::reset(Direction::Inward, self.header.acknowledgment_number)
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

    fn only_ack() -> TcpHeader {
        TcpHeader { ack: true, ..TcpHeader::default() }
    }

    #[test]
    fn the_peer_may_expect_any_boundary_of_what_is_in_flight() {
        let [local, peer] = ["10.0.0.1:80", "10.0.0.2:9"].map(|end| end.parse().unwrap());
        let ack = Forged::poke(1000, 7, &[], only_ack()).packet(local, peer).unwrap();
        let seen = Seen::parse(&ack, ack.len()).unwrap();
        assert_eq!(seen.expected_by_peer(0, 100, 10), [1000]);
        assert_eq!(seen.reset_for_sender().header.sequence_number, 7);
        assert_eq!(seen.expected_by_peer(250, 100, 0), [1000, 750]);
        assert_eq!(seen.expected_by_peer(250, 100, 10), [1000, 750, 850, 950]);
    }

    proptest! {
        #![proptest_config(drain_core::seeded!())]

        #[test]
        fn a_cut_capture_still_gives_the_next_sequence_number(seq: u32, ack: u32, v6: bool) {
            let ends = if v6 { ["[fd00::1]:80", "[fd00::2]:9"] } else { ["10.0.0.1:80", "10.0.0.2:9"] };
            let [local, peer] = ends.map(|end| end.parse().unwrap());
            let packet = Forged::poke(seq, ack, &[7; 1000], only_ack()).packet(local, peer).unwrap();
            let seen = Seen::parse(&packet[..128], packet.len()).unwrap();
            prop_assert_eq!((seen.ends.local, seen.ends.peer, seen.next), (local, peer, seq.wrapping_add(1000)));
        }
    }
}
