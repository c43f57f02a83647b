//! What to change in a workload, from what was seen of its terminations.
//!
//! Where the evidence is thin, there is no advice. Where only the app can help, there is no command.

mod causes;
mod change;

use std::fmt;

use drain_api::{
    doubt::Doubt,
    gate::GateOutcome,
    termination::{Cost, PreStop, Termination},
    time::seconds,
};

pub use self::change::{Change, Chart};
use crate::{
    label::{Label, Mode},
    remedy::UNSEEN_WORK,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advice {
    finding: String,
    change: Option<Change>,
    /// What the owner must know to be true, because no traffic shows it.
    condition: Option<String>,
}

/// What is kept of one workload's terminations: the newest of each kind.
#[derive(Default)]
pub struct Evidence {
    newest: Option<Termination>,
    failed: Option<Termination>,
    killed: Option<Termination>,
    lossy: Option<Termination>,
    in_doubt: Option<Termination>,
    /// The longest that traffic went on into a sleep.
    needed_ms: u64,
}

/// What the cluster says of cni-drain now, for one namespace.
#[derive(Clone, Copy, Default)]
pub struct Labelling<'a> {
    /// `None` if that is not known.
    pub has_policy: Option<bool>,
    pub of_namespace: Option<&'a String>,
    pub chart: Option<&'a Chart>,
}

impl Advice {
    fn new(finding: impl ToString, change: Change) -> Self {
        Self { change: Some(change), ..Self::note(finding) }
    }

    fn note(finding: impl ToString) -> Self {
        Self { finding: finding.to_string(), change: None, condition: None }
    }

    fn only(self, condition: impl ToString) -> Self {
        Self { condition: Some(condition.to_string()), ..self }
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.finding)?;
        self.change.iter().try_for_each(|change| write!(f, ": {change}"))?;
        self.condition.iter().try_for_each(|condition| write!(f, ", but only {condition}"))
    }
}

impl Evidence {
    pub fn add(&mut self, termination: &Termination) {
        let cost = &termination.cost;
        let needed_ms = cost.sleep.map_or(0, |sleep| sleep.sleep_ms.saturating_sub(sleep.idle_ms));
        self.needed_ms = self.needed_ms.max(needed_ms);
        for (kept, qualifies) in [
            (&mut self.newest, !cost.is_partial),
            (&mut self.failed, cost.failed_requests() > 0),
            (&mut self.killed, cost.timeline.sigkill == Some(true)),
            (&mut self.lossy, termination.bytes_lost > 0),
            (&mut self.in_doubt, !cost.doubts().is_empty()),
        ] {
            let is_newer =
                kept.as_ref().is_none_or(|kept| kept.ended_at_ms <= termination.ended_at_ms);
            if qualifies && is_newer {
                *kept = Some(termination.clone());
            }
        }
    }

    /// Of the newest termination that has any.
    pub fn doubts(&self) -> &[Doubt] {
        self.in_doubt.as_ref().map_or(&[], |termination| termination.cost.doubts())
    }

    /// The advice's change, as a command that can be pasted.
    pub fn command(&self, advice: &Advice, labelling: Labelling<'_>) -> Option<String> {
        advice.change.as_ref()?.command(self.newest.as_ref()?, labelling)
    }

    /// The worst thing first.
    pub fn advice(&self, labelling: Labelling<'_>) -> Option<Advice> {
        let newest = &self.newest.as_ref()?.cost;
        let [failed, killed, in_doubt] =
            [&self.failed, &self.killed, &self.in_doubt].map(|kept| still_true(kept, newest));
        let of_label = on_label(newest, failed.or(in_doubt).is_some(), labelling);
        if of_label.is_some() {
            return of_label;
        }
        if let Some(failed) = failed {
            return causes::of_failure(failed);
        }
        (killed.map(causes::of_sigkill))
            .or_else(|| self.lossy.as_ref().map(causes::of_loss))
            .or_else(|| Some(causes::of_doubt(in_doubt?, in_doubt?.doubts().first()?)))
            .or_else(|| self.on_time(newest))
            .or_else(|| self.on_the_past(newest))
    }

    /// For a workload that harms no client.
    fn on_time(&self, cost: &Cost) -> Option<Advice> {
        if let Some(gate) = &cost.gate {
            let has_slept = matches!(gate.outcome, GateOutcome::Slept | GateOutcome::Busy);
            let of_obstacle = gate.obstacle.as_ref().map(causes::not_moved_at_once);
            let of_traffic = gate.held_on.as_ref().map(causes::of_slow_gate);
            return of_obstacle.or(of_traffic).filter(|_| has_slept);
        }
        let sleep = cost
            .sleep
            .filter(|_| cost.doubts().is_empty() && causes::why_no_gate(cost).is_none())?;
        let needed_seconds = self.needed_ms.div_ceil(1000);
        (needed_seconds > 0 && needed_seconds.saturating_mul(2000) <= sleep.sleep_ms).then(|| {
            let finding =
                format!("it sleeps {} s, and needs {needed_seconds} s", seconds(sleep.sleep_ms));
            Advice::new(finding, Change::Gate(Mode::ReplaceSleep)).only(UNSEEN_WORK)
        })
    }

    /// Why the counts are not clean, though nothing is left to change.
    fn on_the_past(&self, newest: &Cost) -> Option<Advice> {
        let harmed = self.failed.as_ref().or(self.in_doubt.as_ref())?;
        Some(Advice::note(if harmed.cost.was_forced {
            "a deletion cut its grace period short, and no hook can make up for that"
        } else if protection(&harmed.cost) != protection(newest) {
            "these counts include pods from before its last change: --wait or --since leaves those out"
        } else {
            return None;
        }))
    }
}

/// What happened under another hook, or in a forced deletion, says nothing of the newest pod's.
fn still_true<'a>(kept: &'a Option<Termination>, newest: &Cost) -> Option<&'a Cost> {
    let cost = &kept.as_ref()?.cost;
    (protection(cost) == protection(newest) && !cost.was_forced).then_some(cost)
}

/// All that advice may have changed.
fn protection(cost: &Cost) -> impl PartialEq {
    let template = &cost.template;
    let settings = (&template.hooks, &template.gate_parameters, cost.grace_seconds);
    (cost.pre_stop, cost.moved.is_some(), cost.was_followed, settings)
}

/// For a pod that has the label and no gate. `may_have_failed` says that it would gain from one.
fn on_label(cost: &Cost, may_have_failed: bool, labelling: Labelling<'_>) -> Option<Advice> {
    let label = Label::of(cost.label.as_ref(), labelling.of_namespace)
        .filter(|_| cost.pre_stop != PreStop::Gate)?;
    let Some(mode) = label.mode() else {
        let change =
            if label.is_the_pods { Change::Gate(Mode::Enabled) } else { Change::LabelNamespace };
        return Some(Advice::new(
            format!("{label} is {:?}, which means nothing", label.value),
            change,
        ));
    };
    let is_waiting_for_a_hook = match cost.pre_stop {
        PreStop::None => mode != Mode::Off && may_have_failed && cost.left_alone_because.is_none(),
        PreStop::Sleep => mode == Mode::ReplaceSleep && labelling.has_policy == Some(false),
        PreStop::Script | PreStop::Gate => false,
    };
    match labelling.has_policy {
        _ if !is_waiting_for_a_hook => None,
        Some(false) if causes::why_no_gate(cost).is_none() => Some(Advice::new(
            format!("{label} changes no hook, as there is no policy"),
            Change::Gate(mode),
        )),
        Some(true) => Some(Advice::new(
            "its pod had no gate despite the label, and may be older than that",
            Change::Preview,
        )),
        _ => None,
    }
}

#[cfg(test)]
mod tests;
