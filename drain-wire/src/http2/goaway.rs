//! What has become of one connection's GOAWAY, and of the client's answer to it.
//!
//! The server knows nothing of the inserted frame, so it must not hear the answer. That is given a
//! frame type which means nothing, and which RFC 9113 has a server ignore.

use zerocopy::{FromBytes, IntoBytes};

use super::v1::Http2StateV1;
use crate::{
    is_after,
    shared::{Flag, Shared},
};

/// From the range that RFC 7540 kept for experiments.
pub const HIDDEN_KIND: u8 = 0xf7;

/// A connection gets its next turn after this, until it has acknowledged a GOAWAY.
const TURN_GAP_NS: u64 = 100_000_000;

/// For this long after the GOAWAY, a new stream may be one that was on its way, and a close is the
/// client's reaction.
const CROSSING_NS: u64 = 1_000_000_000;

/// TCP never has more than this in flight.
const LARGEST_WINDOW: u32 = 1 << 30;

// The stages of the GOAWAY.
const UNTOLD: u8 = 0;
const TOLD: u8 = 1;
const IGNORED: u8 = 2;

// The stages of the answer.
const AWAITED: u8 = 0;
const HIDING: u8 = 1;
const LEFT_BEHIND: u8 = 2;

#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Goaway {
    /// When it last had a turn, and from then on when the client acknowledged it. 0 for never.
    turn_ns: Shared<u64>,
    /// The sequence number of the byte that has the answer's frame type.
    answer_at: Shared<u32>,
    answer: Shared<u8>,
    segments_dropped: Shared<u8>,
    stage: Shared<u8>,
    /// Bytes of the client's have reached the socket unread, so no answer can be found.
    pub has_missed_frames: Flag,
}

impl Goaway {
    #[inline(always)]
    pub fn take_over(&self, old: &Http2StateV1) {
        let told_ns = old.told_ns.get();
        self.turn_ns.set(old.turn_ns.get().max(told_ns));
        self.stage.set(u8::from(told_ns != 0) + u8::from(old.has_ignored_goaway.get()));
    }

    #[inline(always)]
    pub fn take_turn(&self, now_ns: u64) -> bool {
        let is_due = now_ns >= self.turn_ns.get() + TURN_GAP_NS;
        if is_due {
            self.turn_ns.set(now_ns);
        }
        is_due
    }

    /// Says whether this is the first acknowledgement.
    #[inline(always)]
    pub fn note_told(&self, now_ns: u64) -> bool {
        let is_first = self.may_be_sent() && !self.was_told();
        if is_first {
            self.turn_ns.set(now_ns);
            self.stage.set(TOLD);
        }
        is_first
    }

    #[inline(always)]
    pub fn was_told(&self) -> bool {
        self.stage.get() != UNTOLD
    }

    /// For each stream that the client opens after it was told.
    #[inline(always)]
    pub fn note_late_stream(&self, now_ns: u64) {
        if !self.is_recent(now_ns) {
            self.stage.set(IGNORED);
        }
    }

    pub fn was_ignored(&self) -> bool {
        self.stage.get() == IGNORED
    }

    #[inline(always)]
    pub fn is_recent(&self, now_ns: u64) -> bool {
        self.may_be_sent() && now_ns <= self.turn_ns.get() + CROSSING_NS
    }

    #[inline(always)]
    pub fn awaits_answer(&self) -> bool {
        self.may_be_sent() && self.answer.get() == AWAITED
    }

    /// Only the first is hidden. Node sends its second as it closes, when no call is left.
    #[inline(always)]
    pub fn note_answer(&self, kind_at: u32) {
        if self.awaits_answer() {
            self.answer_at.set(kind_at);
            self.answer.set(HIDING);
        }
    }

    /// Where in a segment of the client's the answer's frame type is, if it is there.
    #[inline(always)]
    pub fn answer_in(&self, seq: u32, length: u32) -> Option<u32> {
        if self.answer.get() != HIDING {
            return None;
        }
        let at = self.answer_at.get();
        // Sequence numbers come round again.
        if is_after(seq, at.wrapping_add(LARGEST_WINDOW)) {
            self.answer.set(LEFT_BEHIND);
        }
        Some(at.wrapping_sub(seq)).filter(|&offset| offset < length)
    }

    /// Says whether a segment that could not be read should be dropped, to be read when it comes
    /// again. That slows a client which never answers, so there is a limit.
    #[inline(always)]
    pub fn drops_for_answer(&self) -> bool {
        let dropped = self.segments_dropped.get();
        let drops = self.awaits_answer() && !self.has_missed_frames.get() && dropped < u8::MAX;
        self.segments_dropped.set(dropped + u8::from(drops));
        drops
    }

    #[inline(always)]
    fn may_be_sent(&self) -> bool {
        self.turn_ns.get() != 0
    }
}
