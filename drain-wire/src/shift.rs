//! The sequence numbers of a connection into which a GOAWAY was inserted.
//!
//! From the GOAWAY's place on, each byte has a number on the wire that is 17 more than its socket
//! knows. Whether a byte is shifted depends only on where it is, and never on what has been
//! acknowledged, so no order of segments can make the two ends disagree.

use crate::shared::{Flag, Shared};

/// The last stream is 2^31 - 1 and the error is NO_ERROR: all that was asked will be answered.
pub const GOAWAY: [u8; 17] = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0x7f, 0xff, 0xff, 0xff, 0, 0, 0, 0];

const SHIFT: u32 = GOAWAY.len() as u32;

/// TCP never has more than this in flight.
const LARGEST_WINDOW: i32 = 1 << 30;

#[repr(C)]
#[derive(Debug, Default)]
pub struct Shift {
    /// The socket's number for the first byte that follows the GOAWAY.
    at: Shared<u32>,
    is_acknowledged: Flag,
    /// The stream has gone so far that no segment is from before, whatever its number says.
    is_far: Flag,
    padding: [Shared<u8>; 2],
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
    /// It spans the GOAWAY's place. It keeps at most this many bytes, and no FIN. TCP sends the
    /// rest again.
    Trim(u32),
    /// It goes out with this number.
    Renumber(u32),
    /// The GOAWAY is sent again, and then the segment is renumbered.
    RepeatAndRenumber(u32),
}

impl Shift {
    #[inline(always)]
    pub fn new(at: u32) -> Self {
        let shift = Self::default();
        shift.at.set(at);
        shift
    }

    /// Whether a segment with this number begins at the GOAWAY's place.
    #[inline(always)]
    pub fn is_at(&self, seq: u32) -> bool {
        self.offset(seq) == 0
    }

    #[inline(always)]
    pub fn is_acknowledged(&self) -> bool {
        self.is_acknowledged.get()
    }

    #[inline(always)]
    pub fn send(&self, segment: Outgoing) -> Change {
        let Outgoing { seq, length, is_fin, is_reset } = segment;
        let (offset, shifted) = (self.offset(seq), seq.wrapping_add(SHIFT));
        let numbers = length + u32::from(is_fin);
        if offset >= LARGEST_WINDOW && length > 0 {
            self.is_far.set(true);
        }
        match offset {
            ..0 if numbers <= offset.unsigned_abs() => Change::Keep,
            ..0 => Change::Trim(offset.unsigned_abs()),
            // TCP repeats this until the peer has it, which takes the GOAWAY too.
            0 if numbers > 0 => Change::RepeatAndRenumber(shifted),
            // A peer that lacks the GOAWAY takes a reset only at the number before it.
            0 if !self.is_acknowledged() && is_reset => Change::Keep,
            0 if !self.is_acknowledged() => Change::RepeatAndRenumber(seq),
            0.. => Change::Renumber(shifted),
        }
    }

    /// Takes the peer's acknowledgement, and gives it in the socket's numbers.
    #[inline(always)]
    pub fn acknowledge(&self, ack: u32) -> u32 {
        if self.offset(ack) >= SHIFT.cast_signed() {
            self.is_acknowledged.set(true);
        }
        self.unshift(ack)
    }

    /// The socket's number for one on the wire. All of the GOAWAY's are its place.
    #[inline(always)]
    pub fn unshift(&self, number: u32) -> u32 {
        number.wrapping_sub(self.offset(number).clamp(0, SHIFT.cast_signed()).cast_unsigned())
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
        for (segment, before_ack, after_ack) in [
            (data(-10, 10), Keep, Keep),
            (data(-1, 0), Keep, Keep),
            (data(-10, 11), Trim(10), Trim(10)),
            (fin(-10, 10), Trim(10), Trim(10)),
            (data(0, 1), RepeatAndRenumber(at(17)), RepeatAndRenumber(at(17))),
            (fin(0, 0), RepeatAndRenumber(at(17)), RepeatAndRenumber(at(17))),
            (data(0, 0), RepeatAndRenumber(at(0)), Renumber(at(17))),
            (reset(0), Keep, Renumber(at(17))),
            (reset(1), Renumber(at(18)), Renumber(at(18))),
        ] {
            let shift = Shift::new(AT);
            assert_eq!(shift.acknowledge(at(16)), AT);
            assert_eq!(shift.send(segment), before_ack, "{segment:?}");
            assert_eq!(shift.acknowledge(at(17)), AT);
            assert_eq!(shift.send(segment), after_ack, "{segment:?}");
        }
    }

    #[test]
    fn the_place_is_not_found_again_when_the_numbers_have_wrapped() {
        let shift = Shift::new(AT);
        assert_eq!([-3, 3, 20].map(|offset| shift.unshift(at(offset))), [at(-3), AT, at(3)]);
        shift.send(data(LARGEST_WINDOW, 0));
        shift.send(data((1 << 30) - 1, 1));
        assert!(shift.is_at(AT) && !shift.is_at(at(1)));
        shift.send(data(LARGEST_WINDOW, 1));
        assert_eq!(shift.send(data(-10, 20)), Renumber(at(7)));
        assert_eq!(shift.send(data(0, 20)), Renumber(at(17)));
        assert_eq!(shift.unshift(at(3)), at(-14));
    }
}
