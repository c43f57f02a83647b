//! One hook's wait: from what was just seen, its outcome or when to look again. Pure.

use std::time::Duration;

use drain_api::gate::{GateOutcome, GateRun, HeldBy, Unproved};
use drain_core::{
    flow::Flow,
    gate::{Blocker, Gate, is_busy},
    hook::{Parameters, Until},
    time::{Uptime, millis},
};

use super::{proof::doubt, safe::Safe, snapshot::Snapshot};
use crate::model::HookFacts;

pub struct Seen<'a> {
    pub started: Uptime,
    /// Durations are counted from the start of the hook.
    pub now: Duration,
    pub snapshot: &'a Snapshot,
    pub facts: &'a HookFacts,
}

impl Seen<'_> {
    pub fn since_start(&self, at: Uptime) -> Duration {
        at.since(self.started)
    }

    /// When nothing will have arrived for `quiet`, if nothing more does.
    pub fn quiet_at(&self, quiet: Duration) -> Duration {
        self.snapshot.traffic.last.map_or(Duration::ZERO, |last| self.since_start(last + quiet))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Answer,
    /// Nothing but a change in the flows can end the wait before this.
    LookAgainBy(Duration),
}

/// A hook's parameters as its pod allows them. None is longer than the next.
#[derive(Clone, Copy)]
pub struct Limits {
    pub min: Duration,
    pub sleep: Duration,
    pub timeout: Duration,
}

impl Limits {
    fn new(parameters: &Parameters, facts: &HookFacts) -> Self {
        let grace = Duration::from_secs(facts.grace_seconds);
        let mut timeout = parameters.timeout_within(grace);
        // It may be a restart of a server that hangs.
        if !facts.is_terminating {
            timeout = timeout.min(parameters.sleep);
        }
        Self {
            min: parameters.min.min(timeout),
            sleep: parameters.sleep_within(grace).min(timeout),
            timeout,
        }
    }
}

pub struct Wait {
    parameters: Parameters,
    rule: Rule,
}

enum Rule {
    Safe(Safe),
    QuietOrIdle(Gate),
}

impl Wait {
    pub fn new(parameters: Parameters) -> Self {
        let rule = match parameters.until {
            Until::Safe => Rule::Safe(Safe::default()),
            Until::Quiet | Until::Idle => Rule::QuietOrIdle(Gate::new(parameters.clone())),
        };
        Self { parameters, rule }
    }

    /// Keeps `run` up to date, and gives it its outcome before it says to answer.
    pub fn step(&mut self, seen: &Seen<'_>, run: &mut GateRun) -> Next {
        let Self { parameters, rule } = self;
        if seen.facts.is_opted_out {
            run.outcome = GateOutcome::OptedOut;
            return Next::Answer;
        }
        let limits = Limits::new(parameters, seen.facts);
        run.was_forced = seen.facts.is_forced;
        run.unserved_ports = parameters.ports.clone();
        run.unserved_ports.retain(|&port| !seen.snapshot.serves(port));
        let outcome = match rule {
            Rule::Safe(safe) => safe.step(seen, parameters, limits, run),
            Rule::QuietOrIdle(gate) => step_quiet_or_idle(gate, seen, parameters, limits, run),
        };
        if let Some(reason) = &seen.facts.release {
            (run.outcome, run.reason) = (GateOutcome::Released, Some(reason.clone()));
            return Next::Answer;
        }
        if let Some(outcome) = outcome {
            if outcome == GateOutcome::Drained {
                run.saved_ms = millis(limits.sleep.saturating_sub(seen.now));
            }
            let reasons: Vec<_> = run.unproved.iter().map(ToString::to_string).collect();
            (run.outcome, run.reason) =
                (outcome, (!reasons.is_empty()).then(|| reasons.join("; ")));
            return Next::Answer;
        }
        let traffic = &seen.snapshot.traffic;
        let ends = [traffic.last_connection + parameters.quiet, traffic.expected_until];
        let milestones = ends.map(|at| seen.since_start(at)).into_iter().chain([
            seen.quiet_at(parameters.quiet),
            parameters.quiet,
            limits.min,
            limits.sleep,
        ]);
        Next::LookAgainBy(
            milestones.filter(|&at| at > seen.now).fold(limits.timeout, Duration::min),
        )
    }
}

fn step_quiet_or_idle(
    gate: &mut Gate,
    seen: &Seen<'_>,
    parameters: &Parameters,
    limits: Limits,
    run: &mut GateRun,
) -> Option<GateOutcome> {
    let Snapshot { inbound, http, traffic, .. } = seen.snapshot;
    run.set_busy(inbound.iter().filter(|flow| is_busy(flow, parameters)).map(Flow::connection));
    let Some(blocker) = gate.blocker(seen.now, seen.since_start(traffic.last_connection), inbound)
    else {
        run.unproved = Vec::from_iter((run.busy_connections > 0).then_some(Unproved::Arrivals));
        return Some(if run.busy_connections == 0 {
            GateOutcome::Drained
        } else {
            GateOutcome::Busy
        });
    };
    let unproved;
    (run.held_by, run.held_by_flow, unproved) = match blocker {
        Blocker::Min => (Some(HeldBy::Min), None, None),
        Blocker::Arrivals => (Some(HeldBy::Arrivals), None, Some(Unproved::Arrivals)),
        Blocker::Request(flow) => {
            let stage = http.get(&flow.cookie).map(|http| http.stage);
            let is_reading = flow.info.since_data_sent < parameters.request_timeout;
            let of_flow = doubt(flow, stage, is_reading, Duration::MAX);
            // Under `idle` it is one request after another that holds the gate.
            let why =
                of_flow.filter(|_| parameters.until == Until::Quiet).unwrap_or(Unproved::Arrivals);
            (Some(HeldBy::Request), Some(flow.connection()), Some(why))
        }
    };
    run.unproved = Vec::from_iter(unproved);
    let outcome =
        if seen.facts.is_terminating { GateOutcome::Deadline } else { GateOutcome::Slept };
    (seen.now >= limits.timeout).then_some(outcome)
}

#[cfg(test)]
mod tests;
