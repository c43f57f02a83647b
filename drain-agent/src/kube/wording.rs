//! The reason and the words of each Event that the agent leaves.

use drain_api::{
    advice::{Evidence, Labelling},
    flow::Verdict,
    gate::{GateOutcome, GateRun, Route, Unproved},
    termination::{Cost, PreStop, Termination},
};
use drain_core::{
    record::{Drain, Outcome, PodName, label},
    time::seconds,
};

use crate::journal::Notice;

pub const TERMINATED: &str = "Terminated";

pub struct PodEvent {
    pub pod: PodName,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
    /// For `kubectl cni-drain`, where it cannot ask the agent.
    pub record: Option<Termination>,
}

impl PodEvent {
    pub fn warning(pod: PodName, reason: &'static str, message: String) -> Self {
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
                    "{} connections arrived after the gate opened; something still routes to the pod: raise quiet, or set min",
                    run.late_connections
                );
                Some(Self::warning(run.name, "GateOpenedEarly", message))
            }
            Notice::BadHooks { pod, problems } => {
                Some(Self::warning(pod, "GateMisconfigured", problems.join("; ")))
            }
            Notice::GateFailed { pod, problem } => Some(Self::warning(pod, "GateFailed", problem)),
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
    Some(PodEvent { record: Some((&drain).into()), pod: drain.name, is_warning, reason, message })
}

fn requests_failed(drain: &Drain) -> PodEvent {
    let (termination, mut evidence) = (Termination::from(drain), Evidence::default());
    evidence.add(&termination);
    let advice = evidence.advice(Labelling::default()).map(|advice| format!("; {advice}"));
    let message =
        format!("its termination {}{}", drain.cost.failures(), advice.unwrap_or_default());
    PodEvent {
        record: Some(termination),
        ..PodEvent::warning(drain.name.clone(), "RequestsFailed", message)
    }
}

/// It carries the record. A pod with no hook and no client has nothing to tell.
fn terminated(drain: &Drain) -> Option<PodEvent> {
    let Cost { timeline, pre_stop, connections_cut, .. } = &*drain.cost;
    let took = seconds(timeline.duration_ms()?);
    let has_news = *pre_stop != PreStop::None
        || timeline.last_arrival_at_ms.is_some()
        || *connections_cut > Some(0)
        || timeline.sigkill == Some(true);
    has_news.then(|| PodEvent {
        pod: drain.name.clone(),
        is_warning: false,
        reason: TERMINATED,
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
            return Some(PodEvent::warning(run.name, "GateMissed", message));
        }
        GateOutcome::Drained | GateOutcome::Slept if run.is_warning() => "GateMisconfigured",
        GateOutcome::Drained => "GateOpened",
        GateOutcome::Slept => "GateSlept",
        GateOutcome::Busy => "GateOpenedBusy",
        GateOutcome::Deadline => "GateTimedOut",
        GateOutcome::Released => "GateReleased",
        GateOutcome::Unknown => "GateFailed",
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
    for remedy in remedies(&run) {
        message += &format!("; {remedy}");
    }
    Some(PodEvent { is_warning: run.is_warning(), pod: run.name, reason, message, record: None })
}

fn remedies(run: &GateRun) -> Vec<String> {
    let mut remedies = Vec::new();
    if !run.unserved_ports.is_empty() {
        remedies.push(format!(
            "nothing listens on port {}: name the container's port in ports, not the Service's",
            listed(&run.unserved_ports)
        ));
    }
    if run.route == Route::Dropped {
        remedies.push("the hook never reached the gate, so the agent ended it on the node, and kubelet reports it as failed: have the pod's firewall or security group let the node reach the hook's port".to_owned());
    }
    if matches!(run.outcome, GateOutcome::Drained | GateOutcome::Released) {
        return remedies;
    }
    if run.was_forced {
        remedies.push("the deletion cut the pod's grace period short".to_owned());
        return remedies;
    }
    if !run.forwarded_ports.is_empty() {
        remedies.push(format!(
            "all ports counted, because a proxy in the pod may serve the clients of port {}",
            listed(&run.forwarded_ports)
        ));
    }
    let is_late = run.outcome == GateOutcome::Deadline;
    let not_moved = run.not_moved;
    for (count, why) in [
        (
            not_moved.unknown_protocol,
            "they are not cleartext HTTP: have the server close them gracefully at SIGTERM, or limit their age",
        ),
        (
            not_moved.no_header,
            "their responses have no Date and no Connection: keep-alive: have the server send either",
        ),
        (not_moved.ignored, "their clients ignored Connection: close, or the GOAWAY"),
        (
            not_moved.no_goaway,
            "they are HTTP/2 and got no GOAWAY: that takes keepAlive=close and a deleted pod, and the agent's log names any other cause",
        ),
    ] {
        remedies.extend(
            (count > 0).then(|| format!("{count} connections could not be moved, because {why}")),
        );
    }
    let of_unproved = run.unproved.iter().filter_map(|unproved| match unproved {
        Unproved::Request if is_late => Some("raise timeout and terminationGracePeriodSeconds"),
        Unproved::Download if is_late => Some("if that response ends by itself, it needs a longer grace period"),
        Unproved::Arrivals if !run.forwarded_ports.is_empty() => None,
        Unproved::Arrivals => Some(
            "leave out scrapes and health checks with ports, set sleep above the time that balancers take to hear of a deletion, and keep another replica ready",
        ),
        Unproved::Unwatched => Some("`drain-agent doctor POD` on the node tests a pod's filters"),
        Unproved::Stream => Some("have the server end its streams at SIGTERM"),
        _ => None,
    });
    remedies.extend(of_unproved.map(str::to_owned));
    remedies
}

fn listed(ports: &[u16]) -> String {
    Vec::from_iter(ports.iter().map(u16::to_string)).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_timeout_is_advised_only_where_it_would_help() {
        for (unproved, was_forced, is_advised) in [
            (Unproved::Request, false, true),
            (Unproved::Request, true, false),
            (Unproved::Arrivals, false, false),
            (Unproved::Stream, false, false),
            (Unproved::Download, false, false),
            (Unproved::StalledReader, false, false),
        ] {
            let outcome = GateOutcome::Deadline;
            let run =
                GateRun { outcome, unproved: vec![unproved], was_forced, ..GateRun::default() };
            let message = gate_opened(run).unwrap().message;
            assert_eq!(message.contains("raise timeout"), is_advised, "{message}");
        }
    }
}
