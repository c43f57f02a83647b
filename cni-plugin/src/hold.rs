//! The one hold loop. eBPF and the kernel's obituaries wake it; a snapshot has the last word.

use std::{io, os::fd::AsFd, time::Duration};

use drain_core::{
    attachment::Attachment,
    client::wait_readable,
    diag::{self, Diag, Obituaries},
    flow::Flow,
    netns::Netns,
    protocol::Fault,
    record::{Drain, Outcome, Sandbox},
    settings::{Policy, Settings},
    time::{Uptime, millis},
    value::Warning,
};

use crate::{
    agent::Agent,
    clock::SharedClock,
    fail_open,
    ledger::Ledger,
    log,
    outcome::{Attempts, Conclusion, End, conclude},
    peers,
};

/// However many wake-ups come, snapshots are at least this far apart.
const SHORTEST_TICK: Duration = Duration::from_millis(5);

/// The time for telling the peers, out of the 1 s by which a DEL may pass its deadline.
const RESET_BUDGET: Duration = Duration::from_millis(750);

pub struct Hold<'a> {
    netns: &'a Netns,
    sandbox: &'a Sandbox,
    settings: Settings,
    agent: &'a mut Agent,
    clock: &'a mut SharedClock,
    diag: Diag,
    obituaries: Obituaries,
    attachment: Attachment,
    ledger: Ledger,
    has_waited: bool,
    tick: Duration,
}

impl<'a> Hold<'a> {
    pub fn open(
        netns: &'a Netns,
        sandbox: &'a Sandbox,
        settings: Settings,
        agent: &'a mut Agent,
        clock: &'a mut SharedClock,
    ) -> io::Result<Self> {
        // Subscribed before the first snapshot, so that no flow can vanish unexplained.
        let (obituaries, diag) = netns.enter(|| Ok((Obituaries::open()?, Diag::open()?)))?;
        let (attachment, ledger) = Default::default();
        Ok(Self {
            netns,
            sandbox,
            settings,
            agent,
            clock,
            diag,
            obituaries,
            attachment,
            ledger,
            has_waited: false,
            tick: Duration::ZERO,
        })
    }

    pub fn run(mut self) -> io::Result<Drain> {
        self.snapshot(true)?;
        self.agent.await_first_directive();
        self.take_agents_settings()?;
        let end = loop {
            match self.decide() {
                Ok(limit) => self.wait(limit)?,
                Err(end) => break end,
            }
        };
        log::warnings(&self.policy().1);

        let waited = self.clock.started().elapsed();
        let budget = Uptime::now() + RESET_BUDGET;
        if !self.has_waited {
            // A retry may have begun after the deadline.
            fail_open::watchdog(Uptime::now());
        }
        let is_exempt = matches!(end, End::Exempt(_));
        let flows_reset =
            if self.settings.reset && !is_exempt { self.tell_peers(budget) } else { 0 };
        self.clock.await_turn(budget);
        Ok(Drain { flows_reset, ..self.account(end, waited) })
    }

    /// Only now, and never in mid-hold: a change to `observe` would drop the peers unwarned.
    fn take_agents_settings(&mut self) -> io::Result<()> {
        let Some(entry) = &self.agent.directive().entry else { return Ok(()) };
        let newer = Settings { run_dir: self.settings.run_dir.clone(), ..entry.settings().0 };
        if newer != self.settings {
            self.settings = newer;
            self.snapshot(false)?;
        }
        Ok(())
    }

    /// The time until which to wait, or the reason not to.
    fn decide(&mut self) -> Result<Uptime, End> {
        self.clock.wind_back(self.agent.directive().held_since);
        let deadline = match self.policy().0 {
            Policy::OptedOut => return Err(End::Exempt(Outcome::OptedOut)),
            Policy::Observe => return Err(End::Exempt(Outcome::Observed)),
            Policy::Hold { deadline } => self.clock.started() + deadline,
        };
        let (limit, end) = match &self.agent.directive().release {
            Some(release) if release.at < deadline => {
                (release.at, End::Released(release.reason.clone()))
            }
            _ => (deadline, End::Deadline),
        };
        let is_over = Uptime::now() >= limit;
        if !self.ledger.is_waiting() {
            // A second DEL that reached the limit first has reset the flows.
            let was_cut = is_over && self.has_waited && self.ledger.totals().was_reset;
            return Err(if was_cut { end } else { End::NothingHolds });
        }
        if is_over { Err(end) } else { Ok(limit) }
    }

    fn policy(&self) -> (Policy, Vec<Warning>) {
        let annotations =
            self.agent.directive().annotations.as_ref().unwrap_or(&self.sandbox.annotations);
        self.settings.policy(&self.sandbox.name.namespace, annotations)
    }

    /// Waits for a reason to look again, and looks.
    fn wait(&mut self, limit: Uptime) -> io::Result<()> {
        fail_open::watchdog(limit);
        if !std::mem::replace(&mut self.has_waited, true) {
            let longest = self.settings.deadline.max(self.settings.max_deadline);
            self.clock.start(longest, self.ledger.owed_at_start(), self.agent);
            self.agent.hold(self.clock.started());
        }
        self.agent.reconnect();
        self.send_keepalives(limit);

        let began = Uptime::now();
        let tick = limit.min(began + self.ledger.patience().unwrap_or(self.tick).min(self.tick));
        let mut due = tick;
        while Uptime::now() < due
            && wait_readable(self.agent.fd().into_iter().chain([self.obituaries.as_fd()]), due)?
        {
            self.ledger.bury(self.obituaries.read()?);
            if !self.ledger.is_waiting() {
                due = began;
            } else if self.has_news_from_agent() {
                due = due.min(began + SHORTEST_TICK);
            }
        }
        // Reading the link can wait on the rtnl lock, which the path to a prompt exit must not.
        self.snapshot(due == tick)
    }

    fn has_news_from_agent(&mut self) -> bool {
        let mut before = self.agent.directive().clone();
        if !self.agent.poll() {
            return false;
        }
        let now = self.agent.directive();
        before.flows = now.flows;
        before != *now || now.flows.is_some_and(|flows| flows <= self.ledger.bystanders())
    }

    fn snapshot(&mut self, read_link: bool) -> io::Result<()> {
        let began = Uptime::now();
        let flows = self.diag.snapshot(self.ledger.states_that_settle())?;
        self.tick = diag::tick(began.elapsed());
        if read_link && flows.iter().any(Flow::is_live) {
            self.attachment = self.netns.enter(|| Attachment::read(&self.sandbox.key.ifname))?;
        }
        self.ledger.update(flows, &self.attachment, &self.settings, Uptime::now());
        self.ledger.bury(self.obituaries.read()?);
        Ok(())
    }

    fn send_keepalives(&mut self, limit: Uptime) {
        let now = Uptime::now();
        let quiet = self.ledger.due_for_keepalive(&self.settings, now);
        if !quiet.is_empty() {
            // Without them the kernel's own probes still tell, only later.
            let sent = peers::keep_alive(self.netns, &quiet, limit).unwrap_or_default();
            self.ledger.note_keepalives(&sent);
        }
    }

    fn tell_peers(&mut self, limit: Uptime) -> usize {
        let flows = self.ledger.left_open();
        if flows.is_empty() {
            return 0;
        }
        let ifname = &self.sandbox.key.ifname;
        if let Err(error) = peers::reset(self.netns, ifname, &mut self.diag, &flows, limit) {
            self.agent.fault(Fault::Reset, format!("some peers may not have been told: {error:#}"));
        }
        self.ledger.correct_losses(self.obituaries.read().unwrap_or_default());
        flows.len()
    }

    fn account(&self, end: End, waited: Duration) -> Drain {
        let totals = self.ledger.totals();
        let seen = self.ledger.owed_at_start();
        let first = self.clock.inherited().unwrap_or(seen);
        let attempts = Attempts {
            have_waited: self.has_waited || self.clock.inherited().is_some(),
            missed_a_flow: seen.flows < first.flows,
        };
        let Conclusion { outcome, reason, bytes_lost } = conclude(end, &totals, attempts);
        Drain {
            reason,
            waited_ms: if attempts.have_waited { millis(waited) } else { 0 },
            bytes_queued: first.bytes,
            bytes_lost,
            flows: totals.flows,
            ..Drain::new(self.sandbox, outcome)
        }
    }
}
