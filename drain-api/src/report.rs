//! Sums terminations by workload, and advises on each. Pure.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::{Deserialize, Serialize};

use crate::{
    gate::GateOutcome,
    label::Label,
    record::Outcome,
    termination::{PreStop, Termination, Workload},
    time::seconds,
};

/// Each only ever grows, so the agent serves them as counters too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Totals {
    pub terminations: u64,
    pub requests_cut: u64,
    pub connections_refused: u64,
    pub bytes_lost: u64,
    pub bytes_saved: u64,
    pub sigkills: u64,
    /// The terminations whose deletion was seen. Only those have a time, and failed requests.
    pub measured: u64,
    pub termination_ms: u64,
    pub saved_ms: u64,
}

impl Totals {
    pub fn add(&mut self, termination: &Termination) {
        let cost = &termination.cost;
        let duration = cost.timeline.duration_ms();
        for (total, more) in [
            (&mut self.terminations, (!cost.is_partial).into()),
            (&mut self.requests_cut, cost.requests_cut.unwrap_or(0)),
            (&mut self.connections_refused, cost.connections_refused.unwrap_or(0)),
            (&mut self.bytes_lost, termination.bytes_lost),
            (&mut self.bytes_saved, termination.bytes_saved),
            (&mut self.sigkills, (cost.timeline.sigkill == Some(true)).into()),
            (&mut self.measured, duration.is_some().into()),
            (&mut self.termination_ms, duration.unwrap_or(0)),
            (&mut self.saved_ms, cost.gate.map_or(0, |gate| gate.saved_ms)),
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
pub struct Report(BTreeMap<(String, Workload), Evidence>);

#[derive(Default)]
struct Evidence {
    totals: Totals,
    /// The newest termination, the newest that failed a request, and the newest that lost bytes.
    latest: [Option<Termination>; 3],
    /// The longest that traffic went on into a sleep.
    needed_ms: u64,
}

impl Report {
    pub fn add(&mut self, termination: Termination) {
        let (name, cost) = (&termination.name, &termination.cost);
        let mut workload = cost.workload.clone();
        if workload.name.is_empty() {
            workload = Workload { kind: "Pod".to_owned(), name: name.pod.clone() };
        }
        let evidence = self.0.entry((name.namespace.clone(), workload)).or_default();
        evidence.totals.add(&termination);
        let needed_ms = cost.sleep.map_or(0, |sleep| sleep.sleep_ms.saturating_sub(sleep.idle_ms));
        evidence.needed_ms = evidence.needed_ms.max(needed_ms);
        let qualifies = [!cost.is_partial, cost.failed_requests() > 0, termination.bytes_lost > 0];
        for (kept, qualifies) in evidence.latest.iter_mut().zip(qualifies) {
            if qualifies
                && kept.as_ref().is_none_or(|kept| kept.ended_at_ms <= termination.ended_at_ms)
            {
                *kept = Some(termination.clone());
            }
        }
    }

    /// Worst first.
    pub fn rows(self) -> Vec<Row> {
        self.rows_with(&Labels { has_policy: true, namespaces: BTreeMap::new() })
    }

    /// The same, with advice that knows of the labels.
    pub fn rows_with(self, labels: &Labels) -> Vec<Row> {
        let row = |((namespace, workload), evidence): ((String, _), Evidence)| {
            let advice =
                evidence.advice_on_label(labels.namespaces.get(&namespace), labels.has_policy);
            Row {
                namespace,
                workload,
                totals: evidence.totals,
                advice: advice.or_else(|| evidence.advice()),
            }
        };
        let mut rows = Vec::from_iter(self.0.into_iter().map(row));
        rows.sort_by_key(|Row { totals, .. }| {
            Reverse((totals.failed_requests(), totals.bytes_lost, totals.mean_ms()))
        });
        rows
    }
}

impl Evidence {
    /// For a pod that has the label and no gate.
    fn advice_on_label(&self, of_namespace: Option<&String>, has_policy: bool) -> Option<String> {
        let [newest, failed, _] = &self.latest;
        let newest = &newest.as_ref().filter(|one| one.cost.pre_stop != PreStop::Gate)?.cost;
        let label = Label::of(newest.label.as_ref(), of_namespace)?;
        // A script can call the gate with no policy.
        let is_script = newest.pre_stop == PreStop::Script;
        let was_passed_over = label.is_on() && failed.is_some() && !is_script;
        label.mistake(has_policy || is_script).or(was_passed_over.then(|| {
            "failed with no gate, despite the label: `drain-agent doctor POD` says why".to_owned()
        }))
    }

    fn advice(&self) -> Option<String> {
        let [newest, failed, lossy] = &self.latest;
        let newest = &newest.as_ref()?.cost;
        let says = |text: &str| Some(text.to_owned());
        if let Some(Termination { cost, .. }) = failed {
            let was_missed = cost.gate.is_some_and(|gate| gate.outcome == GateOutcome::Missed);
            return match cost.pre_stop {
                PreStop::Gate if was_missed => says("its hook got no gate: run doctor"),
                PreStop::Gate => says("fails despite the gate: read its Events"),
                _ if newest.pre_stop == PreStop::Gate => says("failed only before it had the gate"),
                PreStop::Sleep => says("traffic outlasts its sleep: replace it with the gate"),
                PreStop::Script => says("call the gate from its hook"),
                PreStop::None => says("add the gate"),
            };
        }
        if self.totals.sigkills > 0 {
            return says("ignores SIGTERM, or needs a longer grace period");
        }
        match lossy.as_ref().map(|termination| termination.outcome) {
            Some(Outcome::Observed) => return says("loses bytes: set mode to enforce"),
            Some(Outcome::Deadline) => return says("loses bytes: raise its deadline"),
            Some(_) => return says("loses bytes: read its Events"),
            None => {}
        }
        let (sleep, needs) = (newest.sleep?, self.needed_ms.div_ceil(1000).max(1));
        if sleep.outlasted {
            return says("traffic outlasts its sleep: replace it with the gate");
        }
        (needs.saturating_mul(2000) <= sleep.sleep_ms)
            .then(|| format!("sleeps {} s, needs {needs} s", seconds(sleep.sleep_ms)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn starts_with(found: Option<&str>, start: Option<&str>) -> bool {
        start.map_or(found.is_none(), |start| found.is_some_and(|text| text.starts_with(start)))
    }

    fn report_of(terminations: &[Value]) -> Report {
        let mut report = Report::default();
        // Nodes answer in any order.
        for (index, fields) in terminations.iter().enumerate().rev() {
            let mut all = json!({"workload": "web", "outcome": "idle", "bytesLost": 0, "bytesSaved": 0, "endedAtMs": index});
            all.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            report.add(serde_json::from_value(all).unwrap());
        }
        report
    }

    #[test]
    fn each_history_has_its_advice() {
        let failed = |hook| json!({"requestsCut": 1, "preStop": hook});
        let slept = |needed| json!({"preStop": "sleep", "sleep": crate::termination::SleepUse::new(15_000, needed)});
        for (history, advice) in [
            (vec![json!({})], None),
            (vec![json!({"connectionsRefused": 2}), json!({})], Some("add the gate")),
            (vec![failed("sleep")], Some("traffic outlasts its sleep")),
            (vec![failed("script")], Some("call the gate from its hook")),
            (vec![failed("none"), failed("gate")], Some("fails despite the gate")),
            (vec![failed("none"), json!({"preStop": "gate"})], Some("failed only before")),
            (
                vec![json!({"requestsCut": 1, "preStop": "gate", "gate": {"outcome": "missed"}})],
                Some("its hook got no gate"),
            ),
            (vec![json!({"timeline": {"sigkill": true}})], Some("ignores SIGTERM")),
            (vec![json!({"outcome": "observed", "bytesLost": 9})], Some("loses bytes: set mode")),
            (vec![json!({"outcome": "deadline", "bytesLost": 9})], Some("loses bytes: raise")),
            (vec![json!({"outcome": "peer-reset", "bytesLost": 9})], Some("loses bytes: read")),
            (vec![slept(2100), slept(0)], Some("sleeps 15 s, needs 3 s")),
            (vec![slept(9000)], None),
            (vec![slept(14_900)], Some("traffic outlasts its sleep")),
        ] {
            let found = report_of(&history).rows().remove(0).advice;
            assert!(starts_with(found.as_deref(), advice), "{history:?}: {found:?}");
        }
    }

    #[test]
    fn a_label_that_gave_no_gate_is_named() {
        for (fields, of_namespace, has_policy, expected) in [
            (json!({}), "true", true, Some("its namespace's label cni-drain/gate is \"true\"")),
            (json!({"label": "yes"}), "enabled", true, Some("its label cni-drain/gate is \"yes\"")),
            (
                json!({}),
                "enabled",
                false,
                Some("its namespace's label cni-drain/gate does nothing"),
            ),
            (json!({"requestsCut": 1}), "enabled", true, Some("failed with no gate, despite")),
            (json!({"requestsCut": 1}), "off", false, Some("add the gate")),
            (
                json!({"requestsCut": 1, "preStop": "script"}),
                "enabled",
                false,
                Some("call the gate"),
            ),
            (json!({"preStop": "gate"}), "true", false, None),
            (json!({}), "enabled", true, None),
        ] {
            let namespaces = [(String::new(), of_namespace.to_owned())].into();
            let found =
                report_of(&[fields]).rows_with(&Labels { has_policy, namespaces }).remove(0).advice;
            assert!(starts_with(found.as_deref(), expected), "{found:?}");
        }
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
