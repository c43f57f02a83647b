//! What the gate knows of one connection whose bytes it can read.

use drain_api::{flow::State, tcp::Flow, time::Uptime};
use drain_wire::{
    http1::{Http1State, Stage},
    http2::{Http2State, LEAST_AGE_NS, OpenStreams},
};

/// The requests of a connection. Those of HTTP/2 are numbered as their streams are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Http {
    pub(crate) stage: Stage,
    /// The newest request.
    pub(crate) asked: u32,
    /// No request up to this one is awaited.
    pub(crate) answered: u32,
    pub(crate) was_sent_close: bool,
    pub(crate) has_ignored_close: bool,
    pub(crate) lacks_line: bool,
    pub(crate) needs_insertion: bool,
    pub(crate) is_monitor: bool,
}

impl Http {
    /// `None` for a connection of unknown kind. Both must be of the same moment.
    pub fn of(flow: &Flow, state: &Http1State) -> Option<Self> {
        // A subflow carries only a part of its connection.
        if flow.mptcp_token.is_some() {
            return None;
        }
        Some(Self {
            stage: state.stage(flow.payload_received(), flow.info.bytes_acked)?,
            asked: state.asked(),
            answered: state.answered(),
            was_sent_close: state.was_sent_close(),
            has_ignored_close: state.has_ignored_close(),
            lacks_line: state.lacks_line(),
            needs_insertion: state.needs_insertion(),
            is_monitor: state.is_monitor(),
        })
    }

    /// Whether a response like its last could be made to say `close`.
    pub(crate) fn can_say_close(&self, may_insert: bool) -> bool {
        !self.lacks_line || (self.needs_insertion && may_insert)
    }

    fn of_streams(open: OpenStreams, state: &Http2State) -> Self {
        let stage = match open {
            OpenStreams { oldest_asking: Some(_), .. } => Stage::Asking,
            OpenStreams { count: 1.., .. } => Stage::Answering { is_open_ended: true },
            _ if state.is_in_response() => Stage::Answering { is_open_ended: false },
            _ => Stage::Idle,
        };
        let asked = state.newest_stream();
        Self {
            stage,
            asked,
            answered: open.oldest_asking.map_or(asked, |stream| stream - 1),
            was_sent_close: false,
            has_ignored_close: false,
            lacks_line: false,
            needs_insertion: false,
            is_monitor: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Http2 {
    /// `None` if its streams are not known. It can be moved all the same.
    pub(crate) requests: Option<Http>,
    /// Whether the client has every response so far. What else is in flight is a ping or the like.
    pub(crate) is_delivered: bool,
    pub(crate) goaway: Goaway,
    /// About when the youngest of its open streams began.
    pub(crate) youngest_opened: Option<Uptime>,
    /// The sequence number of the client's next byte.
    pub(crate) next_received: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goaway {
    /// It can get one from then on.
    Due(Uptime),
    Acknowledged,
    /// The client has opened streams long after it had the GOAWAY.
    Ignored,
    /// Its client or its server would fail calls at one.
    Harmful,
    /// It is closing, its server has sent one of its own, or the server's frames are not known.
    Impossible,
}

impl Http2 {
    /// `None` unless the connection is HTTP/2. Both must be of the same moment.
    pub fn of(flow: &Flow, state: &Http2State) -> Option<Self> {
        if !state.is_http2() || flow.mptcp_token.is_some() {
            return None;
        }
        let (received, acked) = (flow.payload_received(), flow.info.bytes_acked);
        let goaway = if state.has_ignored_goaway() {
            Goaway::Ignored
        } else if state.was_told() {
            Goaway::Acknowledged
        } else if !state.awaits_goaway() || flow.state != State::Established {
            Goaway::Impossible
        } else if state.bears_goaway() {
            Goaway::Due(Uptime::from_nanos(state.began_ns.get() + LEAST_AGE_NS))
        } else {
            Goaway::Harmful
        };
        let streams = state.streams(received, acked);
        let youngest = streams.and_then(|open| open.youngest);
        Some(Self {
            youngest_opened: youngest.map(|stream| Uptime::from_nanos(state.opened_ns(stream))),
            requests: streams.map(|open| Http::of_streams(open, state)),
            is_delivered: state.is_acknowledged(acked) && flow.info.not_sent == 0,
            goaway,
            next_received: state.first_received().wrapping_add(received as u32),
        })
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.is_delivered && self.requests.is_some_and(|http| http.stage == Stage::Idle)
    }
}
