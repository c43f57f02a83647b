//! The sequence numbers of a connection into which a GOAWAY or a header was inserted.
//!
//! From the text's place on, each byte has a number on the wire that is higher than its socket knows,
//! by the text's length. Whether a byte is shifted depends only on where it is, and never on what has
//! been acknowledged, so no order of segments can make the two ends disagree.
//!
//! A segment cannot grow, as it may be full. So one that begins shortly before the place goes out as
//! two. A *lead*, which is as long as the text, has the first bytes that the wire needs. The segment
//! itself is renumbered, and its bytes from before the place are overwritten with those that follow.

use crate::shared::{Flag, Shared, opaque};

/// The last stream is 2^31 - 1 and the error is NO_ERROR: all that was asked will be answered.
const GOAWAY: [u8; 17] = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0x7f, 0xff, 0xff, 0xff, 0, 0, 0, 0];
const HEADER: [u8; 19] = *b"Connection: close\r\n";

/// A segment with a lead has at most so many bytes before the place. Any status line of RFC 9110 fits.
pub const MOST_BEFORE: u32 = 64;

/// TCP never has more than this in flight.
const LARGEST_WINDOW: i32 = 1 << 30;

/// What is inserted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Text {
    Goaway,
    Header,
}

impl Text {
    pub const LONGEST: u32 = HEADER.len() as u32;

    #[inline(always)]
    pub fn bytes(self) -> &'static [u8] {
        match self {
            Self::Goaway => &GOAWAY,
            Self::Header => &HEADER,
        }
    }

    #[inline(always)]
    pub fn length(self) -> u32 {
        self.bytes().len() as u32
    }

    /// The byte at `index` of the lead and the renumbered segment together. `own` reads the segment
    /// as it was, which has `before` bytes before the place.
    #[inline(always)]
    pub fn wire_byte(
        self,
        index: u32,
        before: u32,
        own: impl FnOnce(u32) -> Option<u8>,
    ) -> Option<u8> {
        match index.checked_sub(before) {
            Some(in_text) => self.bytes().get(opaque(in_text) as usize).copied(),
            None => own(index),
        }
    }
}

#[repr(C)]
#[derive(Debug, Default)]
pub struct Shift {
    /// The socket's number for the first byte that follows the text.
    at: Shared<u32>,
    is_acknowledged: Flag,
    /// The stream has gone so far that no segment is from before, whatever its number says.
    is_far: Flag,
    is_header: Flag,
    padding: Shared<u8>,
}

/// A segment as the pod's kernel made it.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    pub seq: u32,
    pub length: u32,
    pub is_fin: bool,
    pub is_reset: bool,
}

/// What becomes of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Keep,
    /// It spans the place, and begins long before. It keeps at most this many bytes, and no FIN.
    /// TCP sends the rest again.
    Trim(u32),
    /// It goes out with this number.
    Renumber(u32),
    /// A lead is sent, and then the segment with this number. Its first `before` bytes are overwritten.
    Lead {
        seq: u32,
        before: u32,
    },
}

impl Shift {
    #[inline(always)]
    pub fn new(text: Text, at: u32) -> Self {
        let shift = Self::default();
        shift.at.set(at);
        shift.is_header.set(text == Text::Header);
        shift
    }

    #[inline(always)]
    pub fn text(&self) -> Text {
        if self.is_header.get() { Text::Header } else { Text::Goaway }
    }

    /// How far before the place a segment with this number begins, if it can have a lead.
    #[inline(always)]
    pub fn bytes_before(&self, seq: u32) -> Option<u32> {
        Some(self.offset(seq).wrapping_neg().cast_unsigned()).filter(|&it| it <= MOST_BEFORE)
    }

    #[inline(always)]
    pub fn is_acknowledged(&self) -> bool {
        self.is_acknowledged.get()
    }

    #[inline(always)]
    pub fn send(&self, segment: Outgoing) -> Change {
        let Outgoing { seq, length, is_fin, is_reset } = segment;
        let (offset, shifted) = (self.offset(seq), seq.wrapping_add(self.text().length()));
        let numbers = length + u32::from(is_fin);
        if offset >= LARGEST_WINDOW && length > 0 {
            self.is_far.set(true);
        }
        match offset {
            ..0 if numbers <= offset.unsigned_abs() => Change::Keep,
            ..0 if offset.unsigned_abs() > MOST_BEFORE => Change::Trim(offset.unsigned_abs()),
            // TCP repeats this until the peer has it, which takes the text too.
            ..=0 if numbers > 0 => Change::Lead { seq: shifted, before: offset.unsigned_abs() },
            // A peer that lacks the text takes a reset only at the number before it.
            0 if !self.is_acknowledged() && is_reset => Change::Keep,
            0 if !self.is_acknowledged() => Change::Lead { seq, before: 0 },
            _ => Change::Renumber(shifted),
        }
    }

    /// Takes the peer's acknowledgement, and gives it in the socket's numbers.
    #[inline(always)]
    pub fn acknowledge(&self, ack: u32) -> u32 {
        if self.offset(ack) >= self.text().length().cast_signed() {
            self.is_acknowledged.set(true);
        }
        self.unshift(ack)
    }

    /// The socket's number for one on the wire. All of the text's are its place.
    #[inline(always)]
    pub fn unshift(&self, number: u32) -> u32 {
        number.wrapping_sub(self.offset(number).max(0).cast_unsigned().min(self.text().length()))
    }

    #[inline(always)]
    fn offset(&self, number: u32) -> i32 {
        if self.is_far.get() { i32::MAX } else { number.wrapping_sub(self.at.get()).cast_signed() }
    }
}

#[cfg(test)]
mod tests {
    use super::{Change::*, *};

    const AT: u32 = u32::MAX - 5;

    fn at(offset: i32) -> u32 {
        AT.wrapping_add_signed(offset)
    }

    fn data(offset: i32, length: u32) -> Outgoing {
        Outgoing { seq: at(offset), length, is_fin: false, is_reset: false }
    }

    #[test]
    fn each_segment_is_changed_by_its_place() {
        let fin = |offset, length| Outgoing { is_fin: true, ..data(offset, length) };
        let reset = |offset| Outgoing { is_reset: true, ..data(offset, 0) };
        let lead = |seq, before| Lead { seq: at(seq), before };
        for (segment, before_ack, after_ack) in [
            (data(-10, 10), Keep, Keep),
            (data(-1, 0), Keep, Keep),
            (data(-65, 66), Trim(65), Trim(65)),
            (fin(-65, 65), Trim(65), Trim(65)),
            (data(-64, 65), lead(-47, 64), lead(-47, 64)),
            (fin(-10, 10), lead(7, 10), lead(7, 10)),
            (data(0, 1), lead(17, 0), lead(17, 0)),
            (fin(0, 0), lead(17, 0), lead(17, 0)),
            (data(0, 0), lead(0, 0), Renumber(at(17))),
            (reset(0), Keep, Renumber(at(17))),
            (reset(1), Renumber(at(18)), Renumber(at(18))),
        ] {
            let shift = Shift::new(Text::Goaway, AT);
            assert_eq!(shift.acknowledge(at(16)), AT);
            assert_eq!(shift.send(segment), before_ack, "{segment:?}");
            assert_eq!(shift.acknowledge(at(17)), AT);
            assert_eq!(shift.send(segment), after_ack, "{segment:?}");
        }
    }

    #[test]
    fn the_place_is_not_found_again_when_the_numbers_have_wrapped() {
        let shift = Shift::new(Text::Goaway, AT);
        assert_eq!([-3, 3, 20].map(|offset| shift.unshift(at(offset))), [at(-3), AT, at(3)]);
        shift.send(data(LARGEST_WINDOW, 0));
        shift.send(data((1 << 30) - 1, 1));
        assert_eq!(
            [-65, -64, 1].map(|offset| shift.bytes_before(at(offset))),
            [None, Some(64), None]
        );
        shift.send(data(LARGEST_WINDOW, 1));
        assert_eq!(shift.send(data(-10, 20)), Renumber(at(7)));
        assert_eq!(shift.send(data(0, 20)), Renumber(at(17)));
        assert_eq!((shift.unshift(at(3)), shift.bytes_before(AT)), (at(-14), None));
    }
}
