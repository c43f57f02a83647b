//! What became of each flow during a hold. Pure: the hold loop feeds it snapshots and the time.

mod account;
mod relay;

use std::{collections::BTreeMap, time::Duration};

use drain_api::{
    flow::{Connection, State, Verdict},
    settings::Settings,
    tcp::Flow,
    time::Uptime,
};
use drain_core::attachment::Attachment;

use self::account::{Account, Fate};
pub use self::relay::Relay;

/// About as many as can be sent in the 100 ms for which a hold may be deaf.
const MOST_KEEPALIVES: usize = 4000;

/// Flows whose times lie closer together than this share a wake-up.
const SHORTEST_PATIENCE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owed {
    pub bytes: u64,
    pub flows: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LedgerTotals {
    pub flows: usize,
    /// Includes what open flows still have queued. `None` if a flow's end is not known.
    pub bytes_lost: Option<u64>,
    /// A flow was reset with bytes queued.
    pub was_reset: bool,
    pub was_silent: bool,
}

#[derive(Default)]
pub struct Ledger {
    accounts: BTreeMap<u64, Account>,
    /// Only a pod in Istio's ambient mode has one. Its hops have no accounts.
    pub relay: Option<Relay>,
    owed_at_start: Option<Owed>,
    /// The accounts that DEL is waiting for. It is asked for at each wake-up, so it is kept count of.
    awaited: usize,
    /// Live flows that do not hold. When eBPF's count falls to this, the hold may be over.
    pub bystanders: u64,
    /// Of the flows that held last, the one that owed most.
    pub held_by: Option<(Verdict, Connection)>,
    has_seen_an_abort: bool,
    /// How long from the last update until a wait for a notice runs out, or a keepalive is repeated.
    pub patience: Option<Duration>,
}

impl Ledger {
    pub fn update(
        &mut self,
        mut flows: Vec<Flow>,
        attachment: &Attachment,
        settings: &Settings,
        now: Uptime,
    ) {
        self.bystanders = 0;
        let for_tunnels = self.relay.as_ref().map(|relay| relay.for_tunnels(settings));
        let settings = for_tunnels.as_ref().unwrap_or(settings);
        flows.retain(|flow| !self.relay.as_ref().is_some_and(|relay| relay.has(flow)));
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
            account.miss(now, !self.has_seen_an_abort);
            self.accounts.insert(cookie, account);
        }

        let accounts = || self.accounts.values();
        self.awaited = accounts().filter(|account| account.is_awaited()).count();
        let next_step = |account: &Account| match account.fate {
            Fate::Missing { until } => Some(until),
            _ => account.next_keepalive(settings).filter(|_| account.keepalives_since_ack > 0),
        };
        let soonest = accounts().filter_map(next_step).filter(|&at| at > now).min();
        self.patience = soonest.map(|at| at.since(now).max(SHORTEST_PATIENCE));
        let holder = accounts()
            .filter(|account| account.holds())
            .max_by_key(|account| account.flow.unacknowledged);
        let held_by = holder.and_then(|it| Some((it.reason_to_hold()?, it.flow.connection())));
        self.held_by = held_by.or(self.held_by);
        self.held_by = self.relay.as_ref().and_then(Relay::held_by).or(self.held_by);
        if self.owed_at_start.is_none() {
            let queues = accounts().map(|account| account.flow.queued_bytes());
            let relayed = self.relayed();
            self.owed_at_start = Some(Owed {
                bytes: queues.clone().sum::<u64>() + relayed.bytes,
                flows: queues.filter(|&bytes| bytes > 0).count() + relayed.flows,
            });
        }
    }

    pub fn note_freed(&mut self, freed: Vec<Flow>) {
        freed.iter().for_each(|last| self.change(last.cookie, |account| account.note_freed(last)));
    }

    /// These flows are ours to end. Their notices will give only their final figures.
    pub fn note_cut(&mut self, flows: &[Flow]) {
        flows.iter().for_each(|flow| self.change(flow.cookie, Account::cut));
    }

    /// Some connection of the netns has ended with no orderly close.
    pub fn note_abort(&mut self) {
        self.has_seen_an_abort = true;
    }

    pub fn has_subflows(&self) -> bool {
        self.accounts.values().any(|account| account.flow.mptcp_token.is_some())
    }

    pub fn is_waiting(&self) -> bool {
        self.awaited > 0 || self.relay.as_ref().is_some_and(Relay::is_waiting)
    }

    /// The number of flows that DEL is waiting for.
    pub fn holding(&self) -> usize {
        self.accounts.values().filter(|account| account.holds()).count()
    }

    /// The number of flows whose peers would hang if the link went now.
    pub fn open(&self) -> usize {
        self.accounts.values().filter(|account| account.is_open()).count()
    }

    /// The states past a flow's end that are worth a place in a dump. A busy pod has thousands of
    /// such sockets, and for orphans the notice says more.
    pub fn states_that_settle(&self) -> &'static [State] {
        let has_owner = |account: &Account| {
            !account.flow.is_orphan
                && !matches!(account.fate, Fate::Ended { .. } | Fate::Cut { .. })
        };
        if self.accounts.values().any(has_owner) {
            &[State::FinWait2, State::TimeWait]
        } else {
            &[]
        }
    }

    /// The holding flows whose peers have been quiet for a while, those that have waited longest first.
    pub fn due_for_keepalive(&mut self, settings: &Settings, now: Uptime) -> Vec<Flow> {
        let is_due =
            |account: &&mut Account| account.next_keepalive(settings).is_some_and(|at| at <= now);
        let mut due: Vec<_> = self.accounts.values_mut().filter(is_due).collect();
        // There may be time for only some, and those that are already doubted need them most.
        due.sort_by_key(|account| (account.keepalives_since_ack == 0, account.last_keepalive));
        let take = |account: &mut Account| {
            account.last_keepalive = now;
            account.flow.clone()
        };
        due.into_iter().take(MOST_KEEPALIVES).map(take).collect()
    }

    /// Some open flows on which keepalives can be timed.
    pub fn sample(&self) -> Vec<Flow> {
        let open = self.accounts.values().filter(|account| account.is_open());
        let flows = open.map(|account| &account.flow).filter(|flow| flow.state != State::SynSent);
        flows.take(MOST_KEEPALIVES).cloned().collect()
    }

    pub fn note_keepalives(&mut self, cookies: &[u64]) {
        cookies
            .iter()
            .for_each(|&cookie| self.change(cookie, |account| account.keepalives_since_ack += 1));
    }

    /// The open flows, in the order of the harm that no reset would do: first the peers that are
    /// waiting for data, then the others that may be, and last those that are probably dead.
    pub fn left_open(&self, with_holding: bool) -> Vec<Flow> {
        let is_chosen =
            |account: &&Account| account.is_open() && (with_holding || !account.holds());
        let mut open: Vec<_> = self.accounts.values().filter(is_chosen).collect();
        open.sort_by_key(|account| match account.fate {
            Fate::Open(Verdict::ZeroWindow | Verdict::Unacknowledged) => 0,
            Fate::Open(Verdict::Active) => 1,
            Fate::Open(Verdict::Idle) => 2,
            _ => 3,
        });
        open.into_iter().map(|account| account.flow.clone()).collect()
    }

    /// The flows that closed during the hold, and whose peers cannot still be reading.
    pub fn closed_with_nothing_unread(&self, now: Uptime) -> impl Iterator<Item = Flow> {
        let is_chosen = move |account: &&Account| {
            account.fate == Fate::Ended { lost: 0 } && !account.peer_may_be_reading(now)
        };
        self.accounts.values().filter(is_chosen).map(|account| account.flow.clone())
    }

    pub fn owed_at_start(&self) -> Owed {
        self.owed_at_start.unwrap_or_default()
    }

    pub fn totals(&self) -> LedgerTotals {
        let lost = |account: &Account| match account.fate {
            Fate::Open(_) => Some(account.unacknowledged()),
            Fate::Ended { lost } | Fate::Cut { lost, .. } => Some(lost),
            Fate::Missing { .. } | Fate::Unexplained => None,
        };
        let was_reset = |account: &Account| match account.fate {
            Fate::Ended { lost } => lost > 0,
            // An orderly close from this state would have shown up in TIME_WAIT or FIN_WAIT2.
            Fate::Unexplained => matches!(account.flow.state, State::Established | State::FinWait1),
            Fate::Open(_) | Fate::Missing { .. } | Fate::Cut { .. } => false,
        };
        let was_silent = |account: &Account| match account.fate {
            Fate::Open(Verdict::PeerSilent) | Fate::Cut { verdict: Verdict::PeerSilent, .. } => {
                true
            }
            // The link or the address went away under it.
            Fate::Open(verdict) => !verdict.is_ours() && account.flow.queued_bytes() > 0,
            _ => false,
        };
        let relay_has = |fault: fn(&Relay) -> bool| self.relay.as_ref().is_some_and(fault);
        let of_relay = (!relay_has(|relay| relay.has_lost_track)).then(|| self.relayed().bytes);
        LedgerTotals {
            flows: self.accounts.len(),
            bytes_lost: self.accounts.values().map(lost).chain([of_relay]).sum(),
            was_reset: self.accounts.values().any(was_reset),
            was_silent: self.accounts.values().any(was_silent) || relay_has(|relay| relay.is_stuck),
        }
    }

    fn relayed(&self) -> Owed {
        self.relay.as_ref().map(Relay::owed).unwrap_or_default()
    }

    fn change(&mut self, cookie: u64, change: impl FnOnce(&mut Account)) {
        let Some(account) = self.accounts.get_mut(&cookie) else { return };
        self.awaited -= usize::from(account.is_awaited());
        change(account);
        self.awaited += usize::from(account.is_awaited());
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
    fn a_flow_that_vanishes_with_no_notice_has_not_drained() {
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
        ledger.note_freed(vec![last]);
        assert_eq!(ledger.totals().bytes_lost, Some(0));
    }

    #[test]
    fn a_wiped_notice_is_no_evidence_and_a_subflow_has_drained_only_if_none_was_aborted() {
        for (has_abort, bytes_lost) in [(false, Some(0)), (true, None)] {
            let mut ledger = Ledger::default();
            see(
                &mut ledger,
                0,
                &[Flow { mptcp_token: Some(7), state: State::Established, ..owing(500, 100) }],
            );
            let mut wiped = Flow::example();
            wiped.info.not_sent = 65538;
            ledger.note_freed(vec![wiped]);
            if has_abort {
                ledger.note_abort();
            }
            see(&mut ledger, 1, &[]);
            see(&mut ledger, 2, &[]);
            assert_eq!((ledger.is_waiting(), ledger.totals().bytes_lost), (false, bytes_lost));
        }
    }

    #[test]
    fn a_peer_is_given_up_only_after_four_keepalives() {
        let mut paused = owing(500, 100);
        let mut ledger = Ledger::default();
        for second in 0..6 {
            paused.info.since_ack = Duration::from_secs(second);
            see(&mut ledger, second, &[paused.clone()]);
            assert_eq!(ledger.is_waiting(), second < 5, "at {second} s");
            if second > 0 {
                ledger.note_keepalives(&[paused.cookie]);
            }
        }
    }

    #[test]
    fn a_flow_that_was_idle_holds_again_for_data_but_not_for_a_ping() {
        for (bytes, holds) in [(40, false), (4000, true)] {
            let (mut ledger, mut tunnel) = (Ledger::default(), Flow::example());
            see(&mut ledger, 0, &[tunnel.clone()]);
            (tunnel.info.bytes_received, tunnel.info.since_data_received) = (bytes, Duration::ZERO);
            see(&mut ledger, 1, &[tunnel]);
            assert_eq!(ledger.is_waiting(), holds);
        }
    }

    #[test]
    fn a_flow_that_is_still_written_to_holds_as_active_with_a_byte_on_its_way() {
        for (acked, expected) in [(100, Verdict::Unacknowledged), (150, Verdict::Active)] {
            let mut ledger = Ledger::default();
            for (second, acked) in [(0, 100), (1, acked)] {
                let open = Flow { state: State::Established, is_orphan: false, ..owing(0, acked) };
                see(&mut ledger, second, &[open]);
            }
            assert_eq!(ledger.held_by.map(|(verdict, _)| verdict), Some(expected));
        }
    }

    #[test]
    fn a_close_notify_that_is_never_acknowledged_is_no_loss() {
        for (bytes, lost) in [(24, 0), (25, 25)] {
            let mut ledger = Ledger::default();
            see(&mut ledger, 0, &[owing(bytes, 100)]);
            assert_eq!(ledger.totals().bytes_lost, Some(lost));
            ledger.note_freed(vec![owing(bytes, 100)]);
            assert_eq!(ledger.totals().bytes_lost, Some(lost));
        }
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
