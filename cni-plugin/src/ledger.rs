//! What became of each flow during a hold. Pure: the hold loop feeds it snapshots and the time.

use std::{collections::BTreeMap, time::Duration};

use drain_core::{
    attachment::Attachment,
    flow::{Flow, State},
    settings::Settings,
    time::Uptime,
    verdict::{Silence, Verdict, judge},
};

/// The kernel sends an obituary from a work queue, which a busy node can hold up.
const ORPHAN_OBITUARY_WAIT: Duration = Duration::from_secs(1);

/// A socket that a process keeps open gets none at all.
const OWNED_OBITUARY_WAIT: Duration = Duration::from_millis(100);

/// Two readings of one acknowledgement's time differ by a jiffy, and by the time a snapshot takes.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owed {
    pub bytes: u64,
    pub flows: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Totals {
    pub flows: usize,
    /// Includes what open flows still have queued. `None` if a flow's end is not known.
    pub bytes_lost: Option<u64>,
    /// A flow was reset with bytes queued.
    pub was_reset: bool,
    pub was_silent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Open(Verdict),
    /// Gone from the snapshots with bytes queued. Only its obituary can say whether they arrived.
    Missing {
        until: Uptime,
    },
    Unexplained,
    Ended {
        lost: u64,
    },
}

struct Account {
    flow: Flow,
    fate: Fate,
    written: u64,
    first_seen: Uptime,
    last_ack: Uptime,
    retransmits_at_ack: u32,
    keepalives_since_ack: u32,
    last_keepalive: Uptime,
}

#[derive(Default)]
pub struct Ledger {
    accounts: BTreeMap<u64, Account>,
    owed_at_start: Option<Owed>,
    bystanders: u64,
    now: Uptime,
}

impl Ledger {
    pub fn update(
        &mut self,
        flows: Vec<Flow>,
        attachment: &Attachment,
        settings: &Settings,
        now: Uptime,
    ) {
        (self.now, self.bystanders) = (now, 0);
        let mut unseen = std::mem::take(&mut self.accounts);
        for flow in flows {
            // A long dump can list a socket twice.
            let known = unseen.remove(&flow.cookie).or_else(|| self.accounts.remove(&flow.cookie));
            let is_known = known.is_some();
            let mut account = known.unwrap_or_else(|| Account::new(flow.clone(), now));
            let is_live = flow.is_live();
            let verdict = account.observe(flow, attachment, settings, now);
            self.bystanders += u64::from(is_live && !verdict.holds());
            if is_known || verdict.is_ours() || verdict == Verdict::LinkDown {
                self.accounts.insert(account.flow.cookie, account);
            }
        }
        for (cookie, mut account) in unseen {
            account.miss(now);
            self.accounts.insert(cookie, account);
        }
        self.owed_at_start.get_or_insert_with(|| {
            let queues = self.accounts.values().map(|account| account.flow.queued_bytes());
            Owed { bytes: queues.clone().sum(), flows: queues.filter(|&bytes| bytes > 0).count() }
        });
    }

    pub fn bury(&mut self, obituaries: Vec<Flow>) {
        for last in obituaries {
            if let Some(account) = self.accounts.get_mut(&last.cookie) {
                account.fate = Fate::Ended { lost: account.lost_by(&last) };
            }
        }
    }

    /// Takes the final figures of flows that we reset ourselves, and keeps the verdicts on them.
    pub fn correct_losses(&mut self, obituaries: Vec<Flow>) {
        for last in obituaries {
            if let Some(account) = self.accounts.get_mut(&last.cookie) {
                account.flow.info.bytes_acked =
                    account.written.saturating_sub(account.lost_by(&last));
            }
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.accounts.values().any(|account| match account.fate {
            Fate::Open(verdict) => verdict.holds(),
            Fate::Missing { .. } => true,
            Fate::Unexplained | Fate::Ended { .. } => false,
        })
    }

    /// How long until the wait for an obituary runs out.
    pub fn patience(&self) -> Option<Duration> {
        let left = |account: &Account| match account.fate {
            Fate::Missing { until } => Some(until.since(self.now)),
            _ => None,
        };
        self.accounts.values().filter_map(left).min()
    }

    /// Live flows that do not hold. When eBPF's count falls to this, the hold may be over.
    pub fn bystanders(&self) -> u64 {
        self.bystanders
    }

    /// The states past a flow's end that are worth a place in the snapshot. A busy pod has
    /// thousands of such sockets, and for orphans the obituary says more.
    pub fn states_that_settle(&self) -> &'static [State] {
        let has_owner = |account: &Account| {
            !account.flow.is_orphan && !matches!(account.fate, Fate::Ended { .. })
        };
        if self.accounts.values().any(has_owner) {
            &[State::FinWait2, State::TimeWait]
        } else {
            &[]
        }
    }

    /// The holding flows whose peers have been quiet for a while. Each comes up once an interval.
    pub fn due_for_keepalive(&mut self, settings: &Settings, now: Uptime) -> Vec<Flow> {
        let interval = (settings.silent_after / 3).min(Duration::from_secs(1));
        let mut due = Vec::new();
        for account in self.accounts.values_mut() {
            if matches!(account.fate, Fate::Open(verdict) if verdict.holds())
                && account.flow.state != State::SynSent
                && now.since(account.last_ack.max(account.last_keepalive)) >= interval
            {
                account.last_keepalive = now;
                due.push(account.flow.clone());
            }
        }
        due
    }

    pub fn note_keepalives(&mut self, cookies: &[u64]) {
        for cookie in cookies {
            if let Some(account) = self.accounts.get_mut(cookie) {
                account.keepalives_since_ack += 1;
            }
        }
    }

    /// The flows whose peers would hang if the link went now.
    pub fn left_open(&self) -> Vec<Flow> {
        let is_open =
            |account: &&Account| matches!(account.fate, Fate::Open(verdict) if verdict.is_ours());
        self.accounts.values().filter(is_open).map(|account| account.flow.clone()).collect()
    }

    pub fn owed_at_start(&self) -> Owed {
        self.owed_at_start.unwrap_or_default()
    }

    pub fn totals(&self) -> Totals {
        let lost = |account: &Account| match account.fate {
            Fate::Open(_) => Some(account.written.saturating_sub(account.flow.info.bytes_acked)),
            Fate::Ended { lost } => Some(lost),
            Fate::Missing { .. } | Fate::Unexplained => None,
        };
        let was_reset = |account: &Account| match account.fate {
            Fate::Ended { lost } => lost > 0,
            // An orderly close from this state would have shown up in TIME_WAIT or FIN_WAIT2.
            Fate::Unexplained => matches!(account.flow.state, State::Established | State::FinWait1),
            Fate::Open(_) | Fate::Missing { .. } => false,
        };
        let was_silent = |account: &Account| match account.fate {
            Fate::Open(Verdict::PeerSilent) => true,
            // The link or the address went away under it.
            Fate::Open(verdict) => !verdict.is_ours() && account.flow.queued_bytes() > 0,
            _ => false,
        };
        Totals {
            flows: self.accounts.len(),
            bytes_lost: self.accounts.values().map(lost).sum(),
            was_reset: self.accounts.values().any(was_reset),
            was_silent: self.accounts.values().any(was_silent),
        }
    }
}

impl Account {
    fn new(flow: Flow, now: Uptime) -> Self {
        Self {
            fate: Fate::Open(Verdict::Idle),
            written: flow.written(),
            first_seen: now,
            last_ack: now - flow.info.since_ack,
            retransmits_at_ack: flow.info.total_retransmits,
            keepalives_since_ack: 0,
            last_keepalive: Uptime::default(),
            flow,
        }
    }

    fn observe(
        &mut self,
        flow: Flow,
        attachment: &Attachment,
        settings: &Settings,
        now: Uptime,
    ) -> Verdict {
        if !flow.state.is_live() {
            self.fate = Fate::Ended { lost: 0 };
            return Verdict::NothingOwed;
        }
        let last_ack = now - flow.info.since_ack;
        if last_ack > self.last_ack + CLOCK_SLACK {
            (self.last_ack, self.keepalives_since_ack) = (last_ack, 0);
            self.retransmits_at_ack = flow.info.total_retransmits;
        }
        // A snapshot reads the queue before `bytes_acked`, so an ACK in between is counted twice.
        // After the FIN nothing more is written, and the lowest reading is the true one.
        self.written = if self.flow.state.owes_fin() {
            self.written.min(flow.written())
        } else {
            flow.written()
        };
        let retransmits = flow.info.total_retransmits.saturating_sub(self.retransmits_at_ack);
        let silence = Silence {
            transmissions: self.keepalives_since_ack + retransmits + u32::from(flow.info.probes),
            // Probes back off, so a live peer may have been quiet for long before the hold.
            lasted: flow.info.since_ack.min(now.since(self.first_seen)),
        };
        let verdict = judge(&flow, attachment, silence, settings);
        (self.flow, self.fate) = (flow, Fate::Open(verdict));
        verdict
    }

    fn miss(&mut self, now: Uptime) {
        self.fate = match self.fate {
            Fate::Open(_) if self.flow.queued_bytes() == 0 => Fate::Ended { lost: 0 },
            Fate::Open(_) if self.flow.is_orphan => {
                Fate::Missing { until: now + ORPHAN_OBITUARY_WAIT }
            }
            Fate::Open(_) => Fate::Missing { until: now + OWNED_OBITUARY_WAIT },
            Fate::Missing { until } if now >= until => Fate::Unexplained,
            settled => settled,
        };
    }

    fn lost_by(&self, last: &Flow) -> u64 {
        let info = &last.info;
        if info.not_sent == 0 && info.bytes_acked > info.bytes_sent {
            return 0;
        }
        // The owner may have written more since the last snapshot. One of those may be the FIN.
        let never_sent = u64::from(info.not_sent.saturating_sub(1));
        self.written.saturating_sub(info.bytes_acked).max(never_sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owing(bytes: u32, acked: u64) -> Flow {
        let mut flow = Flow {
            state: State::FinWait1,
            is_orphan: true,
            unacknowledged: bytes + 1,
            ..Flow::example()
        };
        (flow.info.bytes_acked, flow.info.bytes_sent) = (acked, acked + u64::from(bytes));
        flow
    }

    fn see(ledger: &mut Ledger, seconds: u64, flows: &[Flow]) {
        let attachment = Attachment { addresses: vec![Flow::example().local.ip()], is_up: true };
        let now = Uptime::default() + Duration::from_secs(1000 + seconds);
        ledger.update(flows.to_vec(), &attachment, &Settings::default(), now);
    }

    #[test]
    fn a_flow_that_vanishes_with_no_obituary_has_not_drained() {
        let mut ledger = Ledger::default();
        see(&mut ledger, 0, &[owing(500, 100)]);
        see(&mut ledger, 1, &[]);
        assert!(ledger.is_waiting());
        see(&mut ledger, 2, &[]);
        assert!(!ledger.is_waiting());
        assert_eq!(ledger.totals().bytes_lost, None);
    }

    #[test]
    fn an_ack_that_races_the_snapshot_is_no_loss() {
        let mut ledger = Ledger::default();
        see(&mut ledger, 0, &[owing(500, 200)]);
        let mut last = owing(0, 601);
        last.info.bytes_sent = 600;
        ledger.bury(vec![last]);
        assert_eq!(ledger.totals().bytes_lost, Some(0));
    }

    #[test]
    fn silence_from_before_the_hold_does_not_count() {
        let mut paused = owing(500, 100);
        (paused.info.since_ack, paused.info.probes) = (Duration::from_secs(28), 2);
        let mut ledger = Ledger::default();
        see(&mut ledger, 0, &[paused.clone()]);
        assert!(ledger.is_waiting());
        see(&mut ledger, 3, &[paused]);
        assert!(!ledger.is_waiting() && ledger.totals().was_silent);
    }
}
