//! Sums terminations by workload.

use std::{cmp::Reverse, collections::BTreeMap};

use drain_api::{
    doubt::Doubt,
    termination::{Termination, Workload},
    totals::Totals,
};
use serde::Serialize;

use crate::advice::{Chart, Evidence, Labelling};

#[derive(Debug, Serialize)]
pub struct Row {
    pub namespace: String,
    #[serde(flatten)]
    pub workload: Workload,
    #[serde(flatten)]
    pub totals: Totals,
    pub check: Check,
    /// Those of its newest termination that has any.
    pub doubts: Vec<Doubt>,
    /// What was seen, and the one change that would help.
    pub advice: Option<String>,
    /// A shell command that makes that change, if one can.
    pub command: Option<String>,
}

/// What some terminations did to their clients. The worst comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    /// All that they tried was seen, and none of it failed.
    Clean,
    /// No failure was seen, but some could have been missed.
    Unknown,
    /// Requests were seen to fail, or bytes were lost.
    Failed,
}

impl Check {
    fn of(totals: &Totals) -> Self {
        if totals.failed_requests() > 0 || totals.bytes_lost > 0 {
            Self::Failed
        } else if totals.unknown.failed > 0 || totals.unknown.bytes > 0 {
            Self::Unknown
        } else {
            Self::Clean
        }
    }
}

/// What the cluster says of the label now.
pub struct Labels {
    /// The chart's `gate.inject`.
    pub has_policy: bool,
    /// Its value on each namespace that has it.
    pub namespaces: BTreeMap<String, String>,
    pub chart: Chart,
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

    /// Worst first. `labels` is `None` if the cluster does not say.
    pub fn rows(self, labels: Option<&Labels>) -> Vec<Row> {
        let row = |((namespace, workload), (totals, evidence)): ((String, _), (_, Evidence))| {
            let of_namespace = labels.and_then(|labels| labels.namespaces.get(&namespace));
            let has_policy = labels.map(|labels| labels.has_policy);
            let labelling =
                Labelling { has_policy, of_namespace, chart: labels.map(|it| &it.chart) };
            let advice = evidence.advice(labelling);
            Row {
                namespace,
                workload,
                check: Check::of(&totals),
                totals,
                doubts: evidence.doubts().to_vec(),
                command: advice.as_ref().and_then(|advice| evidence.command(advice, labelling)),
                advice: advice.map(|advice| advice.to_string()),
            }
        };
        let mut rows = Vec::from_iter(self.0.into_iter().map(row));
        rows.sort_by_key(|Row { totals, check, .. }| {
            Reverse((
                totals.failed_requests(),
                totals.bytes_lost,
                *check,
                totals.connections_cut.saturating_add(totals.refusals_in_doubt),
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
        .rows(None)[0]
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
        .rows(None);
        let names = Vec::from_iter(rows.iter().map(|row| row.workload.name.as_str()));
        assert_eq!(names, ["failing", "lossy", "slow", "unknown"]);
        assert_eq!((rows[1].totals.terminations, rows[1].totals.bytes_lost), (1, 10));
    }
}
