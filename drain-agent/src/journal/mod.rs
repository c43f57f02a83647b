//! The one path from a finished record to the log, history, metrics and the pod's owner.

mod history;
pub mod metrics;
mod workloads;

use std::sync::Arc;

use drain_api::{
    drain::Drain,
    gate::GateRun,
    record::{PodName, label},
    status,
    termination::{Selection, Termination, Terminations, Timeline},
    time::millis,
};
use drain_core::store::RunDir;
use tokio::sync::mpsc;
use tracing::info;

use self::{history::History, metrics::Metrics, workloads::Workloads};

/// Something that a pod's owner may want to read. Whoever receives it finds the words.
pub enum Notice {
    Drained(Drain),
    RequestsFailed(Drain),
    /// All that will be known of a pod's termination is known.
    Terminated(Drain),
    /// The one of a pod's hooks that says most.
    GateOpened(GateRun),
    LateConnections(GateRun),
    BadHooks {
        pod: PodName,
        problems: Vec<String>,
    },
    GateFailed {
        pod: PodName,
        problem: String,
    },
}

pub struct Journal {
    drains: History<Drain>,
    gates: History<GateRun>,
    workloads: Workloads,
    metrics: Arc<Metrics>,
    /// `None` when the agent runs with no cluster.
    notices: Option<mpsc::Sender<Notice>>,
}

impl Journal {
    pub fn open(
        run_dir: &RunDir,
        metrics: Arc<Metrics>,
        notices: Option<mpsc::Sender<Notice>>,
    ) -> Self {
        Self {
            drains: History::open(run_dir.record_dir("history"), metrics.clone()),
            gates: History::open(run_dir.record_dir("gates"), metrics.clone()),
            workloads: Workloads::open(run_dir.record_dir("workloads"), metrics.clone()),
            metrics,
            notices,
        }
    }

    pub fn history(&self) -> status::History {
        status::History {
            drains: self.drains.newest_first().cloned().collect(),
            gates: self.gates.newest_first().cloned().collect(),
        }
    }

    pub fn terminations(&self, selection: &Selection) -> Terminations {
        let chosen = self
            .drains
            .newest_first()
            .filter(|drain| selection.includes(&drain.name, millis(drain.ended.elapsed())));
        Terminations { terminations: chosen.map(Termination::from).collect() }
    }

    pub fn scrape(&self, status: &status::Status) -> String {
        self.metrics.scrape(status, self.workloads.entries())
    }

    /// Amends the pod's newest record with what the cluster has said since.
    pub fn record_pod_end(&mut self, uid: &str, was_killed: Option<bool>, gone_at_ms: Option<u64>) {
        let Some(mut drain) =
            self.drains.newest_first().find(|drain| drain.name.uid == uid).cloned()
        else {
            return;
        };
        let (before, timeline) = (drain.cost.timeline, &mut drain.cost.timeline);
        (timeline.sigkill, timeline.gone_at_ms) =
            (before.sigkill.or(was_killed), before.gone_at_ms.or(gone_at_ms));
        if before.sigkill.is_none() && was_killed == Some(true) {
            self.workloads
                .change(&drain.name.namespace, &drain.cost.workload, |totals| totals.sigkills += 1);
        }
        if !is_complete(&before) && is_complete(&drain.cost.timeline) {
            self.notify(Notice::Terminated(drain.clone()));
        }
        self.drains.amend(drain);
    }

    pub fn record_drain(&mut self, drain: Drain) {
        info!(
            pod = %drain.name,
            id = drain.key.id,
            outcome = label(drain.outcome),
            waited_ms = drain.waited_ms,
            bytes_queued = drain.bytes_queued,
            bytes_lost = drain.bytes_lost,
            flows_not_reset = drain.flows_not_reset,
            requests_cut = drain.cost.requests_cut,
            connections_refused = drain.cost.connections_refused,
            connections_cut = drain.cost.connections_cut,
            reason = drain.reason,
            "sandbox finished"
        );
        self.metrics.count_drain(&drain);
        if let Some(moved) = &drain.cost.moved {
            self.metrics.gate_connections_moved.inc_by(moved.connections_moved);
            self.metrics.gate_connections_not_moved.inc_by(moved.not_moved.total());
        }
        self.workloads.change(&drain.name.namespace, &drain.cost.workload, |totals| {
            totals.add(&(&drain).into())
        });
        self.notify(Notice::Drained(drain.clone()));
        if drain.cost.failed_requests() > 0 {
            self.notify(Notice::RequestsFailed(drain.clone()));
        }
        if is_complete(&drain.cost.timeline) {
            self.notify(Notice::Terminated(drain.clone()));
        }
        self.drains.put(drain);
    }

    pub fn record_gate(&mut self, run: GateRun) {
        info!(
            pod = %run.name,
            outcome = label(run.outcome),
            waited_ms = run.waited_ms,
            busy_connections = run.busy_connections,
            connections_moved = run.connections_moved,
            reason = run.reason,
            "gate opened"
        );
        self.metrics.count_gate(&run);
        self.gates.put(run);
    }

    /// For the hooks of one pod that ran together, which all saw the same connections.
    pub fn record_hooks_ended(&self, runs: Vec<GateRun>) {
        let most = |count: fn(&GateRun) -> u64| runs.iter().map(count).max().unwrap_or(0);
        self.metrics.gate_connections_moved.inc_by(most(|run| run.connections_moved));
        self.metrics.gate_connections_not_moved.inc_by(most(|run| run.connections_not_moved));
        let weight = |run: &GateRun| (run.is_warning(), run.waited_ms);
        if let Some(run) = runs.into_iter().max_by_key(weight) {
            self.notify(Notice::GateOpened(run));
        }
    }

    /// Amends the gates of one pod with the connections that came after they had opened.
    pub fn record_late(&mut self, runs: Vec<GateRun>) {
        // Each container's hook saw the same connections.
        let worst = runs.iter().max_by_key(|run| run.late_connections).cloned();
        runs.into_iter().for_each(|run| self.gates.amend(run));
        if let Some(worst) = worst {
            self.metrics.gate_late_connections.inc_by(worst.late_connections);
            self.notify(Notice::LateConnections(worst));
        }
    }

    /// With no cluster, or one that is far behind, the notice is dropped.
    pub fn notify(&self, notice: Notice) {
        if let Some(notices) = &self.notices {
            let _ = notices.try_send(notice);
        }
    }
}

/// The cluster says how a pod's containers ended some time before or after its DEL.
fn is_complete(timeline: &Timeline) -> bool {
    timeline.sigkill.is_some() || timeline.gone_at_ms.is_some()
}
