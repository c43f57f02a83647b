//! The reason and the words of each Event that the agent leaves.

use drain_api::{
    flow::Verdict,
    gate::{GateOutcome, GateRun},
};
use drain_core::{
    record::{Drain, Outcome, PodName, label},
    time::seconds,
};

use crate::journal::Notice;

pub struct PodEvent {
    pub pod: PodName,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl PodEvent {
    pub fn warning(pod: PodName, reason: &'static str, message: String) -> Self {
        Self { pod, is_warning: true, reason, message }
    }

    /// `None` for what is not worth an Event.
    pub fn of(notice: Notice) -> Option<Self> {
        match notice {
            Notice::Drained(drain) => drained(drain),
            Notice::GateOpened(run) => gate_opened(run),
            Notice::LateConnections(run) => {
                let message = format!(
                    "{} connections arrived after the gate opened; something still routes to the pod: raise quiet, or set min",
                    run.late_connections
                );
                Some(Self::warning(run.name, "GateOpenedEarly", message))
            }
            Notice::BadHooks { pod, problems } => {
                Some(Self::warning(pod, "GateMisconfigured", problems.join("; ")))
            }
            Notice::NoListener { pod, problem } => Some(Self::warning(pod, "GateFailed", problem)),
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
            "; it waited last for an open connection with nothing queued ({flow}), which something outside the containers keeps using: to let such pods go sooner, set idleAfter below the pauses in that traffic"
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
    let reason = if is_warning { "DrainIncomplete" } else { "Drained" };
    Some(PodEvent { pod: drain.name, is_warning, reason, message })
}

fn gate_opened(run: GateRun) -> Option<PodEvent> {
    let (reason, remedy) = match run.outcome {
        GateOutcome::Drained => ("GateOpened", ""),
        GateOutcome::Busy => (
            "GateOpenedBusy",
            "; SIGTERM cuts busy keep-alive connections: stop the server gracefully, or set until=idle and limit connection age",
        ),
        GateOutcome::Deadline => (
            "GateTimedOut",
            "; raise timeout and terminationGracePeriodSeconds, or leave out scrapes and health checks with ports",
        ),
        GateOutcome::Released => ("GateReleased", ""),
        GateOutcome::OptedOut | GateOutcome::NotDeleting | GateOutcome::Unknown => return None,
    };
    let mut message =
        format!("outcome {}: waited {:.1}s", label(run.outcome), seconds(run.waited_ms));
    match (run.held_by_flow, run.held_by) {
        (Some(flow), _) => message += &format!(", last for a request from {flow}"),
        (None, Some(held_by)) => message += &format!(", last for {}", label(held_by)),
        (None, None) => {}
    }
    message += &format!(", {} connections busy", run.busy_connections);
    if let Some(why) = &run.reason {
        message += &format!(" ({why})");
    }
    let is_warning = run.outcome != GateOutcome::Drained;
    Some(PodEvent { pod: run.name, is_warning, reason, message: message + remedy })
}
