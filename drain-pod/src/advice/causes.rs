//! What caused each kind of harm or doubt in one termination, and the change that removes it.

use drain_api::{
    doubt::Doubt,
    gate::{GateOutcome, HeldOn, PeerKind, Unproved},
    obstacle::{Obstacle, ObstacleKind},
    record::Outcome,
    termination::{Cost, PreStop, Protocol, Termination},
};

use super::{Advice, Change};
use crate::{
    label::{Mode, Reason},
    remedy::{CLOSE_GRACEFULLY, END_STREAMS, NAME_PORTS},
};

/// What a wait grows by at least, when nothing shows how long is enough.
const STEP_SECONDS: u64 = 15;

/// How long kube-proxy may take to hear of a deletion.
const USUAL_LAG_SECONDS: u64 = 3;

/// The most that a pod may ask for, unless the chart allows more.
const MAX_DEADLINE_SECONDS: u64 = 20;

/// These start a pod's replacement at once, so that an added wait lengthens no outage.
const PROMPT_KINDS: [&str; 4] = ["Deployment", "Rollout", "ReplicaSet", "Pod"];

pub fn of_failure(cost: &Cost) -> Option<Advice> {
    let has_cut = |protocol| cost.cut_protocols.contains(&protocol);
    let has_cut_requests = has_cut(Protocol::Http1) || has_cut(Protocol::Http2);
    let has_refused = cost.connections_refused > Some(0);
    let outcome = cost.gate.as_ref().map(|gate| gate.outcome);
    // A late move leaves the other remedies as they are.
    let is_a_bar = |obstacle: &&Obstacle| obstacle.why > ObstacleKind::Headless;
    let bar = cost.obstacle().filter(|it| is_a_bar(it) || cost.moved.is_some());
    Some(match cost.pre_stop {
        _ if outcome == Some(GateOutcome::Missed) => {
            Advice::new("its hook got no gate", Change::Doctor)
        }
        _ if cost.requests_dropped > 0 => {
            Advice::new("its clients drop calls at a GOAWAY", parameter("keepAlive", "http1", 0))
        }
        // A flow of UDP stays with its pod, however long that waits.
        _ if has_cut(Protocol::Udp) && cost.protocols.iter().all(|&one| one == Protocol::Udp) => {
            return None;
        }
        _ if has_cut(Protocol::Stream) && !has_cut_requests && !has_refused => cuts_streams(),
        _ if let Some(outage) =
            cost.doubts().iter().find(|it| matches!(it, Doubt::NoEndpoint { .. })) =>
        {
            Advice::new(outage, Change::KeepAReplica)
        }
        _ if has_cut_requests && !has_refused && bar.is_none() && cost.unmovable() > 0 => {
            Advice::note(format!(
                "its HTTP clients could not be moved, so a longer wait would not help: {CLOSE_GRACEFULLY}"
            ))
        }
        PreStop::None => add_gate(cost, "it fails clients, and has no hook"),
        PreStop::Gate if let Some(obstacle) = bar => not_moved_at_once(obstacle),
        // While new connections still come, moving a client may only bring it back.
        _ if has_refused => wait_longer(cost, None),
        PreStop::Script | PreStop::Sleep if !has_cut_requests => return None,
        PreStop::Script | PreStop::Sleep if cost.moved.is_none() => move_clients(cost),
        _ if let Some(obstacle) = bar => not_moved_at_once(obstacle),
        _ if is_still_arriving(cost) => wait_longer(cost, None),
        PreStop::Gate if outcome == Some(GateOutcome::Deadline) => {
            let (waited, more) = step(cost);
            let timeout = parameter("timeout", format!("{}s", waited + more), more);
            Advice::new("requests outlast its gate", timeout)
        }
        PreStop::Sleep => Advice::new(
            "requests outlast its sleep",
            Change::LengthenSleeps { seconds: step(cost).1 },
        ),
        PreStop::Script | PreStop::Gate => Advice::note(
            "it cuts the requests that are running when its hook ends: have the server finish them at SIGTERM",
        ),
    })
}

/// The one change that would make the counts exact.
pub fn of_doubt(cost: &Cost, doubt: &Doubt) -> Advice {
    let has_cut = |protocol| cost.cut_protocols.contains(&protocol);
    let has_had = |protocol| cost.protocols.contains(&protocol);
    let has_had_http = has_had(Protocol::Http1) || has_had(Protocol::Http2);
    // No gate moves these, and their refusals are only their redials.
    let drops_unmovable = cost.connections_cut > Some(0) && !has_had_http;
    match doubt {
        Doubt::NotMeasured if cost.timeline.deleted_at_ms.is_none() => Advice::note(format!(
            "{doubt}, as no deletion was seen: it may have been evicted by its node, or have finished"
        )),
        Doubt::NotMeasured if cost.left_alone_because == Some(Reason::OptedOut.to_string()) => {
            Advice::note(format!(
                "{doubt}, as its annotation cni-drain/enabled or cni-drain/deadline opts it out"
            ))
        }
        Doubt::NotMeasured | Doubt::EndpointsUnknown => Advice::new(doubt, Change::Doctor),
        Doubt::NotFollowed if cost.was_followed => Advice::note(
            "it was followed for under a minute, in which no client came: its next pods will tell",
        ),
        Doubt::NotFollowed if cost.left_alone_because.is_some() => {
            Advice::new(doubt, Change::Follow)
        }
        Doubt::NotFollowed if cost.pre_stop != PreStop::None => Advice::new(doubt, Change::Label),
        Doubt::NotFollowed => {
            let gains = !drops_unmovable && PROMPT_KINDS.contains(&cost.workload.kind.as_str());
            Advice::new(doubt, if gains { Change::Gate(Mode::Enabled) } else { Change::Follow })
        }
        Doubt::NoEndpoint { .. } => Advice::new(doubt, Change::KeepAReplica),
        _ if has_cut(Protocol::Stream) => cuts_streams(),
        _ if drops_unmovable => {
            Advice::note(format!("it drops connections that no gate can move: {CLOSE_GRACEFULLY}"))
        }
        Doubt::Refusals | Doubt::StillArriving { .. } if cost.pre_stop == PreStop::None => {
            add_gate(cost, &doubt.to_string())
        }
        Doubt::Refusals | Doubt::StillArriving { .. } => wait_longer(cost, Some(doubt)),
        Doubt::StillInUse if cost.pre_stop == PreStop::None => add_gate(cost, &doubt.to_string()),
        Doubt::StillInUse if cost.gate.is_none() && cost.moved.is_none() => move_clients(cost),
        Doubt::StillInUse if let Some(obstacle) = cost.obstacle() => not_moved_at_once(obstacle),
        Doubt::StillInUse | Doubt::Unreadable => Advice::note(format!(
            "{doubt}, so only its clients know how those ended; no setting can tell, unless they leave before it stops"
        )),
    }
}

pub fn of_sigkill(cost: &Cost) -> Advice {
    match cost.gate.as_ref().map_or(0, |gate| gate.time.grace_taken_ms) {
        // kubelet counts in whole seconds.
        ..1000 => Advice::new(
            "it ignores SIGTERM, or needs longer to stop",
            Change::RaiseGrace { seconds: cost.grace_seconds.unwrap_or(0).max(STEP_SECONDS) },
        )
        .only("if it does handle SIGTERM"),
        taken_ms => Advice::new(
            "it was killed after the gate took some of its time to stop",
            Change::RaiseGrace { seconds: taken_ms.div_ceil(1000) },
        ),
    }
}

pub fn of_loss(termination: &Termination) -> Advice {
    let held_seconds = termination.cost.timeline.hold_ms().unwrap_or(0).div_ceil(1000);
    let note = |cause| Advice::note(format!("it lost bytes, as {cause}"));
    match termination.outcome {
        Outcome::Observed => {
            Advice::new("it loses bytes that a hold would deliver", Change::Enforce)
        }
        Outcome::Deadline if held_seconds < MAX_DEADLINE_SECONDS => {
            let seconds = MAX_DEADLINE_SECONDS;
            Advice::new("it loses bytes at its hold's deadline", Change::RaiseDeadline { seconds })
        }
        Outcome::Deadline => {
            note("its clients read for longer than its hold: raise the chart's plugin.deadline")
        }
        Outcome::PeerSilent => note("its clients stopped answering during the hold"),
        Outcome::PeerReset => note("its clients reset their connections during the hold"),
        Outcome::Released => note("its hold was released"),
        _ => note(
            "sockets that it had closed were reset: have the server read each request to its end before it closes",
        ),
    }
}

/// For a gate that failed nobody, and took all its time.
pub fn of_slow_gate(held_on: &HeldOn) -> Advice {
    let finding = format!("its gate slept, as {} {held_on}", held_on.why);
    match held_on.other_port {
        _ if !may_be_a_monitor(held_on) => Advice::note(finding),
        Some(port) => Advice::new(finding, parameter("ports", port.to_string(), 0))
            .only(format!("if port {} has no clients", held_on.port)),
        None => Advice::note(format!("{finding}: {NAME_PORTS}")),
    }
}

pub fn not_moved_at_once(obstacle: &Obstacle) -> Advice {
    let finding = format!("its clients were not moved at once, as {obstacle}");
    match obstacle.why {
        ObstacleKind::NoOtherEndpoint => Advice::new(finding, Change::KeepAReplica),
        ObstacleKind::Unknown => Advice::new(finding, Change::Doctor),
        _ => Advice::note(finding),
    }
}

/// Why the label would give the pod no gate.
pub fn why_no_gate(cost: &Cost) -> Option<String> {
    let of_hooks = cost.do_hooks_differ.then(|| Reason::HooksDiffer.to_string());
    cost.left_alone_because.clone().or(of_hooks)
}

fn add_gate(cost: &Cost, finding: &str) -> Advice {
    match why_no_gate(cost) {
        Some(reason) => Advice::note(format!("{finding}; the gate does not suit it, as {reason}")),
        None => Advice::new(finding, Change::Gate(Mode::Enabled)),
    }
}

fn move_clients(cost: &Cost) -> Advice {
    const FINDING: &str = "HTTP clients outlast its hook";

    match &cost.left_alone_because {
        Some(reason) => Advice::note(format!("{FINDING}; the gate does not suit it, as {reason}")),
        None => {
            Advice::new(format!("{FINDING}, and could be moved while that runs"), Change::Label)
        }
    }
}

/// For a pod with a hook, to which traffic still came when it stopped.
fn wait_longer(cost: &Cost, doubt: Option<&Doubt>) -> Advice {
    let finding =
        doubt.map_or("clients still come when its hook ends".to_owned(), Doubt::to_string);
    let (waited, mut more) = step(cost);
    // Sparse traffic that ended in good time needs only a silence that shows so.
    let timeline = &cost.timeline;
    if let Some(&Doubt::StillArriving { silence_ms }) = doubt
        && timeline.last_arrival_at_ms
            < timeline.hook_answered_at_ms.map(|at| at.saturating_sub(1000))
    {
        more = (silence_ms.div_ceil(1000) + USUAL_LAG_SECONDS)
            .saturating_sub(waited)
            .max(USUAL_LAG_SECONDS);
    }
    let gate = cost.gate.as_ref().filter(|gate| gate.outcome != GateOutcome::Drained);
    // What never stopped coming, and was not seen to fail, may be a monitor. No wait would help that.
    let monitor =
        gate.and_then(|gate| gate.held_on).filter(|it| doubt.is_some() && may_be_a_monitor(it));
    let min = parameter("min", format!("{}s", waited + more), more);
    match cost.pre_stop {
        _ if let Some(held_on) = monitor => match held_on.peer {
            PeerKind::Node => of_slow_gate(&held_on),
            PeerKind::Network => Advice::new(finding, min).only(format!(
                "if port {} has clients; if it has none, name theirs in the gate's ports",
                held_on.port
            )),
        },
        PreStop::Gate => Advice::new(finding, min),
        PreStop::Sleep => Advice::new(finding, Change::LengthenSleeps { seconds: more }),
        PreStop::None | PreStop::Script => Advice::note(format!(
            "{finding}: have its own hook take {more} s longer, and add that to its grace period"
        )),
    }
}

/// How long its hook took, and how much to add to that when nothing shows what is enough.
fn step(cost: &Cost) -> (u64, u64) {
    let times = cost.timeline.hook_answered_at_ms.zip(cost.timeline.deleted_at_ms);
    let waited = times.map_or(0, |(answered, deleted)| answered.saturating_sub(deleted) / 1000);
    (waited, waited.max(STEP_SECONDS))
}

fn is_still_arriving(cost: &Cost) -> bool {
    let has_timed_out =
        cost.gate.as_ref().is_some_and(|gate| gate.outcome == GateOutcome::Deadline);
    let held_on = cost.gate.as_ref().and_then(|gate| gate.held_on);
    let was_held_by_arrivals = held_on.is_some_and(|it| it.why == Unproved::Arrivals);
    (!has_timed_out || was_held_by_arrivals)
        && cost.doubts().iter().any(|doubt| matches!(doubt, Doubt::StillArriving { .. }))
}

fn may_be_a_monitor(held_on: &HeldOn) -> bool {
    held_on.has_other_port && matches!(held_on.why, Unproved::Arrivals | Unproved::SparseArrivals)
}

fn cuts_streams() -> Advice {
    Advice::note(format!("it cuts streams: {END_STREAMS}"))
}

fn parameter(key: &'static str, value: impl Into<String>, more_seconds: u64) -> Change {
    Change::Parameter { key, value: value.into(), more_seconds }
}
