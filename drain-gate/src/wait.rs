//! One hook's wait: from each reading, whether to answer or when to look again.

use std::time::Duration;

use drain_api::{
    gate::{GateOutcome, GateRun, HeldOn, Route, TimeUse, Unproved},
    time::{Uptime, millis},
};
use drain_pod::{
    control::Control,
    destination::Destination,
    limits::Limits,
    parameters::{KeepAlive, Parameters, Until},
};
use drain_wire::pod::Tables;

use crate::{
    ArrivalSelector, HookCall, HookFacts, Reading,
    added::AddedWait,
    look::{Held, Judgement, Look},
    moving::{Mover, Moves, Shifter},
    quiet::Gate,
    safe::Safe,
    snapshot::Snapshot,
    traffic::Traffic,
};

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Answer,
    /// Nothing but a change in the flows or the facts can end the wait before this.
    LookAgainBy(Uptime),
}

#[derive(Default)]
pub struct Wait {
    call: HookCall,
    selector: ArrivalSelector,
    safe: Safe,
    /// The rule of `until=quiet` and `until=idle`, which judges in place of `safe`.
    quiet: Option<Gate>,
    added: AddedWait,
    mover: Mover,
    /// The traffic up to the first look, and the connections that were open then.
    first: Option<(Traffic, u64)>,
    /// This field and those below it are as of the last look.
    traffic: Traffic,
    judgement: Judgement,
    held: Option<Held>,
    held_on: Option<HeldOn>,
    release: Option<String>,
    is_forced: bool,
    unserved_ports: Vec<u16>,
    forwarded_ports: Vec<u16>,
    waited: Duration,
    grace: Duration,
}

impl Wait {
    pub fn new(call: HookCall) -> Self {
        let HookCall { parameters, kubelet_cgroup, gate_port, .. } = call.clone();
        let ports = parameters.ports.clone();
        let selector = ArrivalSelector { kubelet_cgroup, gate_port, ports, ..Default::default() };
        let quiet = (parameters.until != Until::Safe).then(|| Gate::new(parameters));
        Self { call, selector, quiet, ..Self::default() }
    }

    pub fn look(&mut self, reading: Reading<'_>, facts: &HookFacts, now: Uptime) -> Next {
        let snapshot = Snapshot::new(reading, &mut self.selector, &self.call);
        self.step(&snapshot, facts, now)
    }

    /// In place of [`Self::look`], for a proxied call. It may be a stranger's, so it gets a sleep,
    /// which reads nothing and changes nothing.
    pub fn sleep(&mut self, facts: &HookFacts, now: Uptime) -> Next {
        self.step(&Snapshot::default(), facts, now)
    }

    /// For a netns that could not be read. That proves nothing, so the hook is a sleep.
    pub fn after_failed_look(&self, facts: &HookFacts, now: Uptime) -> Next {
        let end = self.call.started + Limits::new(&self.call.parameters, facts.grace()).sleep;
        if now < end && facts.release.is_none() { Next::LookAgainBy(end) } else { Next::Answer }
    }

    /// Whether the pod had no hook before.
    pub fn is_added(&self) -> bool {
        self.call.parameters.control == Control::NoHook
    }

    /// What the filters should do, as of the last look.
    pub fn moves(&self) -> &Moves {
        &self.mover.moves
    }

    /// For the looks from now on. Until it is called, nothing stands in the way of a move.
    pub fn set_destination(&mut self, destination: Destination) {
        self.mover.set_destination(destination);
    }

    /// For the looks from now on.
    pub fn set_shifter(&mut self, shifter: Shifter) {
        self.mover.shifter = shifter;
    }

    /// The record for users, as of the last look. `run` says whose it is.
    pub fn record(&self, run: GateRun) -> Answered {
        let Judgement { outcome, unproved, busy, busy_connections, .. } = self.judgement.clone();
        let reasons = Vec::from_iter(unproved.iter().map(ToString::to_string));
        let why_unproved = (outcome.is_some() && !reasons.is_empty()).then(|| reasons.join("; "));
        let (before, open) = self.first.unwrap_or_default();
        let sent_close = self.traffic.sent_close.saturating_sub(before.sent_close);
        let (connections_moved, not_moved) = self.mover.counts(sent_close);
        let waited = self.waited.max(Duration::from_millis(run.waited_ms));
        let (saved, time) = time_use(&self.call.parameters, self.grace, waited);
        let has_run_its_course =
            outcome.is_some_and(|outcome| outcome.ends_the_pod()) && self.release.is_none();
        let run = GateRun {
            outcome: outcome.unwrap_or_default(),
            reason: self.release.clone().or(why_unproved),
            held_by: self.held.map(|held| held.by),
            held_by_flow: self.held.and_then(|held| held.flow),
            busy_connections,
            busy,
            is_from_pod: self.call.is_from_pod,
            route: self.call.route,
            unproved,
            forwarded_ports: self.forwarded_ports.clone(),
            unserved_ports: self.unserved_ports.clone(),
            was_forced: self.is_forced,
            connections_served: open + self.traffic.accepted().saturating_sub(before.accepted()),
            saved_ms: if has_run_its_course { millis(saved) } else { 0 },
            time,
            held_on: self.held_on,
            connections_moved,
            connections_not_moved: not_moved.total(),
            not_moved,
            ..run
        };
        let is_from_label = self.call.parameters.control != Control::OwnHook;
        Answered {
            run,
            is_from_label,
            selector: self.selector.clone(),
            connections: self.traffic.connections,
        }
    }

    fn step(&mut self, snapshot: &Snapshot, facts: &HookFacts, now: Uptime) -> Next {
        let Self { call, safe, quiet, added, mover, .. } = self;
        self.traffic = snapshot.traffic;
        self.first.get_or_insert((snapshot.traffic, snapshot.inbound.len() as u64));
        mover.moves = Moves::default();
        let (parameters, started) = (&call.parameters, call.started);
        let is_needless = parameters.control == Control::NoHook && !facts.is_terminating;
        if facts.is_opted_out || is_needless {
            let outcome =
                if is_needless { GateOutcome::NotDeleting } else { GateOutcome::OptedOut };
            self.judgement.outcome = Some(outcome);
            return Next::Answer;
        }
        let limits = Limits::new(parameters, facts.grace());
        let (now, is_proxied) = (now.since(started), call.route == Route::Proxied);
        let is_dropped = call.route == Route::Dropped;
        let was_dropped_outside = is_dropped && facts.has_filters && !call.was_seen_by_filters;
        let filters_saw_hook =
            (facts.has_filters && !was_dropped_outside).then_some(call.was_seen_by_filters);
        // The shifter stays for the pod's life, and must see every segment.
        let may_insert = parameters.keep_alive == KeepAlive::Close
            && facts.is_terminating
            && filters_saw_hook != Some(false)
            && mover.shifter != Shifter::Refused;
        let look = Look {
            parameters,
            limits,
            started,
            now,
            snapshot,
            facts,
            filters_saw_hook,
            may_insert,
            has_cloud_balancer: call.hints.has_cloud_balancer,
        };
        self.judgement = match quiet {
            _ if is_proxied => Judgement::of_sleep(&look, Unproved::Proxied),
            _ if parameters.control == Control::Kept => {
                let is_over = now >= limits.sleep || snapshot.serves_nothing();
                Judgement { outcome: is_over.then_some(GateOutcome::Slept), ..Judgement::default() }
            }
            // Its packets may all be taken to a kernel of its own, as under Kata.
            _ if is_dropped && !was_dropped_outside && snapshot.serves_nothing() => {
                Judgement::of_sleep(&look, Unproved::Unwatched)
            }
            None => safe.judge(&look),
            Some(gate) => gate.judge(&look),
        };
        // A pod that lives on could otherwise keep it up for ever, by calling again and again.
        let may_move = (facts.is_terminating || !call.is_from_pod) && !is_proxied;
        if may_move {
            mover.take_look(&look);
            mover.amend(&mut self.judgement, &look);
            if parameters.control == Control::NoHook && quiet.is_none() {
                added.amend(&mut self.judgement, &look, mover.destination());
            }
        }
        // Containers that stopped together before the label still do.
        if facts.has_twin_ended && parameters.control != Control::OwnHook {
            self.judgement.outcome.get_or_insert(GateOutcome::Busy);
        }
        if let Some(held) = self.judgement.held {
            (self.held, self.held_on) = (Some(held), held.on(snapshot, &self.judgement.unproved));
        }
        self.is_forced = facts.is_forced;
        (self.waited, self.grace) = (look.now, Duration::from_secs(facts.grace_seconds));
        self.unserved_ports.clone_from(&parameters.ports);
        self.forwarded_ports.clone_from(&snapshot.forwarded_ports);
        let is_served =
            |port| is_proxied || snapshot.serves(port) || snapshot.forwarded_ports.contains(&port);
        self.unserved_ports.retain(|&port| !is_served(port));
        if facts.release.is_some() {
            self.release.clone_from(&facts.release);
            self.judgement.outcome = Some(GateOutcome::Released);
        }
        if self.judgement.outcome.is_some() {
            return Next::Answer;
        }
        if may_move {
            mover.plan(&look, &self.selector.left_out);
        }
        Next::LookAgainBy(started + look.next_milestone())
    }
}

/// The time that a wait has saved, and what it has cost.
fn time_use(parameters: &Parameters, grace: Duration, waited: Duration) -> (Duration, TimeUse) {
    // kubelet cuts a sleep short at the end of the grace period.
    let before = parameters.sleep_before().map(|sleep| sleep.min(grace));
    let added = waited.saturating_sub(before.unwrap_or_default());
    let raised_by = parameters.reserve.map_or(Duration::ZERO, |own| grace.saturating_sub(own));
    let time = TimeUse {
        sleep_before_ms: before.map(millis),
        added_ms: before.map_or(0, |_| millis(added)),
        grace_taken_ms: millis(added.saturating_sub(raised_by)),
    };
    (before.unwrap_or_default().saturating_sub(waited), time)
}

/// A hook that was answered, kept to count the connections that come too late.
#[derive(Clone, Debug, Default)]
pub struct Answered {
    pub run: GateRun,
    is_from_label: bool,
    selector: ArrivalSelector,
    connections: u64,
}

impl Answered {
    /// Whether the pod's other hooks from the label should be answered too. In a pod that nobody
    /// deleted they may be for another container's restart, which has a sleep of its own.
    pub fn ends_twins(&self, is_terminating: bool) -> bool {
        let outcome = self.run.outcome;
        self.is_from_label
            && (outcome == GateOutcome::Drained || (is_terminating && outcome.ends_the_pod()))
    }

    /// The run with its late connections filled in, if it had any. A proxied call has counted none
    /// to compare with.
    pub fn with_late(self, tables: Tables<'_>) -> Option<GateRun> {
        let all = Traffic::of(tables, &self.selector).connections;
        let late_connections = all.saturating_sub(self.connections);
        (late_connections > 0 && self.run.route != Route::Proxied)
            .then_some(GateRun { late_connections, ..self.run })
    }
}

#[cfg(test)]
mod tests;
