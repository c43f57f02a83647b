//! The one hold loop. eBPF and the kernel's notices of freed sockets wake it; a snapshot has the last word.

mod keepalives;
mod relay;
mod resets;

use std::{io, os::fd::AsFd, thread::sleep, time::Duration};

use drain_api::{
    drain::Drain,
    flow::State,
    record::{Outcome, Sandbox},
    settings::{HoldPolicy, Settings},
    tcp::Flow,
    time::{Uptime, millis},
    value::Warning,
};
use drain_core::{
    attachment::{self, Attachment},
    client::wait_readable,
    diag::{self, FreedSockets, Tracker},
    netns::Netns,
    protocol::Fault,
    store::RunDir,
};

use crate::{
    agent::Agent,
    clock::SharedClock,
    fail_open,
    ledger::Ledger,
    log,
    outcome::{Attempts, Conclusion, End, conclude},
    peers::{BegunResets, Tally},
    report::Report,
    schedule::{self, Pace},
};

/// However many wake-ups come, snapshots are at least this far apart.
const SHORTEST_TICK: Duration = Duration::from_millis(5);

/// With no first snapshot there is nothing to hold, so that one is tried this often.
const FIRST_TRIES: usize = 3;

pub struct HoldLoop<'a> {
    netns: &'a Netns,
    sandbox: &'a Sandbox,
    settings: Settings,
    agent: &'a mut Agent,
    clock: &'a mut SharedClock,
    report: &'a Report,
    sockets: Tracker<'a>,
    /// `None` for a pod that had no connection to begin with.
    freed: Option<FreedSockets>,
    attachment: Attachment,
    ledger: Ledger,
    /// The listeners and the sockets in FIN_WAIT2 that the first snapshot found.
    not_live: Vec<Flow>,
    first_snapshot_at: Uptime,
    connections_accepted: Option<u64>,
    resets: Tally,
    begun: BegunResets,
    pace: Pace,
    has_waited: bool,
    has_failed_to_read: bool,
    tick: Duration,
}

impl<'a> HoldLoop<'a> {
    pub fn new(
        netns: &'a Netns,
        sandbox: &'a Sandbox,
        settings: Settings,
        agent: &'a mut Agent,
        clock: &'a mut SharedClock,
        report: &'a Report,
    ) -> Self {
        Self {
            begun: BegunResets::open(&RunDir::new(&settings.run_dir), sandbox),
            freed: None,
            sockets: Tracker::new(netns),
            netns,
            sandbox,
            settings,
            agent,
            clock,
            report,
            attachment: Attachment::default(),
            ledger: Ledger::default(),
            not_live: Vec::new(),
            first_snapshot_at: Uptime::default(),
            connections_accepted: None,
            resets: Tally::default(),
            pace: Pace::default(),
            has_waited: false,
            has_failed_to_read: false,
            tick: Duration::ZERO,
        }
    }

    /// Leaves its result in the report.
    pub fn run(mut self) -> io::Result<()> {
        let flows = self.first_snapshot()?;
        self.connections_accepted = self.sockets.accepted();
        self.agent.await_first_directive();
        self.take_agents_settings();
        self.take_in(flows, false);
        self.restore_loopback();
        let (end, limit) = loop {
            match self.decide() {
                (None, limit) => self.wait(limit),
                (Some(end), limit) => break (end, limit),
            }
        };
        log::warnings(&self.policy().1);

        let waited = self.clock.started().elapsed();
        self.draft(Some(&end), waited);
        let turn_limit = Uptime::now() + schedule::AFTER_DEADLINE;
        if self.settings.reset && !matches!(end, End::Exempt(_)) {
            self.reset_all(limit);
            self.draft(Some(&end), waited);
        }
        self.clock.await_turn(turn_limit);
        Ok(())
    }

    /// Only at the start: in mid-hold, a change to `observe` would drop the peers with no reset.
    fn take_agents_settings(&mut self) {
        if let Some(entry) = &self.agent.directive().entry {
            self.settings = entry.settings().0;
        }
    }

    /// The reason to stop waiting, if there is one, and the time at which the hold must end.
    fn decide(&mut self) -> (Option<End>, Uptime) {
        self.clock.wind_back(self.agent.directive().held_since);
        let now = Uptime::now();
        let deadline = match self.policy().0 {
            HoldPolicy::OptedOut => return (Some(End::Exempt(Outcome::OptedOut)), now),
            HoldPolicy::Observe => return (Some(End::Exempt(Outcome::Observed)), now),
            HoldPolicy::Hold { deadline } => self.clock.started() + deadline,
        };
        let (limit, end) = match &self.agent.directive().release {
            Some(release) if release.at < deadline => {
                (release.at, End::Released(release.reason.clone()))
            }
            _ => (deadline, End::Deadline),
        };
        let is_over = now >= self.latest_start(limit, self.ledger.holding());
        let end = if self.ledger.is_waiting() {
            is_over.then_some(end)
        } else {
            // A second DEL that reached the limit first has reset the flows.
            let was_cut = is_over && self.has_waited && self.ledger.totals().was_reset;
            Some(if was_cut { end } else { End::NothingHolds })
        };
        // After a release that is already due, the resets may take until the deadline.
        (end, if limit < now { deadline } else { limit })
    }

    fn latest_start(&self, limit: Uptime, flows: usize) -> Uptime {
        self.pace.latest_start(limit, if self.settings.reset { flows } else { 0 })
    }

    fn policy(&self) -> (HoldPolicy, Vec<Warning>) {
        let annotations =
            self.agent.directive().annotations.as_ref().unwrap_or(&self.sandbox.annotations);
        self.settings.policy(&self.sandbox.name.namespace, annotations)
    }

    /// Waits for a reason to look again, and looks.
    fn wait(&mut self, limit: Uptime) {
        fail_open::watchdog(limit);
        if !std::mem::replace(&mut self.has_waited, true) {
            let longest = self.settings.deadline.max(self.settings.max_deadline);
            self.draft(None, Duration::from_millis(1));
            self.clock.start(longest, self.ledger.owed_at_start(), self.agent);
            self.agent.hold(self.clock.started());
        }
        self.agent.reconnect();
        self.send_keepalives(self.latest_start(limit, self.ledger.holding()));
        let last_moment = self.latest_start(limit, self.ledger.holding());
        if last_moment < limit.min(Uptime::now()) {
            // The new pace leaves no time for another look.
            return;
        }
        let mut must_act = self.latest_start(limit, self.ledger.open());
        if Uptime::now() >= must_act {
            // There are too many to reset at the end, so those that lose nothing by it go now.
            must_act = last_moment;
            self.reset_bystanders(must_act);
        }

        let began = Uptime::now();
        let tick = must_act.min(began + self.ledger.patience.unwrap_or(self.tick).min(self.tick));
        let mut due = tick;
        while Uptime::now() < due && self.await_news(due) {
            self.read_freed();
            if !self.ledger.is_waiting() {
                due = began;
            } else if self.has_news_from_agent() {
                // With very many flows, a snapshot for each that ends would cost more than it saves.
                due = due.min(began + SHORTEST_TICK.max(self.tick / 50));
            }
        }
        self.look(due == tick);
        self.draft(None, self.clock.started().elapsed());
    }

    fn await_news(&self, until: Uptime) -> bool {
        let sources = self.agent.fd().into_iter().chain(self.freed.as_ref().map(AsFd::as_fd));
        wait_readable(sources, until).unwrap_or_else(|_| {
            sleep(SHORTEST_TICK);
            false
        })
    }

    fn has_news_from_agent(&mut self) -> bool {
        let mut before = self.agent.directive().clone();
        if !self.agent.poll() {
            return false;
        }
        let now = self.agent.directive();
        before.flows = now.flows;
        before != *now || now.flows.is_some_and(|flows| flows <= self.ledger.bystanders)
    }

    fn first_snapshot(&mut self) -> io::Result<Vec<Flow>> {
        // Most sockets in FIN_WAIT2 are reset only on the agent's word, and finding them has a cost.
        let has_agent = self.agent.fd().is_some();
        let also = &[State::Listen, State::FinWait2][..if has_agent { 2 } else { 1 }];
        let mut attempt = || {
            if let Some(listeners) = self.sockets.snapshot_if_idle(also)? {
                return Ok(listeners);
            }
            // Subscribed before the snapshot, so that no flow can vanish unexplained.
            self.freed = Some(self.netns.enter(FreedSockets::open)?);
            let flows = self.snapshot(also)?;
            if flows.iter().any(|flow| flow.state != State::Listen && !flow.is_internal()) {
                self.read_link()?;
            }
            io::Result::Ok(flows)
        };
        let flows = (1..FIRST_TRIES).fold(attempt(), |result, _| result.or_else(|_| attempt()))?;
        let (live, not_live) = flows.into_iter().partition(|flow| flow.state.is_live());
        (self.not_live, self.first_snapshot_at) = (not_live, Uptime::now());
        if let Err(error) = self.find_hops() {
            self.agent.fault(Fault::Netns, format!("cannot read the hops to ztunnel: {error}"));
        }
        Ok(live)
    }

    /// If the sockets cannot be read, what was last seen of them stands until the next try.
    fn look(&mut self, read_link: bool) {
        // First, so that bytes which the relay takes from a hop meanwhile are seen in its tunnel.
        self.look_at_hops();
        match self.snapshot(self.ledger.states_that_settle()) {
            Ok(flows) => self.take_in(flows, read_link),
            Err(error) if !std::mem::replace(&mut self.has_failed_to_read, true) => {
                let detail =
                    format!("cannot read the pod's sockets, and the hold goes on: {error}");
                self.agent.fault(Fault::Netns, detail);
            }
            Err(_) => {}
        }
    }

    fn snapshot(&mut self, also: &[State]) -> io::Result<Vec<Flow>> {
        let began = Uptime::now();
        let flows = self.sockets.snapshot(also)?;
        self.tick = diag::tick(began.elapsed());
        Ok(flows)
    }

    fn take_in(&mut self, flows: Vec<Flow>, read_link: bool) {
        if read_link && flows.iter().any(Flow::is_live) {
            // After a failure, what was last read of it stands.
            let _ = self.read_link();
        }
        if self.ledger.has_subflows() && self.sockets.has_seen_an_abort() {
            self.ledger.note_abort();
        }
        self.ledger.update(flows, &self.attachment, &self.settings, Uptime::now());
        self.read_freed();
    }

    /// Reading addresses waits for the rtnl lock, which other pods' teardowns can keep for seconds.
    /// The link is therefore read only once.
    fn read_link(&mut self) -> io::Result<()> {
        let ifname = &self.sandbox.key.ifname;
        if self.attachment.addresses.is_empty() {
            self.attachment = self.netns.enter(|| Attachment::read(ifname))?;
        } else {
            self.attachment.is_up = self.netns.enter(|| attachment::is_up(ifname))?;
        }
        Ok(())
    }

    /// A notice that is lost shows as a flow whose end is not known.
    fn read_freed(&mut self) {
        let read = self.freed.as_mut().and_then(|freed| freed.read().ok());
        self.ledger.note_freed(read.unwrap_or_default());
    }

    /// Brings the report up to date. `end` is `None` while the wait goes on.
    fn draft(&self, end: Option<&End>, waited: Duration) {
        let totals = self.ledger.totals();
        let seen = self.ledger.owed_at_start();
        let first = self.clock.inherited().unwrap_or(seen);
        let attempts = Attempts {
            have_waited: self.has_waited || self.clock.inherited().is_some(),
            missed_a_flow: seen.flows < first.flows,
        };
        let unfinished = Conclusion { outcome: Outcome::Unknown, reason: None, bytes_lost: None };
        let Conclusion { outcome, reason, bytes_lost } =
            end.map_or(unfinished, |end| conclude(end.clone(), &totals, attempts));
        let is_reset_due = self.settings.reset && !matches!(end, Some(End::Exempt(_)));
        let held_by = self.ledger.held_by.filter(|_| self.has_waited);
        let drain = Drain {
            reason,
            waited_ms: if attempts.have_waited { millis(waited) } else { 0 },
            bytes_queued: first.bytes,
            bytes_lost,
            flows: totals.flows,
            flows_reset: self.resets.reset,
            flows_not_reset: self.resets.not_reset
                + if is_reset_due { self.ledger.open() } else { 0 },
            not_reset: self.resets.examples.clone(),
            held_by: held_by.map(|(verdict, _)| verdict),
            held_by_flow: held_by.map(|(_, flow)| flow),
            connections_accepted: self.connections_accepted,
            ..Drain::new(self.sandbox, outcome)
        };
        self.report.revise(|draft| *draft = drain);
    }
}
