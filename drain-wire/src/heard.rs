//! What a client was last heard to send to a terminating pod. Unlike the readers of `http1` and
//! `http2`, this can begin in the middle of a connection.

use zerocopy::{FromBytes, IntoBytes};

use crate::shared::Shared;

/// What a connection carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Protocol {
    Http1 = 1,
    Http2 = 2,
    Tls = 3,
    /// An HTTP/1 response of unknown length.
    Stream = 4,
    Other = 5,
}

impl Protocol {
    #[inline(always)]
    pub(crate) fn from_number(number: u32) -> Option<Self> {
        Some(match number {
            0 => return None,
            1 => Self::Http1,
            2 => Self::Http2,
            3 => Self::Tls,
            4 => Self::Stream,
            _ => Self::Other,
        })
    }
}

/// The first bytes of a segment's payload. All zeros stand for a shorter one.
pub type Start = [u8; 9];

/// It is kept with the socket.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Heard {
    at_ns: Shared<u64>,
    /// What the client had got by then, as a sequence number.
    ack: Shared<u32>,
    protocol: Shared<u32>,
}

impl Heard {
    /// For a segment with payload. Gives what the connection is now taken to carry.
    #[inline(always)]
    pub fn note(&self, start: Start, ack: u32, now_ns: u64) -> Protocol {
        let protocol = match self.protocol() {
            Some(known @ (Protocol::Tls | Protocol::Http2)) => known,
            // The rest of a request. After a response it must be a new one, or there was an upgrade.
            Some(Protocol::Http1) if self.is_unanswered_at(ack) => Protocol::Http1,
            _ => protocol_of(start),
        };
        self.at_ns.set(now_ns);
        self.ack.set(ack);
        self.protocol.set(protocol as u32);
        protocol
    }

    #[inline(always)]
    pub fn protocol(&self) -> Option<Protocol> {
        Protocol::from_number(self.protocol.get())
    }

    #[inline(always)]
    pub fn at_ns(&self) -> u64 {
        self.at_ns.get()
    }

    /// Whether the pod has written nothing since, if all that it wrote ends at `written`.
    #[inline(always)]
    pub fn is_unanswered_at(&self, written: u32) -> bool {
        self.written_since(written) == 0
    }

    #[inline(always)]
    pub fn written_since(&self, written: u32) -> u32 {
        written.wrapping_sub(self.ack.get())
    }
}

#[inline(always)]
fn protocol_of(start: Start) -> Protocol {
    const HEADERS: u8 = 1;
    const END_HEADERS: u8 = 4;

    match start {
        [b'G', b'E', b'T', b' ', b'/', ..]
        | [b'P', b'U', b'T', b' ', b'/', ..]
        | [b'H', b'E', b'A', b'D', b' ', b'/', ..]
        | [b'P', b'O', b'S', b'T', b' ', b'/', ..]
        | [b'P', b'A', b'T', b'C', b'H', b' ', b'/', ..]
        | [b'D', b'E', b'L', b'E', b'T', b'E', b' ', b'/', _]
        | [b'O', b'P', b'T', b'I', b'O', b'N', b'S', b' ', b'/'] => Protocol::Http1,
        [b'P', b'R', b'I', b' ', b'*', ..] => Protocol::Http2,
        // A client's streams have odd numbers.
        [0, _, _, HEADERS, flags, 0..0x80, _, _, last]
            if flags & END_HEADERS != 0 && last % 2 == 1 =>
        {
            Protocol::Http2
        }
        [20..=23, 3, 1..=4, ..] => Protocol::Tls,
        _ => Protocol::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_protocol_is_known_by_how_a_segment_starts() {
        use Protocol::{Http1, Http2, Other, Tls};

        let (get, frame) = (*b"GET / HTT", *b"\x81\x85masktex");
        for (segments, expected) in [
            (&[(get, 1)][..], Http1),
            (&[(*b"POST /a H", 1), (*b"\x17\x03\x03 body.", 1)], Http1),
            (&[(get, 1), (frame, 200)], Other),
            (&[(*b"GET key\r\n", 1)], Other),
            (&[(*b"\0\0\x08\x06\x01\0\0\0\0", 1)], Other),
            (&[(*b"\0\0\x20\x01\x04\0\0\0\x07", 1), (*b"\0\0\x08\x06\x01\0\0\0\0", 9)], Http2),
            (&[(*b"\0\0\0\x08\x04\xd2\x16\x2f\0", 1)], Other),
            (&[(*b"\x17\x03\x03\0\x40abcd", 1), (get, 9)], Tls),
            (&[([0; 9], 1)], Other),
        ] {
            let heard = Heard::default();
            segments.iter().for_each(|&(start, ack)| _ = heard.note(start, ack, 1));
            assert_eq!(heard.protocol(), Some(expected), "{segments:?}");
        }
    }
}
