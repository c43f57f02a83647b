//! Follows the HTTP/1 messages that go one way on a connection, by RFC 9112's rules for their length.

use zerocopy::{FromBytes, IntoBytes};

use super::line::Line;
use crate::{
    is_after,
    payload::Payload,
    shared::{Flag, Shared, TryLock},
};

/// Where in a message the next byte belongs. Not an enum, because its bytes come from the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Phase(u8);

impl Phase {
    pub const START_LINE: Self = Self(0);
    pub const HEADERS: Self = Self(1);
    pub const BODY: Self = Self(2);
    pub const CHUNK_SIZE: Self = Self(3);
    pub const CHUNK: Self = Self(4);
    pub const CHUNK_END: Self = Self(5);
    pub const TRAILERS: Self = Self(6);
    pub const UNTIL_CLOSE: Self = Self(7);
}

/// How a head says where its body ends.
mod framing {
    pub const UNSTATED: u8 = 0;
    pub const LENGTH: u8 = 1;
    pub const CHUNKED: u8 = 2;
}

/// What one step has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The segment has no more that can be read.
    Exhausted,
    Advanced,
    /// The caller clears the line, and says `begin_head` if it accepts it.
    StartLine,
    /// The caller clears the line.
    Header,
    /// The caller says `begin_body` or `skip_body`.
    HeadEnded,
    MessageEnded,
    /// This is not HTTP/1, or its length is in doubt.
    Malformed,
}

#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Reader {
    pub line: Line,
    /// Of the body, or of the chunk.
    left: Shared<u64>,
    /// The sequence number of the connection's first byte in this direction.
    pub first: Shared<u32>,
    /// The sequence number of the first byte that has not been read.
    pub next: Shared<u32>,
    pub lock: TryLock,
    phase: Shared<u8>,
    framing: Shared<u8>,
    /// Set in the head of a GET, until that shows it to be a scrape or a health check.
    pub may_be_monitoring: Flag,
    /// See [`Line::take`]. It is 0 between segments.
    rest: Shared<u8>,
}

impl Reader {
    /// Whether it has got as far as this many bytes.
    #[inline(always)]
    pub fn has_read(&self, bytes: u64) -> bool {
        !is_after(self.first.get().wrapping_add(bytes as u32), self.next.get())
    }

    #[inline(always)]
    pub fn begin(&self, first: u32) {
        self.first.set(first);
        self.next.set(first);
    }

    #[inline(always)]
    pub fn phase(&self) -> Phase {
        Phase(self.phase.get())
    }

    #[inline(always)]
    pub fn is_between_messages(&self) -> bool {
        self.phase() == Phase::START_LINE && self.line.taken() == 0
    }

    /// Whether the body's end was not announced.
    pub fn is_open_ended(&self) -> bool {
        !matches!(self.phase(), Phase::START_LINE | Phase::HEADERS | Phase::BODY)
    }

    /// Saves the step that would only find the segment's end.
    #[inline(always)]
    pub fn has_more(&self, payload: &impl Payload) -> bool {
        self.next.get().wrapping_sub(payload.seq()) != payload.length()
    }

    /// Reads one line, or one run of a body.
    #[inline(always)]
    pub fn step(&self, payload: &impl Payload) -> Step {
        let offset = self.next.get().wrapping_sub(payload.seq()).cast_signed();
        if offset >= payload.length().cast_signed() {
            return Step::Exhausted;
        }
        if matches!(self.phase(), Phase::BODY | Phase::CHUNK | Phase::UNTIL_CLOSE) {
            self.rest.set(0);
            return self.skip(offset, payload.length());
        }
        if offset < 0 {
            return Step::Exhausted;
        }
        let Some((taken, is_complete)) =
            self.line.take(payload, offset.cast_unsigned(), &self.rest)
        else {
            return Step::Malformed;
        };
        self.next.advance(taken);
        if is_complete { self.end_line() } else { Step::Advanced }
    }

    #[inline(always)]
    pub fn begin_head(&self) {
        self.framing.set(framing::UNSTATED);
        self.enter(Phase::HEADERS);
    }

    /// Says whether there is a body. `unstated` is the phase for a head that gave no length.
    #[inline(always)]
    pub fn begin_body(&self, unstated: Phase) -> bool {
        let phase = match self.framing.get() {
            framing::LENGTH if self.left.get() == 0 => Phase::START_LINE,
            framing::LENGTH => Phase::BODY,
            framing::CHUNKED => Phase::CHUNK_SIZE,
            _ => unstated,
        };
        self.enter(phase);
        phase != Phase::START_LINE
    }

    #[inline(always)]
    pub fn skip_body(&self) {
        self.enter(Phase::START_LINE);
    }

    #[inline(always)]
    fn enter(&self, phase: Phase) {
        self.phase.set(phase.0);
    }

    /// A body is not looked at, so its segments may come in any order.
    #[inline(always)]
    fn skip(&self, offset: i32, length: u32) -> Step {
        let (reach, left) = (length.wrapping_sub(offset.cast_unsigned()), self.left.get());
        if self.phase() == Phase::UNTIL_CLOSE {
            self.next.advance(reach);
            return Step::Exhausted;
        }
        if u64::from(reach) > left + u64::from(length) {
            return Step::Exhausted;
        }
        let skipped = left.min(reach.into());
        self.next.advance(skipped as u32);
        self.left.set(left - skipped);
        if left > skipped {
            Step::Exhausted
        } else if self.phase() == Phase::CHUNK {
            self.enter(Phase::CHUNK_END);
            Step::Advanced
        } else {
            self.enter(Phase::START_LINE);
            Step::MessageEnded
        }
    }

    #[inline(always)]
    fn end_line(&self) -> Step {
        let is_blank = self.line.length() == 0;
        let step = match self.phase() {
            Phase::START_LINE => return Step::StartLine,
            Phase::HEADERS if is_blank => Step::HeadEnded,
            Phase::HEADERS => return self.read_header(),
            Phase::CHUNK_SIZE => {
                let Some(size) = self.line.chunk_size() else { return Step::Malformed };
                self.left.set(size);
                self.enter(if size == 0 { Phase::TRAILERS } else { Phase::CHUNK });
                Step::Advanced
            }
            Phase::CHUNK_END if is_blank => {
                self.enter(Phase::CHUNK_SIZE);
                Step::Advanced
            }
            Phase::TRAILERS if is_blank => {
                self.enter(Phase::START_LINE);
                Step::MessageEnded
            }
            Phase::TRAILERS => Step::Advanced,
            _ => Step::Malformed,
        };
        self.line.clear();
        step
    }

    #[inline(always)]
    fn read_header(&self) -> Step {
        let line = &self.line;
        let framing = if line.starts_like(b"content-length:") {
            let Some(length) = line.decimal(15) else { return Step::Malformed };
            self.left.set(length);
            framing::LENGTH
        } else if line.starts_like(b"transfer-encoding:") {
            if !line.is_like(b"transfer-encoding: chunked") {
                return Step::Malformed;
            }
            framing::CHUNKED
        } else if line.byte(0) <= b' ' {
            // A folded line may belong to either of those.
            return Step::Malformed;
        } else {
            return Step::Header;
        };
        let is_first = self.framing.get() == framing::UNSTATED;
        self.framing.set(framing);
        if is_first { Step::Header } else { Step::Malformed }
    }
}
