//! What to change in a workload, from what was seen of its terminations.
//!
//! Where the evidence is thin, or no change is known to help, there is no advice.

mod change;

use drain_api::{
    gate::{DEFAULT_PORT, GateOutcome, Unproved},
    obstacle::{Obstacle, ObstacleKind},
    record::Outcome,
    termination::{Cost, PreStop, Protocol, Termination},
};

use self::change::may_be_a_monitor;
pub use self::change::{Advice, NewGate};
use crate::{
    label::{Label, Mode, Reason},
    spec::DEFAULT_GRACE_SECONDS,
};

/// What is kept of one workload's terminations: the newest of each kind.
#[derive(Default)]
pub struct Evidence {
    newest: Option<Termination>,
    failed: Option<Termination>,
    killed: Option<Termination>,
    lossy: Option<Termination>,
    /// It cut connections whose requests could not be seen.
    cut: Option<Termination>,
    /// The longest that traffic went on into a sleep.
    needed_ms: u64,
}

/// What the cluster says of the label now, for one namespace.
#[derive(Clone, Copy, Default)]
pub struct Labelling<'a> {
    /// `None` if that is not known.
    pub has_policy: Option<bool>,
    pub of_namespace: Option<&'a String>,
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
            (&mut self.cut, cost.connections_cut > Some(0)),
        ] {
            let is_newer =
                kept.as_ref().is_none_or(|kept| kept.ended_at_ms <= termination.ended_at_ms);
            if qualifies && is_newer {
                *kept = Some(termination.clone());
            }
        }
    }

    /// The worst thing first.
    pub fn advice(&self, labelling: Labelling<'_>) -> Option<Advice> {
        let newest = &self.newest.as_ref()?.cost;
        // What happened under another hook, or in a forced deletion, says nothing of this one.
        let current = |kept: &'_ Option<Termination>| {
            let cost = kept.as_ref().map(|termination| termination.cost.clone());
            cost.filter(|cost| protection(cost) == protection(newest) && !cost.was_forced)
        };
        let (failed, cut) = (current(&self.failed), current(&self.cut));
        let new_gate = new_gate(newest, labelling);
        let of_label = on_label(newest, failed.is_some(), labelling);
        if of_label.is_some() {
            return of_label;
        }
        if let Some(failed) = failed {
            return on_failure(&failed, new_gate);
        }
        let of_harm = (current(&self.killed).as_ref().map(on_sigkill))
            .or_else(|| self.lossy.as_ref().map(on_loss));
        match (of_harm, cut) {
            (Some(advice), _) => Some(advice),
            (None, Some(cut)) => on_cut(&cut, newest),
            (None, None) => self.on_time(newest, new_gate.ok()).or_else(|| {
                let is_protected =
                    |cost: &Cost| cost.pre_stop == PreStop::Gate || cost.moved.is_some();
                (is_protected(newest)
                    && self.failed.as_ref().is_some_and(|one| !is_protected(&one.cost)))
                .then_some(Advice::FailedBeforeGate)
            }),
        }
    }

    /// For a workload that harms no client.
    fn on_time(&self, cost: &Cost, new_gate: Option<NewGate>) -> Option<Advice> {
        use Protocol::{Http1, Http2, Tls};

        let has_only = |these: &[Protocol]| {
            !cost.protocols.is_empty() && cost.protocols.iter().all(|one| these.contains(one))
        };
        // `until=quiet` cuts a gRPC call, a stream and all UDP.
        let is_tls = has_only(&[Tls, Http1]) && cost.protocols.contains(&Tls);
        if let Some(gate) = &cost.gate {
            let has_slept = matches!(gate.outcome, GateOutcome::Slept | GateOutcome::Busy);
            if let Some(obstacle) = gate.obstacle.clone().filter(|_| has_slept) {
                return Some(Advice::NotMovedAtOnce(obstacle));
            }
            let held_on = gate.held_on.filter(|_| has_slept)?;
            let waits_for_tls = is_tls && held_on.why == Unproved::UnknownProtocol;
            return Some(if waits_for_tls {
                Advice::UntilQuiet(None)
            } else {
                Advice::GateSlept(held_on)
            });
        }
        let sleep = cost.sleep.filter(|_| cost.connections_cut.is_some())?;
        if sleep.outlasted {
            let of_tls = new_gate.filter(|_| is_tls).map(|gate| Advice::UntilQuiet(Some(gate)));
            let can_be_moved = cost.moved.is_none() && cost.left_alone_because.is_none();
            return of_tls
                .or((can_be_moved && has_only(&[Http1, Http2])).then_some(Advice::MoveClients));
        }
        let gate = new_gate?;
        let (sleep_ms, needed_seconds) = (sleep.sleep_ms, self.needed_ms.div_ceil(1000));
        (needed_seconds > 0 && needed_seconds.saturating_mul(2000) <= sleep_ms)
            .then_some(Advice::ReplaceLongSleep { gate, sleep_ms, needed_seconds })
    }
}

/// Its hook, and whether its clients were moved beside that.
fn protection(cost: &Cost) -> (PreStop, bool) {
    (cost.pre_stop, cost.moved.is_some())
}

/// How the pod could get the gate, or why the label would refuse that.
fn new_gate(cost: &Cost, labelling: Labelling<'_>) -> Result<NewGate, String> {
    let of_hooks = cost.do_hooks_differ.then(|| Reason::HooksDiffer.to_string());
    cost.left_alone_because.clone().or(of_hooks).map_or(Ok(()), Err)?;
    Ok(NewGate {
        is_by_label: labelling.has_policy == Some(true),
        sleep_ms: cost.sleep.map(|sleep| sleep.sleep_ms),
        grace_seconds: cost.grace_seconds.unwrap_or(DEFAULT_GRACE_SECONDS),
        port: cost.gate_port.unwrap_or(DEFAULT_PORT),
    })
}

/// For a pod that has the label and no gate.
fn on_label(cost: &Cost, has_failed: bool, labelling: Labelling<'_>) -> Option<Advice> {
    let label = Label::of(cost.label.as_ref(), labelling.of_namespace)
        .filter(|_| cost.pre_stop != PreStop::Gate)?;
    let replaces_sleep =
        cost.pre_stop == PreStop::Sleep && label.mode() == Some(Mode::ReplaceSleep);
    let needs_policy = cost.pre_stop == PreStop::None || replaces_sleep;
    let was_passed_over = label.is_on() && has_failed && cost.moved.is_none();
    let mistake = label.mistake(labelling.has_policy != Some(false) || !needs_policy);
    mistake.map(Advice::MendLabel).or(was_passed_over.then_some(Advice::AskWhyNoGate))
}

fn on_failure(cost: &Cost, new_gate: Result<NewGate, String>) -> Option<Advice> {
    let has_cut = |protocol| cost.cut_protocols.contains(&protocol);
    let has_cut_requests = has_cut(Protocol::Http1) || has_cut(Protocol::Http2);
    let has_refused = cost.connections_refused > Some(0);
    let gate = cost.gate.as_ref();
    let outcome = gate.map(|gate| gate.outcome);
    // A late move leaves the other remedies as they are.
    let is_a_bar = |obstacle: &Obstacle| obstacle.why > ObstacleKind::Headless;
    let bar = cost.obstacle().cloned().filter(|it| is_a_bar(it) || cost.moved.is_some());
    let unless_unfit = |advice| cost.left_alone_because.clone().map_or(advice, Advice::NoGateFits);
    Some(match cost.pre_stop {
        _ if outcome == Some(GateOutcome::Missed) => Advice::AskWhyMissed,
        _ if cost.requests_dropped > 0 => Advice::SendNoGoaway,
        // A flow of UDP stays with its pod, however long that waits.
        _ if has_cut(Protocol::Udp) && cost.protocols.iter().all(|&one| one == Protocol::Udp) => {
            return None;
        }
        _ if has_cut(Protocol::Stream) && !has_cut_requests && !has_refused => Advice::EndStreams,
        _ if has_cut_requests && !has_refused && bar.is_none() && cost.unmovable() > 0 => {
            Advice::CannotBeMoved
        }
        PreStop::None => new_gate.map_or_else(Advice::NoGateFits, Advice::AddGate),
        // While new connections still come, moving a client may only bring it back.
        PreStop::Sleep if has_refused => Advice::RaiseSleep,
        PreStop::Script if has_refused => unless_unfit(Advice::CallGate),
        PreStop::Script | PreStop::Sleep if !has_cut_requests => return None,
        PreStop::Script | PreStop::Sleep if cost.moved.is_none() => {
            unless_unfit(Advice::MoveClients)
        }
        PreStop::Script | PreStop::Sleep => {
            bar.map_or(Advice::AskWhoStayed, Advice::NotMovedAtOnce)
        }
        PreStop::Gate if let Some(obstacle) = bar => Advice::NotMovedAtOnce(obstacle),
        // What never stopped coming may be a monitor, which no wait would help.
        PreStop::Gate if has_refused => {
            let held_on = gate.and_then(|gate| gate.held_on);
            let has_slept = outcome != Some(GateOutcome::Drained);
            held_on
                .filter(|held_on| has_slept && may_be_a_monitor(held_on))
                .map_or(Advice::RaiseMin, Advice::GateSlept)
        }
        PreStop::Gate if has_cut_requests && outcome == Some(GateOutcome::Deadline) => {
            Advice::RaiseTimeout
        }
        PreStop::Gate => Advice::ReadEvents,
    })
}

fn on_cut(cost: &Cost, newest: &Cost) -> Option<Advice> {
    let has_cut = |protocol| cost.cut_protocols.contains(&protocol);
    if has_cut(Protocol::Stream) {
        Some(Advice::EndStreams)
    } else if has_cut(Protocol::Tls) || (has_cut(Protocol::Other) && cost.was_followed) {
        Some(Advice::CloseGracefully)
    } else {
        (!newest.was_followed && newest.pre_stop != PreStop::Gate).then_some(Advice::Follow)
    }
}

fn on_sigkill(cost: &Cost) -> Advice {
    match cost.gate.as_ref().map_or(0, |gate| gate.time.grace_taken_ms) {
        // kubelet counts in whole seconds.
        ..1000 => Advice::ExitAtSigterm,
        taken_ms => Advice::GiveGraceBack { seconds: taken_ms.div_ceil(1000) },
    }
}

fn on_loss(termination: &Termination) -> Advice {
    match termination.outcome {
        Outcome::Observed => Advice::Enforce,
        Outcome::Deadline => Advice::RaiseDeadline,
        _ => Advice::AskWhyBytesWereLost,
    }
}

#[cfg(test)]
mod tests;
