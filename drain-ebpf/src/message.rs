//! Follows the HTTP/1 messages that go one way on a connection, by RFC 9112's rules for their length.

use crate::line::{Line, Payload};

/// Where in a message the next byte belongs. Not an enum, because its bytes come from the kernel.
#[repr(transparent)]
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

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Framing(u8);

impl Framing {
    const UNSTATED: Self = Self(0);
    const LENGTH: Self = Self(1);
    const CHUNKED: Self = Self(2);
}

/// What one step has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The segment has no more that can be read.
    Exhausted,
    Advanced,
    /// The caller says `begin_head` if it accepts the line.
    StartLine,
    Header,
    /// The caller says `begin_body` or `skip_body`.
    HeadEnded,
    MessageEnded,
    /// This is not HTTP/1, or its length is in doubt.
    Malformed,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Reader {
    pub line: Line,
    /// Of the body, or of the chunk.
    left: u64,
    /// The sequence number of the connection's first byte in this direction.
    pub first: u32,
    /// That of the first byte that has not been read.
    pub next: u32,
    /// Set while a CPU is reading.
    pub lock: u32,
    pub phase: Phase,
    framing: Framing,
    padding: [u8; 2],
}

impl Reader {
    pub const NEW: Self = Self {
        line: Line::EMPTY,
        left: 0,
        first: 0,
        next: 0,
        lock: 0,
        phase: Phase::START_LINE,
        framing: Framing::UNSTATED,
        padding: [0; 2],
    };

    #[inline(always)]
    pub fn is_between_messages(&self) -> bool {
        self.phase == Phase::START_LINE && self.line.taken == 0
    }

    /// Whether the body's end was not announced.
    pub fn is_open_ended(&self) -> bool {
        !matches!(self.phase, Phase::START_LINE | Phase::HEADERS | Phase::BODY)
    }

    /// Reads one line, or one run of a body.
    #[inline(always)]
    pub fn step(&mut self, payload: &impl Payload) -> Step {
        let offset = self.next.wrapping_sub(payload.seq()).cast_signed();
        if offset >= payload.length().cast_signed() {
            return Step::Exhausted;
        }
        if matches!(self.phase, Phase::BODY | Phase::CHUNK | Phase::UNTIL_CLOSE) {
            return self.skip(offset, payload.length());
        }
        if offset < 0 {
            return Step::Exhausted;
        }
        let Some((taken, is_complete)) = self.line.take(payload, offset.cast_unsigned()) else {
            return Step::Malformed;
        };
        self.next = self.next.wrapping_add(taken);
        if is_complete { self.end_line() } else { Step::Advanced }
    }

    /// To be called when the caller has looked at a step's line.
    #[inline(always)]
    pub fn clear_line(&mut self) {
        self.line.taken = 0;
    }

    #[inline(always)]
    pub fn begin_head(&mut self) {
        (self.phase, self.framing) = (Phase::HEADERS, Framing::UNSTATED);
    }

    /// Says whether there is a body. `unstated` is the phase for a head that gave no length.
    #[inline(always)]
    pub fn begin_body(&mut self, unstated: Phase) -> bool {
        self.phase = match self.framing {
            Framing::LENGTH if self.left == 0 => Phase::START_LINE,
            Framing::LENGTH => Phase::BODY,
            Framing::CHUNKED => Phase::CHUNK_SIZE,
            _ => unstated,
        };
        self.phase != Phase::START_LINE
    }

    #[inline(always)]
    pub fn skip_body(&mut self) {
        self.phase = Phase::START_LINE;
    }

    /// A body is not looked at, so its segments may come in any order.
    #[inline(always)]
    fn skip(&mut self, offset: i32, length: u32) -> Step {
        let reach = u64::from(length.wrapping_sub(offset.cast_unsigned()));
        if self.phase == Phase::UNTIL_CLOSE {
            self.next = self.next.wrapping_add(reach as u32);
            return Step::Exhausted;
        }
        if reach > self.left + u64::from(length) {
            return Step::Exhausted;
        }
        let skipped = reach.min(self.left);
        self.next = self.next.wrapping_add(skipped as u32);
        self.left -= skipped;
        if self.left > 0 {
            Step::Exhausted
        } else if self.phase == Phase::CHUNK {
            self.phase = Phase::CHUNK_END;
            Step::Advanced
        } else {
            self.phase = Phase::START_LINE;
            Step::MessageEnded
        }
    }

    #[inline(always)]
    fn end_line(&mut self) -> Step {
        let is_blank = self.line.length == 0;
        let step = match self.phase {
            Phase::START_LINE => return Step::StartLine,
            Phase::HEADERS if is_blank => Step::HeadEnded,
            Phase::HEADERS => return self.read_header(),
            Phase::CHUNK_SIZE => {
                let Some(size) = self.line.chunk_size() else { return Step::Malformed };
                self.left = size;
                self.phase = if size == 0 { Phase::TRAILERS } else { Phase::CHUNK };
                Step::Advanced
            }
            Phase::CHUNK_END if is_blank => {
                self.phase = Phase::CHUNK_SIZE;
                Step::Advanced
            }
            Phase::TRAILERS if is_blank => {
                self.phase = Phase::START_LINE;
                Step::MessageEnded
            }
            Phase::TRAILERS => Step::Advanced,
            _ => Step::Malformed,
        };
        self.clear_line();
        step
    }

    #[inline(always)]
    fn read_header(&mut self) -> Step {
        let line = &self.line;
        let framing = if line.starts_like(b"content-length:") {
            let Some(length) = line.decimal(15) else { return Step::Malformed };
            self.left = length;
            Framing::LENGTH
        } else if line.starts_like(b"transfer-encoding:") {
            if !line.is_like(b"transfer-encoding: chunked") {
                return Step::Malformed;
            }
            Framing::CHUNKED
        } else if line.byte(0) <= b' ' {
            // A folded line may belong to either of those.
            return Step::Malformed;
        } else {
            return Step::Header;
        };
        let is_first = self.framing == Framing::UNSTATED;
        self.framing = framing;
        if is_first { Step::Header } else { Step::Malformed }
    }
}
