//! Sums terminations by workload. Pure.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::{Deserialize, Serialize};

use crate::{
    advice::{Evidence, Labelling},
    termination::{GateUse, Termination, Workload},
};

/// Each only ever grows, so the agent serves them as counters too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Totals {
    pub terminations: u64,
    pub requests_cut: u64,
    pub connections_refused: u64,
    pub connections_cut: u64,
    pub bytes_lost: u64,
    pub bytes_saved: u64,
    pub sigkills: u64,
    /// The terminations whose deletion was seen. Only those have a time.
    pub measured: u64,
    /// Those of them whose cut requests were counted.
    pub counted: u64,
    pub termination_ms: u64,
    pub saved_ms: u64,
    /// By gates and by holds.
    pub added_ms: u64,
    pub unknown: Unknown,
}

/// For each figure, the terminations of which it tells nothing, or not all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Unknown {
    pub failed: u64,
    pub connections_cut: u64,
    pub bytes: u64,
    /// The time saved and added.
    pub time: u64,
}

impl Totals {
    pub fn add(&mut self, termination: &Termination) {
        let cost = &termination.cost;
        let duration = cost.timeline.duration_ms();
        let (gate, is_whole) = (cost.gate.filter(GateUse::has_baseline), !cost.is_partial);
        let saw_all_failures = cost.requests_cut.and(cost.connections_refused).is_some()
            && cost.connections_cut.is_none_or(|count| count == 0);
        for (total, more) in [
            (&mut self.terminations, is_whole.into()),
            (&mut self.requests_cut, cost.requests_cut.unwrap_or(0)),
            (&mut self.connections_refused, cost.connections_refused.unwrap_or(0)),
            (&mut self.connections_cut, cost.connections_cut.unwrap_or(0)),
            (&mut self.bytes_lost, termination.bytes_lost),
            (&mut self.bytes_saved, termination.bytes_saved),
            (&mut self.sigkills, (cost.timeline.sigkill == Some(true)).into()),
            (&mut self.measured, duration.is_some().into()),
            (&mut self.termination_ms, duration.unwrap_or(0)),
            (&mut self.counted, cost.requests_cut.is_some().into()),
            (&mut self.saved_ms, gate.map_or(0, |gate| gate.saved_ms)),
            (&mut self.unknown.failed, (is_whole && !saw_all_failures).into()),
            (
                &mut self.unknown.connections_cut,
                (is_whole && cost.connections_cut.is_none()).into(),
            ),
            (&mut self.unknown.bytes, termination.are_bytes_unknown.into()),
            (&mut self.unknown.time, (cost.gate.is_some() && gate.is_none()).into()),
            (
                &mut self.added_ms,
                gate.map_or(0, |gate| gate.time.added_ms)
                    .saturating_add(cost.timeline.hold_ms().unwrap_or(0)),
            ),
        ] {
            *total = total.saturating_add(more);
        }
    }

    pub fn failed_requests(&self) -> u64 {
        self.requests_cut.saturating_add(self.connections_refused)
    }

    pub fn mean_ms(&self) -> Option<u64> {
        self.termination_ms.checked_div(self.measured)
    }
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub namespace: String,
    #[serde(flatten)]
    pub workload: Workload,
    #[serde(flatten)]
    pub totals: Totals,
    pub advice: Option<String>,
}

/// What the cluster says of the label now.
pub struct Labels {
    /// The chart's `gate.inject`.
    pub has_policy: bool,
    /// Its value on each namespace that has it.
    pub namespaces: BTreeMap<String, String>,
}

/// Its size follows the number of workloads, and not that of terminations.
#[derive(Default)]
pub struct Report(BTreeMap<(String, Workload), (Totals, Evidence)>);

impl Report {
    pub fn add(&mut self, termination: Termination) {
        let key = (termination.name.namespace.clone(), termination.workload());
        let (totals, evidence) = self.0.entry(key).or_default();
        totals.add(&termination);
        evidence.add(&termination);
    }

    /// Worst first.
    pub fn rows(self) -> Vec<Row> {
        self.rows_under(None)
    }

    /// The same, with advice that knows of the labels.
    pub fn rows_with(self, labels: &Labels) -> Vec<Row> {
        self.rows_under(Some(labels))
    }

    fn rows_under(self, labels: Option<&Labels>) -> Vec<Row> {
        let row = |((namespace, workload), (totals, evidence)): ((String, _), (_, Evidence))| {
            let of_namespace = labels.and_then(|labels| labels.namespaces.get(&namespace));
            let has_policy = labels.map(|labels| labels.has_policy);
            let advice = evidence.advice(Labelling { has_policy, of_namespace });
            Row { namespace, workload, totals, advice: advice.map(|advice| advice.to_string()) }
        };
        let mut rows = Vec::from_iter(self.0.into_iter().map(row));
        rows.sort_by_key(|Row { totals, .. }| {
            Reverse((
                totals.failed_requests(),
                totals.bytes_lost,
                totals.connections_cut,
                totals.mean_ms(),
            ))
        });
        rows
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn report_of(terminations: &[Value]) -> Report {
        let mut report = Report::default();
        for fields in terminations {
            let mut all = json!({"workload": "web", "outcome": "idle", "bytesLost": 0, "bytesSaved": 0, "endedAtMs": 0});
            all.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            report.add(serde_json::from_value(all).unwrap());
        }
        report
    }

    #[test]
    fn time_is_saved_only_against_a_sleep_that_is_known() {
        let held = json!({"containersEndedAtMs": 100, "holdEndedAtMs": 400});
        let totals = report_of(&[
            json!({"gate": {"savedMs": 11_000, "sleepBeforeMs": 15_000}}),
            json!({"gate": {"addedMs": 2000, "sleepBeforeMs": 0}, "timeline": held}),
            // Version 0.2.0 measured against its own default.
            json!({"gate": {"savedMs": 13_000}}),
        ])
        .rows()[0]
            .totals;
        assert_eq!((totals.saved_ms, totals.added_ms, totals.unknown.time), (11_000, 2300, 1));
    }

    #[test]
    fn the_worst_comes_first_and_a_second_interface_is_no_second_termination() {
        let rows = report_of(&[
            json!({"workload": "slow", "timeline": {"deletedAtMs": 0, "holdEndedAtMs": 9000}}),
            json!({"workload": "lossy", "bytesLost": 5, "partial": true}),
            json!({"workload": "lossy", "bytesLost": 5}),
            json!({"workload": "", "pod": "unknown"}),
            json!({"workload": "failing", "requestsCut": 1}),
        ])
        .rows();
        let names = Vec::from_iter(rows.iter().map(|row| row.workload.name.as_str()));
        assert_eq!(names, ["failing", "lossy", "slow", "unknown"]);
        assert_eq!((rows[1].totals.terminations, rows[1].totals.bytes_lost), (1, 10));
    }
}
