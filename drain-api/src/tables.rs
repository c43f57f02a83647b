//! The agent's answers as tables for people.

use comfy_table::{Table, presets};

use crate::{
    record::{Key, PodName, label},
    status::{Flows, History, Status},
    text::Plain,
    time::{self, Uptime},
};

/// As much of an id as `crictl` shows.
const SHORT_ID: usize = 13;

pub fn status(status: &Status) -> String {
    let rows = status.sandboxes.iter().map(|sandbox| {
        let own = [
            sandbox.key.ifname.clone(),
            sandbox.flows.to_string(),
            yes_no(sandbox.held),
            yes_no(sandbox.shielded),
            label(sandbox.gate),
        ];
        row(&sandbox.name, &sandbox.key, own)
    });
    let columns = ["NAMESPACE", "POD", "SANDBOX", "IFNAME", "FLOWS", "HELD", "SHIELDED", "GATE"];
    let mut text = table(&columns, rows);
    for sandbox in &status.sandboxes {
        for (state, why) in
            [("unreachable", &sandbox.unreachable), ("not shielded", &sandbox.shield_problem)]
        {
            text.extend(
                why.iter().map(|why| format!("\n{} is {state}: {}", sandbox.name, Plain(why))),
            );
        }
    }
    text
}

/// `now` is by the node's clock.
pub fn history(history: &History, now: Uptime) -> String {
    let drains = history.drains.iter().map(|drain| {
        let own = [
            age(drain.ended, now),
            label(drain.outcome),
            seconds(drain.waited_ms),
            drain.bytes_queued.to_string(),
            count(drain.bytes_lost),
            count(drain.bytes_lost_before_hold),
            drain.flows_shielded.to_string(),
            drain.flows_reset.to_string(),
            drain.flows_not_reset.to_string(),
            drain.cost.workload.name.clone(),
            count(drain.cost.requests_cut),
            count(drain.cost.connections_refused),
            count(drain.cost.connections_cut),
            drain.cost.timeline.duration_ms().map(seconds).unwrap_or_default(),
            drain.reason.clone().unwrap_or_default(),
        ];
        row(&drain.name, &drain.key, own)
    });
    let columns = [
        "NAMESPACE",
        "POD",
        "SANDBOX",
        "AGE",
        "OUTCOME",
        "WAITED",
        "QUEUED",
        "LOST",
        "LOST BEFORE",
        "SHIELDED",
        "RESET",
        "NOT RESET",
        "WORKLOAD",
        "CUT",
        "REFUSED",
        "CONNECTIONS CUT",
        "TOOK",
        "REASON",
    ];
    let drains = table(&columns, drains);
    if history.gates.is_empty() {
        return drains;
    }
    let gates = history.gates.iter().map(|run| {
        let own = [
            age(run.ended, now),
            label(run.outcome),
            seconds(run.waited_ms),
            run.busy_connections.to_string(),
            run.late_connections.to_string(),
            run.connections_moved.to_string(),
            run.connections_not_moved.to_string(),
            run.held_by_flow
                .map(|flow| flow.to_string())
                .or(run.held_by.map(label))
                .unwrap_or_default(),
            run.reason.clone().unwrap_or_default(),
        ];
        row(&run.name, &run.key, own)
    });
    let gates = table(
        &[
            "NAMESPACE",
            "POD",
            "SANDBOX",
            "AGE",
            "GATE",
            "WAITED",
            "BUSY",
            "LATE",
            "MOVED",
            "NOT MOVED",
            "HELD BY",
            "REASON",
        ],
        gates,
    );
    format!("{drains}\n\n{gates}")
}

pub fn flows(flows: &Flows) -> String {
    let rows = flows.flows.iter().map(|flow| {
        let ends = [flow.local, flow.peer].map(|end| end.to_string());
        let rest =
            [label(flow.state), flow.bytes_queued.to_string(), yes_no(flow.holds), label(flow.why)];
        [flow.ifname.clone()].into_iter().chain(ends).chain(rest).collect()
    });
    table(&["DEL OF", "LOCAL", "PEER", "STATE", "QUEUED", "HOLDS", "WHY"], rows)
}

fn row(name: &PodName, key: &Key, own: impl IntoIterator<Item = String>) -> Vec<String> {
    [name.namespace.clone(), name.pod.clone(), key.id.chars().take(SHORT_ID).collect()]
        .into_iter()
        .chain(own)
        .collect()
}

/// Every cell is made plain text.
pub fn table(columns: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let cell =
        |text: String| if text.is_empty() { "-".to_owned() } else { Plain(text).to_string() };
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(columns)
        .add_rows(rows.map(|row| row.into_iter().map(cell)));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

fn count(known: Option<u64>) -> String {
    known.map_or("?".to_owned(), |count| count.to_string())
}

pub fn yes_no(flag: bool) -> String {
    if flag { "yes" } else { "no" }.to_owned()
}

pub fn seconds(millis: u64) -> String {
    format!("{:.1}s", time::seconds(millis))
}

fn age(ended: Uptime, now: Uptime) -> String {
    match now.since(ended).as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    }
}
