//! How far one HTTP/1 connection has come.

use zerocopy::{FromBytes, IntoBytes};

use super::{
    monitoring::{self, ScrapePath},
    patch::{Chance, Patch, SharedPatch},
    reader::{Phase, Reader, Step},
};
use crate::{
    endings::Read,
    heard::Protocol,
    is_after,
    payload::Payload,
    shared::{Flag, Shared},
    shift::MOST_BEFORE,
};

/// A client that pipelines more requests than this is of unknown kind.
const MOST_UNANSWERED: u32 = u64::BITS;

/// A connection is spared for eight ticks of 134 ms.
const TICK_BITS: u32 = 27;
const SPARED_TICKS: u8 = 8;

/// What a response says in its `Connection` header.
mod persistence {
    pub const UNSTATED: u8 = 0;
    pub const KEEP_ALIVE: u8 = 1;
    pub const CLOSE: u8 = 2;
    pub const OTHER: u8 = 3;
}

/// What has come of telling the client to close. Each direction only ever raises it.
mod told {
    pub const NOT_YET: u8 = 0;
    pub const SENT: u8 = 1;
    pub const IGNORED: u8 = 2;
}

/// It is kept with each socket of a gated pod. The default is a connection of unknown kind.
///
/// The two directions may be read on two CPUs at once. Each changes only its own fields, under its
/// reader's lock, and either may give up.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Http1State {
    requests: Reader,
    responses: Reader,
    /// Where this connection's requests are counted. Both are 0 until it has begun.
    pub netns_cookie: Shared<u64>,
    pub source: Shared<u64>,
    /// A bit for each of the last requests, which is set for a HEAD.
    heads: Shared<u64>,
    asked: Shared<u32>,
    answered: Shared<u32>,
    /// The line of this segment that could say `close`, or else the place for one.
    candidate: SharedPatch,
    /// The line that says `close` on the wire, until the peer has acknowledged it.
    patch: SharedPatch,
    /// The first byte of this segment that was never sent before.
    fresh_from: Shared<u32>,
    status: Shared<u16>,
    is_http: Flag,
    /// Whether a final head has ended in this segment, and `candidate` may be used.
    may_patch: Flag,
    is_version_1_1: Flag,
    persistence: Shared<u8>,
    lacks_line: Flag,
    told: Shared<u8>,
    /// The requests that were scrapes or health checks. It wraps.
    monitored: Shared<u8>,
    /// The responses that have had a line which could say `close`, up to 2.
    chances: Shared<u8>,
    is_monitor: Flag,
    /// The tick until which it is not told to close, or 0 if it was never spared.
    spared_until: Shared<u8>,
}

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

/// What a segment from the peer has begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Received {
    /// A client's, or one whose head has not yet shown otherwise.
    Request,
    /// Nothing but scrapes and health checks.
    Monitoring,
    /// Something that is not HTTP/1, or not yet.
    Other,
    /// A stream of HTTP/2.
    Call,
}

impl Http1State {
    /// For an inbound connection that has carried nothing yet.
    #[inline(always)]
    pub fn begin(&self, first_received: u32, first_sent: u32) {
        self.requests.begin(first_received);
        self.responses.begin(first_sent);
        self.is_http.set(true);
    }

    #[inline(always)]
    pub fn began_at(&self, first_received: u32, first_sent: u32) -> bool {
        self.requests.first.get() == first_received && self.responses.first.get() == first_sent
    }

    /// Takes a segment from the peer. `read` must call [`Self::read_request`] until that is done.
    ///
    /// A segment that finds another being read is left unread, which [`Self::stage`] then notices.
    #[inline(always)]
    pub fn receive(&self, read: impl FnOnce()) -> Option<Received> {
        if !self.is_http() {
            return None;
        }
        self.requests.lock.with(|| {
            let (asked, monitored) = (self.asked(), self.monitored.get());
            let was_silent = self.is_silent();
            read();
            let begun = self.asked().wrapping_sub(asked);
            if begun > 0 && self.was_sent_close() {
                self.told.set(told::IGNORED);
            }
            let received = if begun > self.monitored.get().wrapping_sub(monitored).into() {
                Received::Request
            } else if !self.is_http() || (was_silent && begun == 0 && !self.is_silent()) {
                Received::Other
            } else if begun > 0 {
                Received::Monitoring
            } else {
                return None;
            };
            self.is_monitor
                .set(received == Received::Monitoring && (asked == 0 || self.is_monitor()));
            Some(received)
        })?
    }

    /// Comes before the steps in a segment from the peer. `length` gives that of its PROXY header.
    #[inline(always)]
    pub fn skip_proxy_header(&self, seq: u32, length: impl FnOnce() -> u32) {
        let first = self.requests.first.get();
        if self.asked() == 0 && seq == first && self.requests.next.get() == first {
            self.requests.next.advance(length());
        }
    }

    /// Whether the client has sent nothing, or only a PROXY header.
    #[inline(always)]
    pub fn is_silent(&self) -> bool {
        self.is_http() && self.asked() == 0 && self.is_between_requests()
    }

    /// For a segment that is the first after a PROXY header: that header's length.
    #[inline(always)]
    pub fn proxy_header_before(&self, seq: u32) -> Option<u32> {
        let length = seq.wrapping_sub(self.requests.first.get());
        (self.is_silent() && seq == self.requests.next.get() && length != 0).then_some(length)
    }

    /// Takes one step in a segment from the peer, and says whether there may be another.
    #[inline(always)]
    pub fn read_request<'a>(
        &self,
        payload: &impl Payload,
        scrape_path: impl FnOnce() -> Option<&'a ScrapePath>,
    ) -> bool {
        match self.requests.step(payload) {
            Step::Exhausted => return false,
            Step::Advanced | Step::MessageEnded => {}
            Step::StartLine => return self.begin_request(scrape_path) || self.give_up(),
            Step::Header => self.read_request_header(),
            Step::HeadEnded => drop(self.requests.begin_body(Phase::START_LINE)),
            Step::Malformed => return self.give_up(),
        }
        self.requests.has_more(payload)
    }

    /// Takes a segment from the pod. `read` must call [`Self::read_response`] until that is done.
    /// Gives the segment's chance to tell the client to close, if it has one.
    #[inline(always)]
    pub fn send(&self, seq: u32, ack: u32, read: impl FnOnce()) -> Option<Chance> {
        if !self.is_http() {
            return None;
        }
        let chance = self.responses.lock.with(|| {
            if self.begin_segment(seq, ack) {
                read();
            }
            let count = |_: &Chance| self.chances.set(self.chances.get().min(1) + 1);
            self.chance(seq, ack).inspect(count)
        });
        if chance.is_none() {
            // The peer gets this segment as it is, so its retransmission must not be taken for new.
            self.give_up();
        }
        chance?
    }

    /// Comes before the steps in a segment from the pod, and says whether to take any.
    #[inline(always)]
    pub fn begin_segment(&self, seq: u32, ack: u32) -> bool {
        let next = self.responses.next.get();
        self.fresh_from.set(next);
        self.forget_candidate();
        // The peer's FIN takes one number.
        let has_missed =
            is_after(seq, next) || is_after(ack, self.requests.next.get().wrapping_add(1));
        !has_missed || self.give_up()
    }

    /// Takes one step in a segment from the pod, and says whether there may be another.
    #[inline(always)]
    pub fn read_response(&self, payload: &impl Payload) -> bool {
        match self.responses.step(payload) {
            Step::Exhausted => return false,
            Step::Advanced => {}
            Step::StartLine => return self.begin_response() || self.give_up(),
            Step::Header => self.read_response_header(),
            Step::HeadEnded => self.end_response_head(),
            Step::MessageEnded => self.answered.advance(1),
            Step::Malformed => return self.give_up(),
        }
        self.responses.has_more(payload)
    }

    /// After those steps: where the client can be told to close, beyond any doubt.
    #[inline(always)]
    fn chance(&self, seq: u32, ack: u32) -> Option<Chance> {
        let is_certain = self.is_http() && self.may_patch.get() && ack == self.requests.next.get();
        let line = Some(self.candidate.get()).filter(|_| is_certain && self.patch().length == 0)?;
        if line.length != Patch::PLACE {
            return Some(Chance::Overwrite(line));
        }
        // A connection can be shifted only once.
        let before = line.seq.wrapping_sub(seq);
        (before <= MOST_BEFORE && !self.was_sent_close()).then_some(Chance::Insert { before })
    }

    /// From now on the line says `close` in every segment that carries it, whatever the gate does.
    /// Says whether it is the connection's first.
    #[inline(always)]
    pub fn overwrite(&self, line: Patch) -> bool {
        self.patch.set(line);
        self.note_sent_close()
    }

    /// For a segment that acknowledges an inserted header. Says whether it is the first.
    #[inline(always)]
    pub fn note_told(&self) -> bool {
        !self.was_sent_close() && self.requests.lock.with(|| self.note_sent_close()) == Some(true)
    }

    #[inline(always)]
    fn note_sent_close(&self) -> bool {
        let is_first = !self.was_sent_close();
        if is_first {
            self.told.set(told::SENT);
        }
        is_first
    }

    /// Whether this is its first chance, so that it may have been made because its client was told
    /// to close another.
    #[inline(always)]
    pub(crate) fn is_new(&self) -> bool {
        self.chances.get() == 1
    }

    #[inline(always)]
    pub(crate) fn spare(&self, now_ns: u64) {
        self.spared_until.set(tick(now_ns).wrapping_add(SPARED_TICKS).max(1));
    }

    #[inline(always)]
    pub(crate) fn is_spared(&self, now_ns: u64) -> bool {
        let until = self.spared_until.get();
        until != 0 && (1..=SPARED_TICKS + 1).contains(&until.wrapping_sub(tick(now_ns)))
    }

    /// What must be changed in the pod's segments.
    #[inline(always)]
    pub fn patch(&self) -> Patch {
        self.patch.get()
    }

    /// Keeps a line from being found again when the sequence numbers have wrapped.
    #[inline(always)]
    pub fn forget_acknowledged(&self, oldest_unacked: u32) {
        let Patch { seq, length } = self.patch();
        if length != 0 && !is_after(seq.wrapping_add(length), oldest_unacked) {
            self.patch.set(Patch::NONE);
        }
    }

    /// `None` unless this accounts for the bytes that the kernel has received and delivered.
    pub fn stage(&self, bytes_received: u64, bytes_acked: u64) -> Option<Stage> {
        let Self { requests, responses, .. } = self;
        if !self.is_http() || !requests.has_read(bytes_received) || !responses.has_read(bytes_acked)
        {
            return None;
        }
        let is_answering = responses.phase() != Phase::START_LINE && self.status.get() >= 200;
        if requests.phase() != Phase::START_LINE {
            Some(Stage::Asking)
        } else if is_answering {
            Some(Stage::Answering { is_open_ended: responses.is_open_ended() })
        } else if self.unanswered() != 0 {
            Some(Stage::Asking)
        } else {
            // An unfinished first line may yet turn out to be anything, as may what follows a PROXY header.
            (self.asked() != 0 && requests.is_between_messages() && responses.is_between_messages())
                .then_some(Stage::Idle)
        }
    }

    /// Whether a close now cuts a client's exchange, if all that was written ends at `written`. Bytes that
    /// have not been sent yet may finish it.
    #[inline(always)]
    pub fn is_cut_at(&self, written: u32) -> bool {
        self.unanswered() != 0
            && !self.is_monitor()
            && self.responses.phase() != Phase::UNTIL_CLOSE
            && self.responses.next.get() == written
    }

    /// What is known of the connection, for a close after all that was written ends at `written`.
    #[inline(always)]
    pub fn read_at(&self, written: u32, bytes_received: u64) -> Read {
        let Self { responses, .. } = self;
        let is_answering = responses.phase() != Phase::START_LINE && self.status.get() >= 200;
        let is_stream = is_answering && responses.is_open_ended();
        let protocol = if is_stream { Protocol::Stream } else { Protocol::Http1 };
        let is_cut = self.is_cut_at(written);
        if !self.is_http() || !self.requests.has_read(bytes_received) {
            let has_begun = self.netns_cookie.get() != 0;
            if has_begun { Read::Unreadable(Protocol::Other) } else { Read::Nothing }
        } else if is_cut || self.unanswered() == 0 || self.is_monitor() {
            Read::Requests { protocol, cut: is_cut.into() }
        } else {
            Read::Unreadable(protocol)
        }
    }

    /// Gives `false`, as a step does when there is no other.
    #[inline(always)]
    pub fn give_up(&self) -> bool {
        self.is_http.set(false);
        false
    }

    /// Whether it is HTTP/1, and was followed from its first byte.
    #[inline(always)]
    pub fn is_http(&self) -> bool {
        self.is_http.get()
    }

    /// Whether it has gone over to another protocol, such as WebSocket.
    pub fn is_upgraded(&self) -> bool {
        !self.is_http() && self.status.get() == 101
    }

    /// Whether it has carried scrapes or health checks, and nothing else.
    #[inline(always)]
    pub fn is_monitor(&self) -> bool {
        self.is_monitor.get()
    }

    /// The requests that have begun.
    #[inline(always)]
    pub fn asked(&self) -> u32 {
        self.asked.get()
    }

    #[inline(always)]
    pub fn is_between_requests(&self) -> bool {
        self.requests.is_between_messages()
    }

    /// The final responses that have ended.
    #[inline(always)]
    pub fn answered(&self) -> u32 {
        self.answered.get()
    }

    /// Whether the last response had no line that could be overwritten.
    pub fn lacks_line(&self) -> bool {
        self.lacks_line.get()
    }

    /// Whether the last response could have said `close` only by an insertion.
    pub fn needs_insertion(&self) -> bool {
        // A head that has not ended may yet have a line, and a body that ends with a close needs none.
        self.status.get() >= 200
            && !matches!(self.responses.phase(), Phase::HEADERS | Phase::UNTIL_CLOSE)
            && self.lacks_line()
            && self.is_version_1_1.get()
            && self.persistence.get() == persistence::UNSTATED
    }

    #[inline(always)]
    pub fn was_sent_close(&self) -> bool {
        self.told.get() != told::NOT_YET
    }

    /// Whether the client has begun a request since it was told to close.
    pub fn has_ignored_close(&self) -> bool {
        self.told.get() == told::IGNORED
    }

    #[inline(always)]
    fn unanswered(&self) -> u32 {
        self.asked().wrapping_sub(self.answered())
    }

    #[inline(always)]
    fn forget_candidate(&self) {
        self.candidate.set(Patch::NONE);
        self.may_patch.set(false);
    }

    #[inline(always)]
    fn begin_request<'a>(&self, scrape_path: impl FnOnce() -> Option<&'a ScrapePath>) -> bool {
        let (line, asked) = (&self.requests.line, self.asked());
        line.clear();
        // Old clients end a body with a blank line.
        if line.length() == 0 {
            return true;
        }
        let (is_get, is_head) = (line.starts_with(b"GET "), line.starts_with(b"HEAD "));
        // CONNECT begins a tunnel, and PRI begins HTTP/2.
        let is_method = is_head
            || is_get
            || line.starts_with(b"POST ")
            || line.starts_with(b"PUT ")
            || line.starts_with(b"DELETE ")
            || line.starts_with(b"PATCH ")
            || line.starts_with(b"OPTIONS ");
        if !is_method || self.unanswered() >= MOST_UNANSWERED {
            return false;
        }
        let place = asked % MOST_UNANSWERED;
        self.heads.set(self.heads.get() & !(1 << place) | u64::from(is_head) << place);
        self.asked.advance(1);
        self.requests.begin_head();
        self.requests.may_be_monitoring.set(is_get);
        if is_get && monitoring::is_scrape(line, scrape_path) {
            self.note_monitoring();
        }
        true
    }

    #[inline(always)]
    fn read_request_header(&self) {
        let line = &self.requests.line;
        line.clear();
        if self.requests.may_be_monitoring.get() && monitoring::names_a_monitor(line) {
            self.note_monitoring();
        }
    }

    #[inline(always)]
    fn note_monitoring(&self) {
        self.requests.may_be_monitoring.set(false);
        self.monitored.set(self.monitored.get().wrapping_add(1));
    }

    #[inline(always)]
    fn begin_response(&self) -> bool {
        let line = &self.responses.line;
        line.clear();
        let is_version_1_1 = line.starts_with(b"HTTP/1.1 ");
        let digit = |index| u16::from(line.byte(index).wrapping_sub(b'0'));
        let (hundreds, tens, ones) = (digit(9), digit(10), digit(11));
        let status = 100 * hundreds + 10 * tens + ones;
        let is_status = (is_version_1_1 || line.starts_with(b"HTTP/1.0 "))
            && (tens < 10 && ones < 10 && matches!(status, 100..=999));
        // After a 101 the connection speaks something else.
        if !is_status || status == 101 || self.unanswered() == 0 {
            return false;
        }
        self.status.set(status);
        self.is_version_1_1.set(is_version_1_1);
        self.persistence.set(persistence::UNSTATED);
        self.may_patch.set(false);
        self.candidate.set(Patch { seq: self.responses.next.get(), length: Patch::PLACE });
        self.lacks_line.set(true);
        self.responses.begin_head();
        true
    }

    #[inline(always)]
    fn read_response_header(&self) {
        let line = &self.responses.line;
        let seq = self.responses.next.get().wrapping_sub(line.taken()).wrapping_sub(1);
        let is_first = self.persistence.get() == persistence::UNSTATED;
        let is_chosen = if line.starts_like(b"connection:") {
            let keeps_alive =
                line.is_like(b"connection: keep-alive") || line.is_like(b"connection:keep-alive");
            self.persistence.set(if line.is_like(b"connection: close") {
                persistence::CLOSE
            } else if keeps_alive && is_first {
                persistence::KEEP_ALIVE
            } else {
                persistence::OTHER
            });
            true
        } else {
            is_first && Patch::fits(line.length()) && line.starts_like(b"date:")
        };
        if is_chosen {
            // The peer may have what was sent before, and must never get a mixture.
            let is_fresh = !is_after(self.fresh_from.get(), seq);
            let whole_line = Patch { seq, length: line.length() };
            self.candidate.set(if is_fresh { whole_line } else { Patch::NONE });
            self.lacks_line.set(self.persistence.get() == persistence::OTHER);
        }
        line.clear();
    }

    #[inline(always)]
    fn end_response_head(&self) {
        let status = self.status.get();
        if status < 200 {
            return self.responses.skip_body();
        }
        // A client that is told to close abandons the requests that it has sent meanwhile.
        let is_only_request = self.unanswered() == 1 && self.is_between_requests();
        let stays_open =
            matches!(self.persistence.get(), persistence::UNSTATED | persistence::KEEP_ALIVE);
        let has_line = self.is_version_1_1.get() && stays_open && self.candidate.get().length != 0;
        // NTLM and Negotiate answer a challenge on the connection that it came on.
        let is_challenge = matches!(status, 401 | 407);
        self.may_patch.set(is_only_request && has_line && !is_challenge && !self.is_monitor());

        let is_to_head = self.heads.get() >> (self.answered() % MOST_UNANSWERED) & 1 != 0;
        let is_bare = is_to_head || matches!(status, 204 | 304);
        if is_bare || !self.responses.begin_body(Phase::UNTIL_CLOSE) {
            self.responses.skip_body();
            self.answered.advance(1);
        }
    }
}

/// It wraps.
#[inline(always)]
fn tick(at_ns: u64) -> u8 {
    (at_ns >> TICK_BITS) as u8
}
