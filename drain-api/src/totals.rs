//! The sums of a workload's terminations.

use serde::{Deserialize, Serialize};

use crate::termination::{Termination, Workload};

/// Each only ever grows, so the agent serves them as counters too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Totals {
    /// The pods that have ended.
    pub terminations: u64,
    /// With `connectionsRefused`, this makes the report's column FAILED.
    pub requests_cut: u64,
    pub connections_refused: u64,
    /// With `connectionsCut`, this makes the column IN DOUBT.
    pub refusals_in_doubt: u64,
    pub connections_cut: u64,
    pub bytes_lost: u64,
    pub bytes_saved: u64,
    /// The pods that took a SIGKILL to stop.
    pub sigkills: u64,
    /// The terminations whose deletion was seen. Only those have a time.
    pub measured: u64,
    /// The terminations whose cut requests were counted.
    pub counted: u64,
    /// The time from deletion to the end of DEL, for all that were measured.
    pub termination_ms: u64,
    /// The time by which gates were sooner than the sleep that their pods had.
    pub saved_ms: u64,
    /// The time that gates and holds have added.
    pub added_ms: u64,
    pub unknown: Unknown,
}

#[derive(Serialize, Deserialize)]
pub struct WorkloadTotals {
    pub namespace: String,
    #[serde(flatten)]
    pub workload: Workload,
    #[serde(flatten)]
    pub totals: Totals,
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
        let (gate, is_whole) = (
            cost.gate.as_ref().filter(|gate| gate.time.sleep_before_ms.is_some()),
            !cost.is_partial,
        );
        for (total, more) in [
            (&mut self.terminations, is_whole.into()),
            (&mut self.requests_cut, cost.requests_cut.unwrap_or(0)),
            (&mut self.connections_refused, cost.connections_refused.unwrap_or(0)),
            (&mut self.refusals_in_doubt, cost.refusals_in_doubt),
            (&mut self.connections_cut, cost.connections_cut.unwrap_or(0)),
            (&mut self.bytes_lost, termination.bytes_lost),
            (&mut self.bytes_saved, termination.bytes_saved),
            (&mut self.sigkills, (cost.timeline.sigkill == Some(true)).into()),
            (&mut self.measured, duration.is_some().into()),
            (&mut self.termination_ms, duration.unwrap_or(0)),
            (&mut self.counted, cost.requests_cut.is_some().into()),
            (&mut self.saved_ms, gate.map_or(0, |gate| gate.saved_ms)),
            (&mut self.unknown.failed, (!cost.doubts().is_empty()).into()),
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
