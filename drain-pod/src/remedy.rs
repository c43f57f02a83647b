//! What a pod's owner can do about each kind of failure, in words. The report and the Events share them.

use drain_api::{
    gate::{GateOutcome, GateRun, Route, Unproved},
    obstacle::{Obstacle, ObstacleKind},
};

pub const RAISE_TIMEOUT: &str =
    "raise the gate's timeout, and terminationGracePeriodSeconds by as much";
pub const RAISE_MIN: &str =
    "set the gate's min to the time that balancers take to hear, and keep another replica ready";
pub const NAME_PORTS: &str = "if that is no client, name the clients' ports in the gate's ports";
pub const END_STREAMS: &str = "have the server finish or end its streams at SIGTERM";
pub const CLOSE_GRACEFULLY: &str =
    "have the server close them gracefully at SIGTERM, or limit their age";

/// To follow "only", wherever `replace-sleep` is offered.
pub const UNSEEN_WORK: &str =
    "if it does no work after a response and has no sessions that pause, which no traffic shows";

/// To go wherever `inject` replaces a sleep, or offers to.
pub const UNDO_FIRST: &str =
    "with no agent its hook does nothing, so run `inject --undo` before you uninstall cni-drain";

const SEND_NO_GOAWAY: &str = "give its gate keepAlive=http1";

/// Why clients were not moved at once, and what can be done where that is no choice of the owner's.
fn for_obstacle(obstacle: &Obstacle) -> String {
    let remedy = match obstacle.why {
        ObstacleKind::NoOtherEndpoint => ": keep another replica ready",
        ObstacleKind::Unknown => ": the agent's log says why",
        ObstacleKind::SessionAffinity | ObstacleKind::Headless | ObstacleKind::OwnName => "",
    };
    format!("its clients were not moved at once, as {obstacle}{remedy}")
}

/// For a gate that has been answered.
pub fn for_gate(run: &GateRun) -> Vec<String> {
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
    remedies.extend(run.not_moved.obstacle.as_ref().map(for_obstacle));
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
    let not_moved = &run.not_moved;
    for (count, why) in [
        (not_moved.unknown_protocol, &*format!("they are not cleartext HTTP: {CLOSE_GRACEFULLY}")),
        (
            not_moved.no_header,
            "their responses have no Date or Connection: keep-alive to overwrite, and no header could be inserted: that takes keepAlive=close and a deleted pod",
        ),
        (not_moved.ignored, "their clients ignored Connection: close, or the GOAWAY"),
        (
            not_moved.no_goaway,
            "they are HTTP/2 and got no GOAWAY: that takes keepAlive=close and a deleted pod, and the agent's log names any other cause",
        ),
        (not_moved.harmful_goaway, "their clients or the server would fail calls at a GOAWAY"),
    ] {
        remedies.extend(
            (count > 0).then(|| format!("{count} connections could not be moved, because {why}")),
        );
    }
    let of_arrivals = format!("{NAME_PORTS}; otherwise {RAISE_MIN}");
    let of_unproved = run.unproved.iter().filter_map(|unproved| match unproved {
        Unproved::Request if is_late && not_moved.unmovable() == 0 => Some(RAISE_TIMEOUT),
        Unproved::Download if is_late => {
            Some("if that response ends by itself, it needs a longer timeout and grace period")
        }
        Unproved::Arrivals if !run.forwarded_ports.is_empty() => None,
        Unproved::Arrivals => Some(&*of_arrivals),
        Unproved::Unwatched => Some("`drain-agent doctor POD` on the node tests a pod's filters"),
        Unproved::Stream => Some(END_STREAMS),
        Unproved::DroppedCalls => Some(SEND_NO_GOAWAY),
        _ => None,
    });
    remedies.extend(of_unproved.map(str::to_owned));
    remedies
}

fn listed(ports: &[u16]) -> String {
    Vec::from_iter(ports.iter().map(u16::to_string)).join(", ")
}
