//! Each workload's totals on this node. They are kept in the run dir, and so outlive the agent.

use std::sync::Arc;

use drain_api::{
    termination::Workload,
    totals::{Totals, WorkloadTotals},
};
use drain_core::store::RecordDir;
use serde::{Deserialize, Serialize};

use super::metrics::Metrics;

/// Past this, the workload that has gone longest with no termination is forgotten.
const MOST: usize = 256;
const FILE: &str = "totals";

#[derive(Default, Serialize, Deserialize)]
pub struct Stored {
    /// The one that changed last comes last.
    workloads: Vec<WorkloadTotals>,
}

pub struct Workloads {
    records: RecordDir<Stored>,
    stored: Stored,
    metrics: Arc<Metrics>,
}

impl Workloads {
    pub fn open(records: RecordDir<Stored>, metrics: Arc<Metrics>) -> Self {
        records.remove_stale_drafts();
        Self {
            stored: metrics.tolerate(records.get(FILE)).flatten().unwrap_or_default(),
            records,
            metrics,
        }
    }

    pub fn entries(&self) -> &[WorkloadTotals] {
        &self.stored.workloads
    }

    /// It does nothing for a pod that the cluster never showed.
    pub fn change(
        &mut self,
        namespace: &str,
        workload: &Workload,
        change: impl FnOnce(&mut Totals),
    ) {
        if workload.name.is_empty() {
            return;
        }
        let entries = &mut self.stored.workloads;
        let known = entries
            .iter()
            .position(|entry| entry.namespace == namespace && entry.workload == *workload);
        let mut totals = known.map(|index| entries.remove(index).totals).unwrap_or_default();
        change(&mut totals);
        entries.push(WorkloadTotals {
            namespace: namespace.to_owned(),
            workload: workload.clone(),
            totals,
        });
        entries.drain(..entries.len().saturating_sub(MOST));
        self.metrics.tolerate(self.records.put(FILE, &self.stored));
    }
}

#[cfg(test)]
mod tests {
    use drain_core::store::RunDir;

    use super::*;

    #[test]
    fn totals_outlive_the_agent_and_the_stalest_workload_makes_room() {
        let dir = tempfile::tempdir().unwrap();
        let open =
            || Workloads::open(RunDir::new(dir.path()).record_dir("workloads"), Arc::default());
        let mut workloads = open();
        for number in [0].into_iter().chain(1..MOST).chain([0, MOST]) {
            let workload = Workload { kind: "Job".to_owned(), name: number.to_string() };
            workloads.change("shop", &workload, |totals| totals.terminations += 1);
        }
        let again = open();
        let of = |name| {
            Some(
                again
                    .entries()
                    .iter()
                    .find(|entry| entry.workload.name == name)?
                    .totals
                    .terminations,
            )
        };
        assert_eq!(
            (again.entries().len(), of("0"), of("1"), of("2")),
            (MOST, Some(2), None, Some(1))
        );
    }
}
