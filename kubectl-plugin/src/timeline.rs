//! Draws one termination as a bar chart. Pure.

use drain_api::{
    gate::GateOutcome,
    record::label,
    tables::seconds,
    termination::{GateUse, Moved, PreStop, Termination},
    text::Plain,
};
use indicatif::HumanBytes;

const WIDTH: u64 = 40;

pub fn draw(node: &str, termination: &Termination) -> String {
    let Termination { name, cost, outcome, bytes_lost, bytes_saved, .. } = termination;
    let (timeline, workload) = (cost.timeline, &cost.workload);
    let hook = match (&cost.gate, cost.sleep) {
        (Some(gate), _) => describe(gate),
        (_, Some(sleep)) if sleep.outlasted => "traffic outlasted it".to_owned(),
        (_, Some(sleep)) => format!("{} of it after the last arrival", seconds(sleep.idle_ms)),
        _ => String::new(),
    };
    let stop = match timeline.sigkill {
        Some(true) => "ended by SIGKILL",
        _ if cost.pre_stop == PreStop::Script => "with its own preStop hook",
        _ => "",
    };
    let [saved, lost] = [bytes_saved, bytes_lost].map(|&bytes| {
        if termination.are_bytes_unknown { "?".to_owned() } else { HumanBytes(bytes).to_string() }
    });
    let hold = format!("{}, saved {saved}, lost {lost}", label(outcome));
    let stopping = timeline.hook_answered_at_ms.or(timeline.deleted_at_ms);
    let phases = [
        ("traffic", timeline.deleted_at_ms, timeline.last_arrival_at_ms, "until the last arrival"),
        (
            if cost.gate.is_some() { "gate" } else { "sleep" },
            timeline.deleted_at_ms,
            timeline.hook_answered_at_ms,
            &hook,
        ),
        ("stopping", stopping, timeline.containers_ended_at_ms, stop),
        ("hold", timeline.containers_ended_at_ms, timeline.hold_ended_at_ms, &hold),
        ("removal", timeline.hold_ended_at_ms, timeline.gone_at_ms, "until the pod left the API"),
    ];
    let known = phases.map(|(phase, from, to, note)| {
        Some((phase, from?, to.filter(|&to| Some(to) >= from)?, note))
    });
    let known = Vec::from_iter(known.into_iter().flatten());
    let start = known.iter().map(|&(_, from, ..)| from).min().unwrap_or(0);
    let total = known.iter().map(|&(_, _, to, _)| to - start).max().unwrap_or(0).max(1);

    let owner = if workload.name.is_empty() { String::new() } else { format!(" of {workload}") };
    let mut lines = vec![format!("{name}{} on {}\n", Plain(owner), Plain(node))];
    for (phase, from, to, note) in known {
        let column = |at: u64| ((at - start).saturating_mul(WIDTH) / total) as usize;
        let left = column(from).min(WIDTH as usize - 1);
        let bar = " ".repeat(left) + &"█".repeat(column(to).saturating_sub(left).max(1));
        let line = format!(
            "{phase:<9}{bar:<width$} {:>6}  {note}",
            seconds(to - from),
            width = WIDTH as usize
        );
        lines.push(line.trim_end().to_owned());
    }
    lines.push(format!("\nIt {}.", Plain(cost.failures())));
    let further = cost.doubts.iter().flatten().skip(1);
    lines.extend(further.map(|doubt| format!("Also, {}.", Plain(doubt))));
    lines.extend(cost.moved.as_ref().map(|Moved { connections_moved, not_moved }| {
        format!(
            "While its own hook ran, {connections_moved} connections were moved and {} stayed.",
            not_moved.total()
        )
    }));
    let obstacle = cost.obstacle();
    lines.extend(
        obstacle.map(|it| format!("Its clients were not moved at once, as {}.", Plain(it))),
    );
    lines.join("\n")
}

fn describe(gate: &GateUse) -> String {
    let mut text =
        format!("{}, served {} connections", label(gate.outcome), gate.connections_served);
    match gate.time.added_ms {
        _ if gate.time.sleep_before_ms.is_none() => {}
        0 => text += &format!(", saved {}", seconds(gate.saved_ms)),
        added_ms => text += &format!(", added {}", seconds(added_ms)),
    }
    let held_on = gate.held_on.filter(|_| gate.outcome != GateOutcome::Drained);
    text.extend(held_on.map(|held_on| format!("; {} {held_on}", held_on.why)));
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_phase_has_its_place_and_names_stay_plain() {
        let timeline = json!({
            "deletedAtMs": 1000, "lastArrivalAtMs": 3000, "hookAnsweredAtMs": 6000,
            "containersEndedAtMs": 20_000, "sigkill": true, "holdEndedAtMs": 21_000,
        });
        let termination = json!({
            "namespace": "shop", "pod": "web\u{1b}[2J", "kind": "Deployment", "workload": "web", "outcome": "drained",
            "bytesLost": 0, "bytesSaved": 2048, "endedAtMs": 21_000, "requestsCut": 2, "connectionsRefused": 0,
            "timeline": timeline, "sleep": {"sleepMs": 5000, "idleMs": 3000},
        });
        let expected = r"shop/web\u{1b}[2J of deployment/web on node1

traffic  ████                                       2.0s  until the last arrival
sleep    ██████████                                 5.0s  3.0s of it after the last arrival
stopping           ████████████████████████████    14.0s  ended by SIGKILL
hold                                           ██   1.0s  drained, saved 2.00 KiB, lost 0 B

It was seen to cut 2 requests and refuse 0 connections.";
        assert_eq!(draw("node1", &serde_json::from_value(termination).unwrap()), expected);
    }
}
