//! Follows the frames that go one way on a connection.

use zerocopy::{FromBytes, IntoBytes};

use super::{
    frame::{Frame, Kind},
    library::Library,
    v1::ReaderV1,
};
use crate::{
    payload::{Payload, Window},
    shared::{Flag, Shared, TryLock},
};

const PREFACE: [[u8; 8]; 3] = [*b"PRI * HT", *b"TP/2.0\r\n", *b"\r\nSM\r\n\r\n"];

/// What the next bytes must be. Not an enum, because its byte comes from the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Phase(u8);

impl Phase {
    pub const NOT_BEGUN: Self = Self(0);
    pub const PREFACE: Self = Self(1);
    pub const SETTINGS: Self = Self(2);
    pub const FRAMES: Self = Self(3);
    pub const CONTINUATION: Self = Self(4);
    pub const LOST: Self = Self(5);
}

/// What one step has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The segment has no more that can be read.
    Exhausted,
    Advanced,
    Frame(Frame),
}

#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Reader {
    window: Window<4>,
    /// How many bytes have been read. Unlike a sequence number, it never wraps.
    position: Shared<u64>,
    /// The sequence number of the connection's first byte in this direction.
    first: Shared<u32>,
    /// Of the last frame's payload, or of a PROXY header.
    left: Shared<u32>,
    pub lock: TryLock,
    phase: Shared<u8>,
    /// How much of a header, or of the preface, is in the window.
    taken: Shared<u8>,
    pub has_preface: Flag,
    library: Shared<u8>,
}

impl Reader {
    #[inline(always)]
    pub fn take_over(&self, old: &ReaderV1) {
        self.window.iter().zip(&old.window).for_each(|(word, old)| word.set(old.get()));
        self.position.set(old.position.get());
        self.first.set(old.first.get());
        self.left.set(old.left.get());
        self.taken.set(old.taken.get());
        // Version 1 read four bytes further into a first SETTINGS.
        let fits = u32::from(old.taken.get()) < Frame::HEADER + Frame::SETTINGS_READ;
        self.phase.set(if fits { old.phase.get() } else { Phase::LOST.0 });
    }

    #[inline(always)]
    pub fn begin(&self, first: u32, skipped: u32, phase: Phase) {
        if self.phase() == Phase::NOT_BEGUN {
            self.first.set(first);
            self.left.set(skipped);
            self.phase.set(phase.0);
        }
    }

    #[inline(always)]
    pub fn give_up(&self) {
        self.phase.set(Phase::LOST.0);
    }

    #[inline(always)]
    pub fn phase(&self) -> Phase {
        Phase(self.phase.get())
    }

    #[inline(always)]
    pub fn first(&self) -> u32 {
        self.first.get()
    }

    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.position.get()
    }

    /// The sequence number of the first byte that has not been read.
    #[inline(always)]
    pub fn next(&self) -> u32 {
        self.first().wrapping_add(self.position() as u32)
    }

    /// The position at which the last frame ends.
    #[inline(always)]
    pub fn end_of_frame(&self) -> u64 {
        self.position() + u64::from(self.left.get())
    }

    #[inline(always)]
    pub fn is_in_header(&self) -> bool {
        self.taken.get() != 0
    }

    /// Whether a frame of any kind could come next.
    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        self.phase() == Phase::FRAMES && self.left.get() == 0 && !self.is_in_header()
    }

    /// Skips the rest of a frame, and reads the next one's header. Payload is not looked at, so its
    /// segments may come in any order.
    #[inline(always)]
    pub fn step(&self, payload: &impl Payload) -> Step {
        let (phase, left) = (self.phase(), self.left.get());
        let offset = i64::from(self.next().wrapping_sub(payload.seq()).cast_signed());
        let (start, length) = (offset + i64::from(left), i64::from(payload.length()));
        if matches!(phase, Phase::NOT_BEGUN | Phase::LOST) || offset >= length || start < 0 {
            return Step::Exhausted;
        }
        let skipped = (start.min(length) - offset) as u32;
        self.left.set(left - skipped);
        self.advance(skipped);
        if start >= length {
            return Step::Exhausted;
        }
        let taken = u32::from(self.taken.get());
        let wanted = match phase {
            Phase::PREFACE => size_of_val(&PREFACE) as u32,
            _ if taken < Frame::HEADER => Frame::HEADER,
            _ => Frame::HEADER + self.frame().payload_read(phase == Phase::SETTINGS),
        };
        let available = wanted.wrapping_sub(taken).min((length - start) as u32);
        if !payload.copy(start as u32, available, &self.window, taken) {
            return self.malformed();
        }
        self.advance(available);
        self.taken.set((taken + available) as u8);
        match phase {
            _ if taken + available < wanted => Step::Exhausted,
            Phase::PREFACE => self.end_preface(),
            _ => self.end_header(phase, wanted - Frame::HEADER),
        }
    }

    #[inline(always)]
    pub fn library(&self) -> Library {
        Library(self.library.get())
    }

    #[inline(always)]
    pub fn set_library(&self, library: Library) {
        self.library.set(library.0);
    }

    /// Straight after a GOAWAY: the sequence number of its frame type, if it names no error.
    #[inline(always)]
    pub fn graceful_goaway(&self) -> Option<u32> {
        let read = Frame::HEADER + Frame::GOAWAY_READ;
        (self.bytes(read as usize - 4) == [0; 4]).then(|| self.kind_at(read))
    }

    /// The same for one whose frame type has come, and whose error code has not.
    #[inline(always)]
    pub fn unfinished_goaway(&self) -> Option<u32> {
        let taken = u32::from(self.taken.get());
        let has_kind = self.phase() == Phase::FRAMES && taken > Frame::KIND_AT;
        (has_kind && self.frame().kind == Kind::GOAWAY).then(|| self.kind_at(taken))
    }

    #[inline(always)]
    fn kind_at(&self, bytes_read: u32) -> u32 {
        self.next().wrapping_sub(bytes_read - Frame::KIND_AT)
    }

    #[inline(always)]
    fn note_settings(&self, count: u32) {
        let setting = |number: usize| Frame::HEADER as usize + 6 * number;
        let identifiers = core::array::from_fn(|one| u16::from_be_bytes(self.bytes(setting(one))));
        let second_value = u32::from_be_bytes(self.bytes(setting(1) + 2));
        self.set_library(Library::of(count, identifiers, second_value));
    }

    /// From the window.
    #[inline(always)]
    fn bytes<const COUNT: usize>(&self, from: usize) -> [u8; COUNT] {
        let byte = |index: usize| (self.window[index / 8].get() >> (index % 8 * 8)) as u8;
        core::array::from_fn(|offset| byte(from + offset))
    }

    #[inline(always)]
    fn frame(&self) -> Frame {
        Frame::parse(self.window[0].get(), self.window[1].get())
    }

    #[inline(always)]
    fn end_preface(&self) -> Step {
        let difference =
            |index: usize| self.window[index].get() ^ u64::from_le_bytes(PREFACE[index]);
        if difference(0) | difference(1) | difference(2) != 0 {
            return self.malformed();
        }
        self.taken.set(0);
        self.phase.set(Phase::SETTINGS.0);
        self.has_preface.set(true);
        Step::Advanced
    }

    /// `read` is how much of its payload was taken with the header.
    #[inline(always)]
    fn end_header(&self, phase: Phase, read: u32) -> Step {
        let frame = self.frame();
        let is_allowed = match phase {
            Phase::SETTINGS => frame.is_first_settings(),
            _ => (phase == Phase::CONTINUATION) == (frame.kind == Kind::CONTINUATION),
        };
        if !is_allowed || (frame.kind == Kind::GOAWAY && frame.length < Frame::GOAWAY_READ) {
            return self.malformed();
        }
        if read < frame.payload_read(phase == Phase::SETTINGS) {
            return Step::Advanced;
        }
        if phase == Phase::SETTINGS {
            self.note_settings(frame.length / 6);
        }
        self.taken.set(0);
        self.left.set(frame.length - read);
        self.phase.set(if frame.is_continued() { Phase::CONTINUATION } else { Phase::FRAMES }.0);
        Step::Frame(frame)
    }

    #[inline(always)]
    fn advance(&self, bytes: u32) {
        self.position.set(self.position() + u64::from(bytes));
    }

    #[inline(always)]
    fn malformed(&self) -> Step {
        self.give_up();
        Step::Exhausted
    }
}
