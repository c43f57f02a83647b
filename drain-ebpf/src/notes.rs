//! What the gate's filters know of one connection. Pure, so that it is tested outside the kernel too.

use crate::{
    line::Payload,
    message::{Phase, Reader, Step},
};

/// A client that pipelines more requests than this is of unknown kind.
const MOST_UNANSWERED: u32 = u64::BITS;

const NAME: [u8; 11] = *b"Connection:";
const VALUE: [u8; 5] = *b"close";

/// A header line without its line ending, by sequence number.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub seq: u32,
    /// 0 for no line.
    pub length: u32,
}

impl Span {
    const NONE: Self = Self { seq: 0, length: 0 };
    pub const LONGEST: u32 = 48;

    /// The byte at `index` of a `Connection: close` that is as long as this line.
    #[inline(always)]
    pub fn closing_byte(self, index: u32) -> u8 {
        let in_value = index.wrapping_add(VALUE.len() as u32).wrapping_sub(self.length);
        *NAME.get(index as usize).or(VALUE.get(in_value as usize)).unwrap_or(&b' ')
    }
}

/// What a response says in its `Connection` header.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Persistence(u8);

impl Persistence {
    const UNSTATED: Self = Self(0);
    const KEEP_ALIVE: Self = Self(1);
    const CLOSE: Self = Self(2);
    const OTHER: Self = Self(3);
}

/// The value of `drain_notes`, which is kept with each socket of a gated pod.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Notes {
    pub requests: Reader,
    pub responses: Reader,
    /// Where this connection's requests are counted.
    pub netns_cookie: u64,
    pub source: u64,
    /// A bit for each of the last requests, which is set for a HEAD.
    heads: u64,
    /// The requests that have begun, and the final responses that have ended.
    pub asked: u32,
    pub answered: u32,
    /// The line of this segment that could say `close`.
    candidate: Span,
    /// The line that says `close` on the wire, until the peer has acknowledged it.
    pub rewritten: Span,
    /// The first byte of this segment that was never sent before.
    fresh_from: u32,
    status: u16,
    /// 0 for a connection that is not HTTP/1, or that could not be followed from its first byte.
    pub is_http: u8,
    /// Whether a final head has ended in this segment, and `candidate` may be overwritten.
    may_rewrite: u8,
    is_version_1_1: u8,
    persistence: Persistence,
    /// Whether the last response had no line that could be overwritten.
    pub lacks_line: u8,
    pub was_told: u8,
    padding: [u8; 4],
}

/// How far an HTTP/1 connection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Every request is answered.
    Idle,
    /// A request is unfinished, or its response has not begun.
    Asking,
    Answering {
        is_open_ended: bool,
    },
}

impl Notes {
    pub const UNKNOWN: Self = Self {
        requests: Reader::NEW,
        responses: Reader::NEW,
        netns_cookie: 0,
        source: 0,
        heads: 0,
        asked: 0,
        answered: 0,
        candidate: Span::NONE,
        rewritten: Span::NONE,
        fresh_from: 0,
        status: 0,
        is_http: 0,
        may_rewrite: 0,
        is_version_1_1: 0,
        persistence: Persistence::UNSTATED,
        lacks_line: 0,
        was_told: 0,
        padding: [0; 4],
    };

    /// For an inbound connection that has carried nothing yet.
    #[inline(always)]
    pub fn begin(&mut self, first_received: u32, first_sent: u32) {
        (self.requests.first, self.requests.next) = (first_received, first_received);
        (self.responses.first, self.responses.next) = (first_sent, first_sent);
        self.is_http = 1;
    }

    /// Takes one step in a segment from the peer, and says whether there may be another.
    #[inline(always)]
    pub fn read_request(&mut self, payload: &impl Payload) -> bool {
        match self.requests.step(payload) {
            Step::Exhausted => return false,
            Step::Advanced | Step::MessageEnded => {}
            Step::StartLine => return self.begin_request() || self.give_up(),
            Step::Header => self.requests.clear_line(),
            Step::HeadEnded => drop(self.requests.begin_body(Phase::START_LINE)),
            Step::Malformed => return self.give_up(),
        }
        true
    }

    /// To be called for each of the pod's segments, before its steps. Says whether to take any.
    #[inline(always)]
    pub fn begin_segment(&mut self, seq: u32, ack: u32) -> bool {
        (self.fresh_from, self.candidate, self.may_rewrite) = (self.responses.next, Span::NONE, 0);
        // The peer's FIN takes one number.
        let has_missed =
            is_after(seq, self.responses.next) || is_after(ack, self.requests.next.wrapping_add(1));
        !has_missed || self.give_up()
    }

    /// Takes one step in a segment from the pod, and says whether there may be another.
    #[inline(always)]
    pub fn read_response(&mut self, payload: &impl Payload) -> bool {
        match self.responses.step(payload) {
            Step::Exhausted => return false,
            Step::Advanced => {}
            Step::StartLine => return self.begin_response() || self.give_up(),
            Step::Header => self.read_response_header(),
            Step::HeadEnded => self.end_response_head(),
            Step::MessageEnded => self.answered = self.answered.wrapping_add(1),
            Step::Malformed => return self.give_up(),
        }
        true
    }

    /// After a segment's steps: its line that can tell the client to close, beyond any doubt.
    #[inline(always)]
    pub fn line_to_rewrite(&self, ack: u32) -> Option<Span> {
        let is_certain = self.is_http != 0 && self.may_rewrite != 0 && ack == self.requests.next;
        (is_certain && self.rewritten.length == 0).then_some(self.candidate)
    }

    /// `None` unless the notes account for the bytes that the kernel has received and delivered.
    pub fn stage(&self, bytes_received: u64, bytes_acked: u64) -> Option<Stage> {
        let has_read = |reader: &Reader, bytes: u64| {
            !is_after(reader.first.wrapping_add(bytes as u32), reader.next)
        };
        let Self { requests, responses, .. } = self;
        if self.is_http == 0
            || !has_read(requests, bytes_received)
            || !has_read(responses, bytes_acked)
        {
            return None;
        }
        let is_answering = responses.phase != Phase::START_LINE && self.status >= 200;
        if requests.phase != Phase::START_LINE {
            Some(Stage::Asking)
        } else if is_answering {
            Some(Stage::Answering { is_open_ended: responses.is_open_ended() })
        } else if self.asked != self.answered {
            Some(Stage::Asking)
        } else {
            // An unfinished first line may yet turn out to be anything.
            (requests.is_between_messages() && responses.is_between_messages())
                .then_some(Stage::Idle)
        }
    }

    /// Whether a close now cuts an exchange, if all that was written ends at `written`. Bytes that
    /// have not been sent yet may finish it.
    #[inline(always)]
    pub fn is_cut_at(&self, written: u32) -> bool {
        self.asked != self.answered
            && self.responses.phase != Phase::UNTIL_CLOSE
            && self.responses.next == written
    }

    /// Gives `false`, as a step does when there is no other.
    #[inline(always)]
    pub fn give_up(&mut self) -> bool {
        self.is_http = 0;
        false
    }

    #[inline(always)]
    fn begin_request(&mut self) -> bool {
        self.requests.clear_line();
        let line = &self.requests.line;
        // Old clients end a body with a blank line, and a balancer may name the client first.
        if line.length == 0 || (self.asked == 0 && line.starts_with(b"PROXY ")) {
            return true;
        }
        let is_head = line.starts_with(b"HEAD ");
        // CONNECT begins a tunnel, and PRI begins HTTP/2.
        let is_method = is_head
            || line.starts_with(b"GET ")
            || line.starts_with(b"POST ")
            || line.starts_with(b"PUT ")
            || line.starts_with(b"DELETE ")
            || line.starts_with(b"PATCH ")
            || line.starts_with(b"OPTIONS ");
        if !is_method || self.asked.wrapping_sub(self.answered) >= MOST_UNANSWERED {
            return false;
        }
        let place = self.asked % MOST_UNANSWERED;
        self.heads = self.heads & !(1 << place) | u64::from(is_head) << place;
        self.asked = self.asked.wrapping_add(1);
        self.requests.begin_head();
        true
    }

    #[inline(always)]
    fn begin_response(&mut self) -> bool {
        self.responses.clear_line();
        let line = &self.responses.line;
        let is_version_1_1 = line.starts_with(b"HTTP/1.1 ");
        let digit = |index| u16::from(line.byte(index).wrapping_sub(b'0'));
        let (hundreds, tens, ones) = (digit(9), digit(10), digit(11));
        let status = 100 * hundreds + 10 * tens + ones;
        let is_status = (is_version_1_1 || line.starts_with(b"HTTP/1.0 "))
            && (tens < 10 && ones < 10 && matches!(status, 100..=999));
        // After a 101 the connection speaks something else.
        if !is_status || status == 101 || self.asked == self.answered {
            return false;
        }
        (self.status, self.is_version_1_1) = (status, is_version_1_1.into());
        (self.persistence, self.candidate, self.may_rewrite) =
            (Persistence::UNSTATED, Span::NONE, 0);
        self.lacks_line = 1;
        self.responses.begin_head();
        true
    }

    #[inline(always)]
    fn read_response_header(&mut self) {
        let line = &self.responses.line;
        let seq = self.responses.next.wrapping_sub(line.taken).wrapping_sub(1);
        let fits =
            (NAME.len() + VALUE.len()..=Span::LONGEST as usize).contains(&(line.length as usize));
        let is_first = self.persistence == Persistence::UNSTATED;
        let is_chosen = if line.starts_like(b"connection:") {
            let keeps_alive =
                line.is_like(b"connection: keep-alive") || line.is_like(b"connection:keep-alive");
            self.persistence = if line.is_like(b"connection: close") {
                Persistence::CLOSE
            } else if keeps_alive && is_first {
                Persistence::KEEP_ALIVE
            } else {
                Persistence::OTHER
            };
            true
        } else {
            is_first && fits && line.starts_like(b"date:")
        };
        if is_chosen {
            // The peer may have what was sent before, and must never get a mixture.
            let is_fresh = !is_after(self.fresh_from, seq);
            self.candidate = if is_fresh { Span { seq, length: line.length } } else { Span::NONE };
            self.lacks_line = (self.persistence == Persistence::OTHER).into();
        }
        self.responses.clear_line();
    }

    #[inline(always)]
    fn end_response_head(&mut self) {
        if self.status < 200 {
            return self.responses.skip_body();
        }
        // A client that is told to close abandons the requests that it has sent meanwhile.
        let is_only_request =
            self.asked.wrapping_sub(self.answered) == 1 && self.requests.is_between_messages();
        let stays_open =
            matches!(self.persistence, Persistence::UNSTATED | Persistence::KEEP_ALIVE);
        let has_line = self.is_version_1_1 != 0 && stays_open && self.candidate.length != 0;
        self.may_rewrite = (is_only_request && has_line).into();

        let is_to_head = self.heads >> (self.answered % MOST_UNANSWERED) & 1 != 0;
        let is_bare = is_to_head || matches!(self.status, 204 | 304);
        if is_bare || !self.responses.begin_body(Phase::UNTIL_CLOSE) {
            self.responses.skip_body();
            self.answered = self.answered.wrapping_add(1);
        }
    }
}

/// Compares sequence numbers, which wrap.
#[inline(always)]
pub fn is_after(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() > 0
}
