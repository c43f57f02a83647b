//! What became of one flow during a hold. Pure.

use std::time::Duration;

use drain_api::{
    flow::{State, Verdict},
    settings::Settings,
    tcp::{Flow, Silence},
    time::Uptime,
};
use drain_core::{
    attachment::Attachment,
    verdict::{judge, less_an_alert, may_be_reading},
};

/// The kernel sends its notice of a freed socket from a work queue, which a busy node can hold up.
const ORPHAN_NOTICE_WAIT: Duration = Duration::from_secs(1);

/// A socket that a process keeps open gets none at all.
const OWNED_NOTICE_WAIT: Duration = Duration::from_millis(100);

/// Two readings of one acknowledgement's time differ by a jiffy, and by the time a snapshot takes.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

/// Linux answers a keepalive only once in 500 ms, so asking again sooner gains nothing.
const KEEPALIVE_RETRY: Duration = Duration::from_millis(520);

/// At 10% loss, this many go unanswered in a row about once in 7,000 times.
const KEEPALIVES_TO_GIVE_UP: u32 = 4;

/// Far more than a ping and its answer take, even under TLS.
const HEARTBEAT_BYTES: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Open(Verdict),
    /// Gone from the snapshots with bytes queued. Only its notice can say whether they arrived.
    Missing {
        until: Uptime,
    },
    Unexplained,
    Ended {
        lost: u64,
    },
    /// We have ended it ourselves, or tried to.
    Cut {
        lost: u64,
        verdict: Verdict,
    },
}

pub struct Account {
    pub flow: Flow,
    pub fate: Fate,
    written: u64,
    written_at_first: u64,
    /// The bytes that it had carried, both ways, when it was last seen to be idle.
    carried_when_idle: Option<u64>,
    first_seen: Uptime,
    last_ack: Uptime,
    last_sent: Uptime,
    retransmits_at_ack: u32,
    pub keepalives_since_ack: u32,
    pub last_keepalive: Uptime,
}

impl Account {
    pub fn new(flow: Flow, now: Uptime) -> Self {
        Self {
            fate: Fate::Open(Verdict::Idle),
            written: flow.written(),
            written_at_first: flow.written(),
            carried_when_idle: None,
            first_seen: now,
            last_ack: now - flow.info.since_ack,
            last_sent: now,
            retransmits_at_ack: flow.info.total_retransmits,
            keepalives_since_ack: 0,
            last_keepalive: Uptime::default(),
            flow,
        }
    }

    pub fn observe(
        &mut self,
        flow: Flow,
        attachment: &Attachment,
        settings: &Settings,
        now: Uptime,
    ) -> Verdict {
        if matches!(self.fate, Fate::Cut { .. }) {
            return Verdict::NothingOwed;
        }
        if !flow.state.is_live() {
            self.fate = Fate::Ended { lost: 0 };
            return Verdict::NothingOwed;
        }
        let last_ack = now - flow.info.since_ack;
        if last_ack > self.last_ack + CLOCK_SLACK {
            (self.last_ack, self.keepalives_since_ack) = (last_ack, 0);
            self.retransmits_at_ack = flow.info.total_retransmits;
        }
        self.last_sent =
            if flow.queued_bytes() > 0 { now } else { now - flow.info.since_data_sent };
        // A snapshot reads the queue before `bytes_acked`, so an ACK in between is counted twice.
        // After the FIN nothing more is written, and the lowest reading is the true one.
        self.written = if self.flow.state.owes_fin() {
            self.written.min(flow.written())
        } else {
            flow.written()
        };
        let verdict = judge(&flow, attachment, self.silence(&flow, settings, now), settings);
        let verdict = self.despite_heartbeats(&flow, verdict);
        (self.flow, self.fate) = (flow, Fate::Open(verdict));
        verdict
    }

    /// Of many tunnels that only ping, one would always be active.
    fn despite_heartbeats(&mut self, flow: &Flow, verdict: Verdict) -> Verdict {
        let carried = flow.written() + flow.info.bytes_received;
        if verdict == Verdict::Idle {
            self.carried_when_idle = Some(carried);
        }
        let is_ping = self.carried_when_idle.is_some_and(|idle| carried < idle + HEARTBEAT_BYTES);
        if verdict == Verdict::Active && is_ping { Verdict::Idle } else { verdict }
    }

    /// A snapshot lacked it. `is_orderly` says that no connection of the netns has been aborted.
    pub fn miss(&mut self, now: Uptime, is_orderly: bool) {
        self.fate = match self.fate {
            // A subflow closes in order only once its connection has delivered everything.
            Fate::Open(_) | Fate::Missing { .. }
                if self.flow.mptcp_token.is_some() && is_orderly =>
            {
                Fate::Ended { lost: 0 }
            }
            Fate::Open(_) if self.flow.queued_bytes() == 0 => Fate::Ended { lost: 0 },
            Fate::Open(_) if self.flow.is_orphan => {
                Fate::Missing { until: now + ORPHAN_NOTICE_WAIT }
            }
            Fate::Open(_) => Fate::Missing { until: now + OWNED_NOTICE_WAIT },
            Fate::Missing { until } if now >= until => Fate::Unexplained,
            settled => settled,
        };
    }

    pub fn note_freed(&mut self, last: &Flow) {
        // A disconnect wipes the counters, and MPTCP ends a subflow with one.
        let is_wiped = last.info.bytes_acked == 0
            && last.info.bytes_sent == 0
            && self.written > 0
            && (self.flow.info.bytes_sent > 0 || self.flow.mptcp_token.is_some());
        match &mut self.fate {
            _ if is_wiped => {}
            Fate::Cut { lost, .. } => *lost = lost_by(self.written, last),
            fate => *fate = Fate::Ended { lost: lost_by(self.written, last) },
        }
    }

    pub fn cut(&mut self) {
        if let Fate::Open(verdict) = self.fate {
            self.fate = Fate::Cut { lost: self.unacknowledged(), verdict };
        }
    }

    pub fn holds(&self) -> bool {
        matches!(self.fate, Fate::Open(verdict) if verdict.holds())
    }

    /// Why it holds. A flow that is still being written to nearly always has a few bytes on their way.
    pub fn reason_to_hold(&self) -> Option<Verdict> {
        let is_in_use = !self.flow.is_orphan && self.flow.info.bytes_acked > self.written_at_first;
        match self.fate {
            Fate::Open(Verdict::Unacknowledged) if is_in_use => Some(Verdict::Active),
            Fate::Open(verdict) => Some(verdict).filter(|verdict| verdict.holds()),
            _ => None,
        }
    }

    pub fn is_awaited(&self) -> bool {
        self.holds() || matches!(self.fate, Fate::Missing { .. })
    }

    /// Whether its peer would hang if the link went now.
    pub fn is_open(&self) -> bool {
        matches!(self.fate, Fate::Open(verdict) if verdict.is_ours())
    }

    pub fn unacknowledged(&self) -> u64 {
        less_an_alert(self.written.saturating_sub(self.flow.info.bytes_acked))
    }

    pub fn peer_may_be_reading(&self, now: Uptime) -> bool {
        may_be_reading(self.written, now.since(self.last_sent))
    }

    /// `None` if it needs none.
    pub fn next_keepalive(&self, settings: &Settings) -> Option<Uptime> {
        let interval = (settings.silent_after / 3).min(Duration::from_secs(1));
        let next = match self.keepalives_since_ack {
            0 => self.last_ack.max(self.last_keepalive) + interval,
            _ => self.last_keepalive + KEEPALIVE_RETRY,
        };
        (self.holds() && self.flow.state != State::SynSent).then_some(next)
    }

    fn silence(&self, flow: &Flow, settings: &Settings, now: Uptime) -> Silence {
        let fit_in_time = (settings.silent_after.as_millis() / 700).try_into().unwrap_or(u32::MAX);
        let needed = KEEPALIVES_TO_GIVE_UP.min(fit_in_time).max(2);
        let retransmits = flow.info.total_retransmits.saturating_sub(self.retransmits_at_ack);
        let transmissions = match self.keepalives_since_ack {
            // Ours do not get out, so the kernel's must do.
            0 => retransmits + u32::from(flow.info.probes),
            unanswered if unanswered >= needed => unanswered,
            _ => 0,
        };
        // Probes back off, so a live peer may have been quiet for long before the hold.
        Silence { transmissions, lasted: flow.info.since_ack.min(now.since(self.first_seen)) }
    }
}

fn lost_by(written: u64, last: &Flow) -> u64 {
    let info = &last.info;
    if info.not_sent == 0 && info.bytes_acked > info.bytes_sent {
        return 0;
    }
    // The owner may have written more since the last snapshot. One of those may be the FIN.
    let never_sent = u64::from(info.not_sent.saturating_sub(1));
    less_an_alert(written.saturating_sub(info.bytes_acked).max(never_sent))
}
