//! How far one HTTP/2 connection has come, and whether a GOAWAY may go into it.

use zerocopy::{FromBytes, IntoBytes};

use super::{
    frame::Kind,
    goaway::Goaway,
    library::Library,
    reader::{Phase, Reader, Step},
    streams::{OpenStreams, Streams},
    v1::Http2StateV1,
};
use crate::{
    endings::Read, heard::Protocol, http1::Received, is_after, payload::Payload, shared::Shared,
};

/// A younger connection is not told. Its client may have just been told, and sent here again by a
/// balancer that has not heard yet.
pub const LEAST_AGE_NS: u64 = 1_000_000_000;

/// It is kept with each socket of a gated pod whose first bytes may be HTTP/2.
///
/// The two directions may be read on two CPUs at once. Each changes only its own fields, under its
/// reader's lock.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Http2State {
    client: Reader,
    server: Reader,
    /// Where this connection's streams are counted.
    pub netns_cookie: Shared<u64>,
    pub source: Shared<u64>,
    pub began_ns: Shared<u64>,
    /// When the client opened its newest stream.
    opened_ns: Shared<u64>,
    goaway: Goaway,
    /// The position at which the server's last frame of a response ends. A ping is none.
    responses_end: Shared<u64>,
    streams: Streams,
    /// The newest stream that was answered, and whose request was never read.
    newest_missed: Shared<u32>,
}

/// What must become of a segment from the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passage {
    Unchanged,
    /// The byte at this offset is the type of the client's GOAWAY, and becomes `HIDDEN_KIND`.
    Hide(u32),
    /// It could not be read, and may have that GOAWAY. TCP sends it again.
    Drop,
}

/// What has become of a segment from the pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    Passed,
    /// It answers a stream that was never seen to arrive.
    ShowedAnArrival,
    /// Another CPU has the connection, and may be inserting the GOAWAY in front of these very
    /// bytes. TCP sends them again.
    MustBeDropped,
}

// The kernel puts 72 bytes in front of a socket's value, and rounds the sum up to a power of two.
const _: () = assert!(size_of::<Http2State>() <= 512 - 72);

impl Http2State {
    /// For a state that has not begun. The readers come last, and read nothing until then.
    #[inline(always)]
    pub fn take_over(&self, old: &Http2StateV1) {
        self.netns_cookie.set(old.netns_cookie.get());
        self.source.set(old.source.get());
        self.began_ns.set(old.began_ns.get());
        self.goaway.take_over(old);
        self.responses_end.set(old.responses_end.get());
        self.streams.take_over(&old.streams);
        self.newest_missed.set(old.newest_missed.get());
        self.client.has_preface.set(old.has_preface.get());
        if old.fails_calls_at_goaway.get() {
            self.spare();
        }
        self.client.take_over(&old.client);
        self.server.take_over(&old.server);
    }

    /// With the sequence number of the client's first byte, and the length of any PROXY header that
    /// begins there. A second call changes nothing.
    #[inline(always)]
    pub fn begin_client(&self, first: u32, proxy_header: u32) {
        self.client.begin(first, proxy_header, Phase::PREFACE);
    }

    /// Notes where the server's bytes begin. The server may speak first.
    #[inline(always)]
    pub fn begin_server(&self, first: u32) {
        self.server.begin(first, 0, Phase::SETTINGS);
    }

    #[inline(always)]
    pub fn first_received(&self) -> u32 {
        self.client.first()
    }

    /// Takes a segment from the peer. `read` must call [`Self::read_client`] until that is done.
    ///
    /// A segment that finds another being read is left unread, which [`Self::streams`] then notices.
    #[inline(always)]
    pub fn receive(&self, read: impl FnOnce()) -> Option<Received> {
        self.client.lock.with(|| {
            let (newest, was_lost) = (self.streams.newest(), self.client.phase() == Phase::LOST);
            read();
            if let Some(kind_at) = self.client.unfinished_goaway() {
                self.goaway.note_answer(kind_at);
            }
            if self.streams.newest() != newest {
                return Some(Received::Call);
            }
            (!was_lost && self.client.phase() == Phase::LOST).then_some(Received::Other)
        })?
    }

    /// Takes one step in a segment from the peer, and says whether there may be another.
    #[inline(always)]
    pub fn read_client(&self, payload: &impl Payload) -> bool {
        self.read_client_with(payload, |stream, is_reset| self.note_stream(stream, is_reset))
    }

    /// `note` must call [`Self::note_stream`]. A program does that in a function of its own.
    #[inline(always)]
    pub fn read_client_with(&self, payload: &impl Payload, note: impl FnOnce(u32, bool)) -> bool {
        match self.client.step(payload) {
            Step::Exhausted => return false,
            Step::Frame(frame) if matches!(frame.kind, Kind::HEADERS | Kind::RST_STREAM) => {
                note(frame.stream, frame.kind == Kind::RST_STREAM);
            }
            Step::Frame(frame) if frame.kind == Kind::GOAWAY => {
                self.client.graceful_goaway().inspect(|&at| self.goaway.note_answer(at));
            }
            Step::Advanced | Step::Frame(_) => {}
        }
        true
    }

    /// For a segment that [`Self::receive`] has had. `was_busy` says that it was left unread, and
    /// `expected` gives the sequence number that the socket awaits.
    #[inline(always)]
    pub fn passage(
        &self,
        seq: u32,
        length: u32,
        was_busy: bool,
        expected: impl FnOnce() -> u32,
    ) -> Passage {
        let has_unread = is_after(seq.wrapping_add(length), self.client.next());
        // Any other would be no more readable when it came again.
        let is_worth_repeating = was_busy || (has_unread && is_after(seq, expected()));
        if is_worth_repeating && self.may_be_answered() && self.goaway.drops_for_answer() {
            return Passage::Drop;
        }
        if has_unread {
            self.goaway.has_missed_frames.set(true);
        }
        self.goaway.answer_in(seq, length).map_or(Passage::Unchanged, Passage::Hide)
    }

    /// For the client's HEADERS or RST_STREAM.
    #[inline(always)]
    pub fn note_stream(&self, stream: u32, is_reset: bool) {
        if is_reset { self.streams.answer(stream, true) } else { self.streams.open(stream) }
    }

    /// Takes a segment from the pod, which uses up `numbers` sequence numbers: a FIN is one.
    ///
    /// `offer` is called if a GOAWAY could go in front of it, and asks [`Self::take_turn`]. Then
    /// `read` must call [`Self::read_server`] until that is done.
    #[inline(always)]
    pub fn send(&self, seq: u32, numbers: u32, offer: impl FnOnce(), read: impl FnOnce()) -> Sent {
        let sent = self.server.lock.with(|| {
            let (next, newest_missed) = (self.server.next(), self.newest_missed.get());
            if seq == next && self.awaits_goaway() && self.server.is_between_frames() {
                offer();
            }
            if numbers > 0 && is_after(seq, next) {
                self.server.give_up();
            } else if numbers > 0 {
                read();
            }
            if self.newest_missed.get() == newest_missed {
                Sent::Passed
            } else {
                Sent::ShowedAnArrival
            }
        });
        sent.unwrap_or(if numbers > 0 { Sent::MustBeDropped } else { Sent::Passed })
    }

    /// Takes one step in a segment from the pod, and says whether there may be another.
    #[inline(always)]
    pub fn read_server(&self, payload: &impl Payload) -> bool {
        let frame = match self.server.step(payload) {
            Step::Exhausted => return false,
            Step::Advanced => return true,
            Step::Frame(frame) => frame,
        };
        match frame.kind {
            Kind::DATA | Kind::HEADERS | Kind::CONTINUATION => {
                self.responses_end.set(self.server.end_of_frame());
            }
            Kind::GOAWAY => self.streams.refuse_after(frame.stream),
            // The server's own streams are not followed.
            Kind::PUSH_PROMISE => self.streams.give_up(),
            _ => {}
        }
        if frame.kind == Kind::HEADERS || frame.ends_stream() {
            self.streams.answer(frame.stream, frame.ends_stream());
            let is_missed = frame.stream > self.streams.newest().max(self.newest_missed.get());
            if is_missed && frame.stream % 2 == 1 {
                self.newest_missed.set(frame.stream);
            }
        }
        true
    }

    /// Says whether to insert the GOAWAY now. `bytes_sent` is all that the socket has sent so far,
    /// which shows that no byte has gone out unread.
    #[inline(always)]
    pub fn take_turn(&self, bytes_sent: u64, bytes_received: u64, now_ns: u64) -> bool {
        if self.client.position() < bytes_received {
            self.goaway.has_missed_frames.set(true);
        }
        now_ns >= self.began_ns.get() + LEAST_AGE_NS
            && self.server.position() == bytes_sent
            && self.bears_goaway()
            && self.goaway.take_turn(now_ns)
    }

    /// Whether no call is known to come to harm by a GOAWAY.
    #[inline(always)]
    pub fn bears_goaway(&self) -> bool {
        let would_be_heard = self.goaway.has_missed_frames.get() && self.may_be_answered();
        !matches!(self.client.library(), Library::DROPS_CALLS | Library::PYTHON_H2)
            && self.server.library() != Library::PYTHON_H2
            && !would_be_heard
    }

    /// Whether the client may answer a GOAWAY, and the server may mind that.
    #[inline(always)]
    fn may_be_answered(&self) -> bool {
        self.client.library() == Library::MAYBE_NODE && self.server.library() != Library::GO_SERVER
    }

    /// For a client that is known to drop its calls at a GOAWAY.
    #[inline(always)]
    pub fn spare(&self) {
        self.client.set_library(Library::DROPS_CALLS);
    }

    /// For a segment that acknowledges the GOAWAY. Says whether it is the first.
    #[inline(always)]
    pub fn note_told(&self, now_ns: u64) -> bool {
        self.client.lock.with(|| self.goaway.note_told(now_ns)) == Some(true)
    }

    #[inline(always)]
    pub fn note_arrival(&self, now_ns: u64) {
        self.opened_ns.set(now_ns);
        if self.was_told() {
            self.goaway.note_late_stream(now_ns);
        }
    }

    /// Exact for the newest stream. The others are taken to have come at even intervals.
    pub fn opened_ns(&self, stream: u32) -> u64 {
        let (began_ns, newest) = (self.began_ns.get(), self.streams.newest());
        let span_ns = self.opened_ns.get().saturating_sub(began_ns);
        began_ns + span_ns
            - span_ns / u64::from(newest / 2).max(1) * u64::from(newest.saturating_sub(stream) / 2)
    }

    /// For a connection that the client closes: the calls that it has dropped at the GOAWAY.
    #[inline(always)]
    pub fn calls_dropped(&self, now_ns: u64) -> u32 {
        let are_known = self.knows_streams(0) && !self.goaway.has_missed_frames.get();
        if are_known && self.goaway.is_recent(now_ns) { self.streams.count() } else { 0 }
    }

    /// For a segment with more frames than a program may read.
    #[inline(always)]
    pub fn give_up(&self) {
        self.client.give_up();
        self.server.give_up();
    }

    /// Whether the client began with the preface.
    #[inline(always)]
    pub fn is_http2(&self) -> bool {
        self.client.has_preface.get()
    }

    /// Whether it has had no GOAWAY, and can still get one.
    #[inline(always)]
    pub fn awaits_goaway(&self) -> bool {
        self.is_http2()
            && self.server.phase() != Phase::LOST
            && !self.streams.has_refusals()
            && !self.was_told()
    }

    #[inline(always)]
    pub fn was_told(&self) -> bool {
        self.goaway.was_told()
    }

    pub fn has_ignored_goaway(&self) -> bool {
        self.goaway.was_ignored()
    }

    pub fn newest_stream(&self) -> u32 {
        self.streams.newest()
    }

    /// `None` unless this accounts for the bytes that the kernel has received and delivered.
    pub fn streams(&self, bytes_received: u64, bytes_acked: u64) -> Option<OpenStreams> {
        // An unfinished header may be that of a new stream.
        let is_known = self.knows_streams(bytes_received)
            && self.server.position() >= bytes_acked
            && !self.client.is_in_header();
        is_known.then(|| self.streams.summary())
    }

    /// Whether a stream's last frame has begun, and not all of it has been sent.
    pub fn is_in_response(&self) -> bool {
        self.responses_end.get() > self.server.position()
            || self.server.phase() == Phase::CONTINUATION
    }

    pub fn is_acknowledged(&self, bytes_acked: u64) -> bool {
        bytes_acked >= self.responses_end.get()
    }

    /// What is known of the connection, for a close after all that was written ends at `written`.
    /// `None` unless it is HTTP/2.
    #[inline(always)]
    pub fn read_at(&self, written: u32, bytes_received: u64) -> Option<Read> {
        let (protocol, cut) = (Protocol::Http2, self.streams.count());
        // Bytes that have not been sent yet may finish the calls.
        if self.knows_streams(bytes_received) && (cut == 0 || self.server.next() == written) {
            return Some(Read::Requests { protocol, cut });
        }
        self.is_http2().then_some(Read::Unreadable(protocol))
    }

    #[inline(always)]
    fn knows_streams(&self, bytes_received: u64) -> bool {
        self.is_http2()
            && !self.streams.is_lost()
            && self.client.phase() != Phase::LOST
            && self.server.phase() != Phase::LOST
            && self.client.position() >= bytes_received
    }
}
