//! The reason and the words of each Event that the agent leaves.

use drain_api::{
    drain::Drain,
    flow::Verdict,
    gate::{GateOutcome, GateRun},
    record::{Outcome, PodName, label},
    termination::{Cost, PreStop, Termination},
    time::seconds,
};
use drain_pod::{
    advice::{Evidence, Labelling},
    remedy,
};
use serde::Serialize;

use crate::journal::Notice;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Reason {
    /// A hold waited, and every byte was acknowledged.
    Drained,
    /// A hold lost bytes, reached its deadline, or could not reset a peer.
    DrainIncomplete,
    /// A gate ended early.
    GateOpened,
    /// A gate waited for its whole `sleep`. The message says what was unproved.
    GateSlept,
    /// A gate ended while clients were still sending.
    GateOpenedBusy,
    /// A gate reached its `timeout`.
    GateTimedOut,
    /// A gate was ended by hand, or by an evacuation.
    GateReleased,
    /// Connections arrived after a gate had ended.
    GateOpenedEarly,
    /// A hook has a mistake, a firewall drops it, or the app wants the gate's port.
    GateMisconfigured,
    /// The agent could not set a pod's gate up, or had to put its filters back.
    GateFailed,
    /// A pod had a hook, and no agent answered it.
    GateMissed,
    /// A terminating pod was seen to fail requests. The message has the report's advice.
    RequestsFailed,
    /// A deleted pod that had a hook or clients has ended. The Event carries its record.
    Terminated,
    /// The evacuator has force-deleted the pod.
    Evacuated,
    /// The evacuator would have force-deleted the pod.
    EvacuationDryRun,
}

pub struct PodEvent {
    pub pod: PodName,
    pub is_warning: bool,
    pub reason: Reason,
    pub message: String,
    /// For `kubectl cni-drain`, where it cannot ask the agent.
    pub record: Option<Termination>,
}

impl PodEvent {
    pub fn warning(pod: PodName, reason: Reason, message: String) -> Self {
        Self { pod, is_warning: true, reason, message, record: None }
    }

    /// `None` for what is not worth an Event.
    pub fn of(notice: Notice) -> Option<Self> {
        match notice {
            Notice::Drained(drain) => drained(drain),
            Notice::RequestsFailed(drain) => Some(requests_failed(&drain)),
            Notice::Terminated(drain) => terminated(&drain),
            Notice::GateOpened(run) => gate_opened(run),
            Notice::LateConnections(run) => {
                let message = format!(
                    "{} connections arrived after the gate opened; something still routes to the pod: {}",
                    run.late_connections,
                    remedy::RAISE_MIN
                );
                Some(Self::warning(run.name, Reason::GateOpenedEarly, message))
            }
            Notice::BadHooks { pod, problems } => {
                Some(Self::warning(pod, Reason::GateMisconfigured, problems.join("; ")))
            }
            Notice::GateFailed { pod, problem } => {
                Some(Self::warning(pod, Reason::GateFailed, problem))
            }
        }
    }
}

fn drained(drain: Drain) -> Option<PodEvent> {
    let lost_before = drain.bytes_lost_before_hold.unwrap_or(0);
    let has_lost = drain.bytes_lost.is_some_and(|bytes| bytes > 0)
        || lost_before > 0
        || drain.flows_not_reset > 0;
    if drain.waited_ms == 0 && !has_lost {
        return None;
    }
    let mut message = format!(
        "outcome {}: waited {:.1}s, {} bytes queued, {} lost",
        label(drain.outcome),
        seconds(drain.waited_ms),
        drain.bytes_queued,
        drain.bytes_lost.map_or("an unknown number".to_owned(), |bytes| bytes.to_string()),
    );
    if let Some(reason) = &drain.reason {
        message += &format!(" ({reason})");
    }
    if lost_before > 0 {
        message += &format!(
            "; {lost_before} bytes were lost before the hold, on sockets that closed with unread input or were reset"
        );
    }
    if let Some((Verdict::Active, flow)) = drain.held_by.zip(drain.held_by_flow) {
        message += &format!(
            "; it waited last for an open connection ({flow}), which something outside the containers keeps using: to let such pods go sooner, set idleAfter below the pauses in that traffic"
        );
    }
    if drain.flows_not_reset > 0 {
        let examples: Vec<_> = drain.not_reset.iter().take(3).map(ToString::to_string).collect();
        message += &format!(
            "; {} connections got no reset, so their peers may hang",
            drain.flows_not_reset
        );
        if !examples.is_empty() {
            message += &format!(", among them {}", examples.join(", "));
        }
    }
    let is_warning = has_lost || drain.outcome != Outcome::Drained;
    let reason = if is_warning { Reason::DrainIncomplete } else { Reason::Drained };
    Some(PodEvent { record: Some((&drain).into()), pod: drain.name, is_warning, reason, message })
}

fn requests_failed(drain: &Drain) -> PodEvent {
    let (termination, mut evidence) = (Termination::from(drain), Evidence::default());
    evidence.add(&termination);
    let mut message = format!("its termination {}", drain.cost.failures());
    if let Some(advice) = evidence.advice(Labelling::default()) {
        message += &format!("; {advice}");
        let has_command = evidence.command(&advice, Labelling::default()).is_some();
        message += if has_command { "; `kubectl cni-drain report` prints the command" } else { "" };
    }
    PodEvent {
        record: Some(termination),
        ..PodEvent::warning(drain.name.clone(), Reason::RequestsFailed, message)
    }
}

/// It carries the record. A pod with no hook and no client has nothing to tell.
fn terminated(drain: &Drain) -> Option<PodEvent> {
    let Cost { timeline, pre_stop, .. } = &*drain.cost;
    let took = seconds(timeline.duration_ms()?);
    let has_news = *pre_stop != PreStop::None
        || timeline.last_arrival_at_ms.is_some()
        || !drain.cost.doubts().is_empty()
        || timeline.sigkill == Some(true);
    has_news.then(|| PodEvent {
        pod: drain.name.clone(),
        is_warning: false,
        reason: Reason::Terminated,
        message: format!("its termination took {took:.1}s, and {}", drain.cost.failures()),
        record: Some(drain.into()),
    })
}

fn gate_opened(run: GateRun) -> Option<PodEvent> {
    let reason = match run.outcome {
        GateOutcome::OptedOut | GateOutcome::NotDeleting => return None,
        GateOutcome::Missed => {
            let why = run.reason.unwrap_or_default();
            let message =
                format!("outcome missed: {why}; `drain-agent doctor` on the node says more");
            return Some(PodEvent::warning(run.name, Reason::GateMissed, message));
        }
        GateOutcome::Drained | GateOutcome::Slept | GateOutcome::NoGain if run.is_warning() => {
            Reason::GateMisconfigured
        }
        GateOutcome::Drained | GateOutcome::NoGain => Reason::GateOpened,
        GateOutcome::Slept => Reason::GateSlept,
        GateOutcome::Busy => Reason::GateOpenedBusy,
        GateOutcome::Deadline => Reason::GateTimedOut,
        GateOutcome::Released => Reason::GateReleased,
        GateOutcome::Unknown => Reason::GateFailed,
    };
    let mut message =
        format!("outcome {}: waited {:.1}s", label(run.outcome), seconds(run.waited_ms));
    match (run.held_by_flow, run.held_by) {
        (Some(flow), Some(held_by)) => {
            message += &format!(", last for a {} from {flow}", label(held_by))
        }
        (None, Some(held_by)) => {
            message += &format!(", last for {}", label(held_by));
            message.extend(run.held_on.map(|held_on| format!(" {held_on}")));
        }
        (_, None) => {}
    }
    message += &format!(", {} connections busy", run.busy_connections);
    if run.connections_moved > 0 {
        message += &format!(", {} moved", run.connections_moved);
    }
    if let Some(why) = &run.reason {
        message += &format!(" ({why})");
    }
    for remedy in remedy::for_gate(&run) {
        message += &format!("; {remedy}");
    }
    Some(PodEvent { is_warning: run.is_warning(), pod: run.name, reason, message, record: None })
}
