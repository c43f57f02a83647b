//! The agent's answers as tables for people.

use comfy_table::{Table, presets};

use crate::{
    drain::Drain,
    gate::GateRun,
    record::{Key, label},
    status::{Flows, History, SandboxStatus, Status},
    text::Plain,
    time::{self, Uptime},
};

/// As much of an id as `crictl` shows.
const SHORT_ID: usize = 13;

/// A column's heading, and how to get its cell from an item.
pub type Column<'a, T> = (&'a str, &'a dyn Fn(&T) -> String);

pub fn status(status: &Status) -> String {
    let columns: &[Column<'_, SandboxStatus>] = &[
        ("NAMESPACE", &|sandbox| sandbox.name.namespace.clone()),
        ("POD", &|sandbox| sandbox.name.pod.clone()),
        ("SANDBOX", &|sandbox| short_id(&sandbox.key)),
        ("IFNAME", &|sandbox| sandbox.key.ifname.clone()),
        ("FLOWS", &|sandbox| sandbox.flows.to_string()),
        ("HELD", &|sandbox| yes_no(sandbox.held)),
        ("SHIELDED", &|sandbox| yes_no(sandbox.shielded)),
        ("GATE", &|sandbox| label(sandbox.gate)),
    ];
    let mut text = table_of(columns, &status.sandboxes);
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
    let columns: &[Column<'_, Drain>] = &[
        ("NAMESPACE", &|drain| drain.name.namespace.clone()),
        ("POD", &|drain| drain.name.pod.clone()),
        ("SANDBOX", &|drain| short_id(&drain.key)),
        ("AGE", &|drain| age(drain.ended, now)),
        ("OUTCOME", &|drain| label(drain.outcome)),
        ("WAITED", &|drain| seconds(drain.waited_ms)),
        ("QUEUED", &|drain| drain.bytes_queued.to_string()),
        ("LOST", &|drain| count(drain.bytes_lost)),
        ("LOST BEFORE", &|drain| count(drain.bytes_lost_before_hold)),
        ("SHIELDED", &|drain| drain.flows_shielded.to_string()),
        ("RESET", &|drain| drain.flows_reset.to_string()),
        ("NOT RESET", &|drain| drain.flows_not_reset.to_string()),
        ("WORKLOAD", &|drain| drain.cost.workload.name.clone()),
        ("CUT", &|drain| count(drain.cost.requests_cut)),
        ("REFUSED", &|drain| count(drain.cost.connections_refused)),
        ("CONNECTIONS CUT", &|drain| count(drain.cost.connections_cut)),
        ("TOOK", &|drain| drain.cost.timeline.duration_ms().map(seconds).unwrap_or_default()),
        ("REASON", &|drain| drain.reason.clone().unwrap_or_default()),
    ];
    let drains = table_of(columns, &history.drains);
    if history.gates.is_empty() {
        return drains;
    }
    let columns: &[Column<'_, GateRun>] = &[
        ("NAMESPACE", &|run| run.name.namespace.clone()),
        ("POD", &|run| run.name.pod.clone()),
        ("SANDBOX", &|run| short_id(&run.key)),
        ("AGE", &|run| age(run.ended, now)),
        ("GATE", &|run| label(run.outcome)),
        ("WAITED", &|run| seconds(run.waited_ms)),
        ("BUSY", &|run| run.busy_connections.to_string()),
        ("LATE", &|run| run.late_connections.to_string()),
        ("MOVED", &|run| run.connections_moved.to_string()),
        ("NOT MOVED", &|run| run.connections_not_moved.to_string()),
        ("HELD BY", &|run| match run.held_by_flow {
            Some(flow) => flow.to_string(),
            None => run.held_by.map(label).unwrap_or_default(),
        }),
        ("REASON", &|run| run.reason.clone().unwrap_or_default()),
    ];
    format!("{drains}\n\n{}", table_of(columns, &history.gates))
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

fn short_id(key: &Key) -> String {
    key.id.chars().take(SHORT_ID).collect()
}

/// A table with one row for each item.
pub fn table_of<T>(columns: &[Column<'_, T>], items: &[T]) -> String {
    let headings = Vec::from_iter(columns.iter().map(|&(heading, _)| heading));
    table(&headings, items.iter().map(|item| columns.iter().map(|(_, cell)| cell(item)).collect()))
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
