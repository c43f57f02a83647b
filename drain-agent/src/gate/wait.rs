//! One hook's wait: from what was just seen, its outcome or when to look again. Pure.

use std::time::Duration;

use drain_api::gate::{GateOutcome, GateRun, HeldBy};
use drain_core::{
    flow::Flow,
    gate::{Blocker, Gate, is_busy},
    hook::Parameters,
};

use crate::model::HookFacts;

/// Times are counted from the start of the hook.
pub struct Seen<'a> {
    pub now: Duration,
    pub last_arrival: Duration,
    pub inbound: &'a [Flow],
    pub facts: &'a HookFacts,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Answer,
    /// Nothing but a change in the flows can end the wait before this.
    LookAgainBy(Duration),
}

pub struct Wait {
    parameters: Parameters,
    gate: Gate,
}

impl Wait {
    pub fn new(parameters: Parameters) -> Self {
        Self { gate: Gate::new(parameters.clone()), parameters }
    }

    /// Keeps `run` up to date, and gives it its outcome before it says to answer.
    pub fn step(&mut self, seen: &Seen<'_>, run: &mut GateRun) -> Next {
        let parameters = &self.parameters;
        let answer = |run: &mut GateRun, outcome| {
            run.outcome = outcome;
            Next::Answer
        };
        if seen.facts.is_opted_out {
            return answer(run, GateOutcome::OptedOut);
        }
        run.set_busy(
            seen.inbound.iter().filter(|flow| is_busy(flow, parameters)).map(Flow::connection),
        );
        if let Some(reason) = &seen.facts.release {
            run.reason = Some(reason.clone());
            return answer(run, GateOutcome::Released);
        }
        (run.held_by, run.held_by_flow) =
            match self.gate.blocker(seen.now, seen.last_arrival, seen.inbound) {
                None if run.busy_connections == 0 => return answer(run, GateOutcome::Drained),
                None => return answer(run, GateOutcome::Busy),
                Some(Blocker::Arrivals) => (Some(HeldBy::Arrivals), None),
                Some(Blocker::Min) => (Some(HeldBy::Min), None),
                Some(Blocker::Request(flow)) => (Some(HeldBy::Request), Some(flow.connection())),
            };
        let timeout = parameters.timeout_within(Duration::from_secs(seen.facts.grace_seconds));
        if seen.now >= timeout {
            return answer(run, GateOutcome::Deadline);
        }
        let milestones = [seen.last_arrival.saturating_add(parameters.quiet), parameters.min];
        Next::LookAgainBy(
            milestones.into_iter().filter(|&at| at > seen.now).fold(timeout, Duration::min),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_situation_has_its_outcome_or_its_next_look() {
        let secs = Duration::from_secs;
        let running = HookFacts { grace_seconds: 30, ..HookFacts::default() };
        let opted_out = HookFacts { is_opted_out: true, ..running.clone() };
        let released = HookFacts { release: Some("by hand".to_owned()), ..running.clone() };
        let sending = [Flow { unacknowledged: 100, ..Flow::example() }];
        for (now, last_arrival, inbound, facts, expected) in [
            (0, 0, &[][..], &running, Err(2)),
            (2, 0, &[], &running, Ok(GateOutcome::Drained)),
            (2, 1, &[], &running, Err(3)),
            (2, 0, &sending, &running, Err(25)),
            (25, 0, &sending, &running, Ok(GateOutcome::Deadline)),
            (24, 24, &[], &running, Err(25)),
            (0, 0, &sending, &opted_out, Ok(GateOutcome::OptedOut)),
            (0, 0, &sending, &released, Ok(GateOutcome::Released)),
        ] {
            let seen = Seen { now: secs(now), last_arrival: secs(last_arrival), inbound, facts };
            let mut run = GateRun::default();
            let found = match Wait::new(Parameters::default()).step(&seen, &mut run) {
                Next::Answer => Ok(run.outcome),
                Next::LookAgainBy(at) => Err(at.as_secs()),
            };
            assert_eq!(found, expected, "at {now} s");
        }
    }
}
