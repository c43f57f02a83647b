//! The agent's Prometheus metrics. No label ever holds a peer's address.

use std::{fmt::Display, sync::atomic::AtomicU64};

use drain_api::{
    drain::Drain,
    gate::{GateOutcome, GateRun, HeldBy},
    record::{Outcome, label},
    status::{GateState, Status},
    termination::Workload,
    text::Plain,
    time::seconds,
    totals::{Totals, WorkloadTotals},
};
use drain_core::{protocol::Fault, store};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

pub type Labelled<M, const N: usize> = Family<[(&'static str, String); N], M>;

const WAIT_BUCKETS: [f64; 9] = [0.01, 0.1, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0];

/// Declares [`Metrics`] from rows of `name: Type => "help"`. A field's name is its metric's name.
/// A type that has no default is followed by `= value`.
macro_rules! metrics {
    (@initial) => { Default::default() };
    (@initial $value:expr) => { $value };
    ($($visibility:vis $name:ident: $kind:ty $(= $value:expr)? => $help:literal,)*) => {
        pub struct Metrics {
            registry: Registry,
            $($visibility $name: $kind,)*
            /// In the order of `BY_WORKLOAD`.
            by_workload: [Labelled<Counter<f64, AtomicU64>, 3>; BY_WORKLOAD.len()],
        }

        fn register_all(mut registry: Registry) -> Metrics {
            $(
                let $name: $kind = metrics!(@initial $($value)?);
                registry.register(stringify!($name), $help, $name.clone());
            )*
            let by_workload = BY_WORKLOAD
                .map(|(name, help, _)| register(&mut registry, &format!("workload_{name}"), help));
            Metrics { registry, $($name,)* by_workload }
        }
    };
}

metrics! {
    flows: Labelled<Gauge, 2> => "Live TCP flows of a pod",
    sandboxes: Gauge => "Sandboxes that the agent knows",
    sandboxes_unreachable: Gauge => "Sandboxes whose netns the agent cannot open",
    holds_running: Gauge => "Sandboxes whose DEL is waiting",
    holds: Labelled<Counter, 1> => "Finished sandboxes, by outcome",
    hold_duration_seconds: Histogram = Histogram::new(WAIT_BUCKETS) => "How long DEL waited",
    bytes_saved: Counter => "Bytes queued at DEL and acknowledged during the hold",
    bytes_lost: Counter => "Bytes queued at DEL and never acknowledged",
    bytes_lost_before_hold: Counter => "Bytes dropped by resets just before DEL",
    flows_reset: Counter => "Flows whose peer was sent an RST at the end of a hold",
    flows_not_reset: Counter => "Flows that were due an RST and got none",
    flows_shielded: Counter => "Flows from which the shield withheld data",
    gates_listening: Gauge => "Sandboxes with a preStop gate",
    gates_failed: Gauge => "Sandboxes whose hook finds no gate",
    gates: Labelled<Counter, 2> => "Answered hooks, by outcome and by what held them last",
    gate_duration_seconds: Histogram = Histogram::new(WAIT_BUCKETS) => "How long a hook waited",
    gate_busy_connections: Counter => "Connections that were busy when a gate opened",
    pub gate_late_connections: Counter => "Connections that arrived after a gate opened",
    pub gate_connections_moved: Counter
        => "Connections whose client a gate told to leave, and which left",
    pub gate_connections_not_moved: Counter
        => "Connections that were used during a gate and still open at its end",
    pub wakeups: Counter => "Times that eBPF's count woke a hold",
    pub count_corrections: Counter => "Flows by which sock_diag has moved a count",
    pub reaped: Counter => "Sandboxes that went with no DEL",
    pub installed: Gauge => "1 while the installer finds its entry in the conflist",
    pub config_writes: Counter => "Times that the installer wrote the conflist",
    faults: Labelled<Counter, 1> => "Faults that made an answer slower or less complete",
}

type Figure = (&'static str, &'static str, fn(&Totals) -> f64);

const BY_WORKLOAD: [Figure; 13] = [
    ("terminations", "Pods that have ended", |totals| totals.terminations as f64),
    ("requests_cut", "Requests that a terminating pod was seen to cut", |totals| {
        totals.requests_cut as f64
    }),
    (
        "connections_refused",
        "Connections and datagrams of clients that a terminating pod refused",
        |totals| totals.connections_refused as f64,
    ),
    (
        "refusals_in_doubt",
        "Refused connections that may have been scrapes or harmless redials",
        |totals| totals.refusals_in_doubt as f64,
    ),
    (
        "terminations_in_doubt",
        "Terminations that may have failed more requests than were counted",
        |totals| totals.unknown.failed as f64,
    ),
    (
        "connections_cut",
        "Connections that ended in use, and whose requests could not be seen",
        |totals| totals.connections_cut as f64,
    ),
    ("bytes_lost", "Bytes that were written and never acknowledged", |totals| {
        totals.bytes_lost as f64
    }),
    ("bytes_saved", "Bytes that were acknowledged during a hold", |totals| {
        totals.bytes_saved as f64
    }),
    ("sigkills", "Pods that took a SIGKILL to stop", |totals| totals.sigkills as f64),
    ("deletions", "Terminations that began with a deletion that was seen", |totals| {
        totals.measured as f64
    }),
    ("termination_seconds", "Time from those deletions to the end of DEL", |totals| {
        seconds(totals.termination_ms)
    }),
    ("saved_seconds", "Time by which gates were sooner than the sleep that pods had", |totals| {
        seconds(totals.saved_ms)
    }),
    ("added_seconds", "Time that gates and holds have added", |totals| seconds(totals.added_ms)),
];

pub fn new_registry() -> Registry {
    Registry::with_prefix("cni_drain")
}

pub fn register<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

pub fn encode(registry: &Registry) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, registry);
    text
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = register_all(new_registry());
        // `increase` misses the first step of a series that did not start at zero.
        for outcome in Outcome::ALL {
            metrics.holds.get_or_create(&[("outcome", label(outcome))]).inc_by(0);
        }
        for fault in Fault::ALL {
            metrics.count_faults(fault, 0);
        }
        for outcome in GateOutcome::ALL {
            for held_by in HeldBy::ALL.map(Some).into_iter().chain([None]) {
                metrics.count_gates(outcome, held_by, 0);
            }
        }
        metrics
    }
}

impl Metrics {
    fn count_gates(&self, outcome: GateOutcome, held_by: Option<HeldBy>, times: u64) {
        let held_by = held_by.map_or("nothing".to_owned(), label);
        self.gates
            .get_or_create(&[("outcome", label(outcome)), ("held_by", held_by)])
            .inc_by(times);
    }

    /// Counts a fault and logs it.
    pub fn fault(&self, fault: Fault, detail: impl Display) {
        tracing::warn!(fault = label(fault), "{}", Plain(detail));
        self.count_faults(fault, 1);
    }

    /// Goes on without a file that could not be read or written.
    pub fn tolerate<T>(&self, result: Result<T, store::Error>) -> Option<T> {
        result.inspect_err(|error| self.fault(error.into(), error)).ok()
    }

    pub fn count_faults(&self, fault: Fault, times: u64) {
        self.faults.get_or_create(&[("fault", label(fault))]).inc_by(times);
    }

    pub fn count_drain(&self, drain: &Drain) {
        self.holds.get_or_create(&[("outcome", label(drain.outcome))]).inc();
        self.hold_duration_seconds.observe(seconds(drain.waited_ms));
        if let Some(lost) = drain.bytes_lost {
            self.bytes_lost.inc_by(lost);
            self.bytes_saved.inc_by(drain.bytes_queued.saturating_sub(lost));
        }
        self.bytes_lost_before_hold.inc_by(drain.bytes_lost_before_hold.unwrap_or(0));
        self.flows_reset.inc_by(drain.flows_reset as u64);
        self.flows_not_reset.inc_by(drain.flows_not_reset as u64);
        self.flows_shielded.inc_by(drain.flows_shielded);
    }

    pub fn count_gate(&self, run: &GateRun) {
        self.count_gates(run.outcome, run.held_by, 1);
        if !matches!(run.outcome, GateOutcome::NotDeleting | GateOutcome::Missed) {
            self.gate_duration_seconds.observe(seconds(run.waited_ms));
        }
        self.gate_busy_connections.inc_by(run.busy_connections as u64);
    }

    fn set_workloads(&self, status: &Status, workloads: &[WorkloadTotals]) {
        let set = |namespace: &str, workload: &Workload, totals: &Totals| {
            let labels =
                [("namespace", namespace), ("kind", &workload.kind), ("workload", &workload.name)]
                    .map(|(key, value)| (key, Plain(value).to_string()));
            for (family, (.., figure)) in self.by_workload.iter().zip(BY_WORKLOAD) {
                family.get_or_create(&labels).inc_by(figure(totals));
            }
        };
        workloads.iter().for_each(|entry| set(&entry.namespace, &entry.workload, &entry.totals));
        // A series of 0 lets `increase` see a workload's first termination on this node.
        for sandbox in status.sandboxes.iter().filter(|sandbox| !sandbox.workload.name.is_empty()) {
            set(&sandbox.name.namespace, &sandbox.workload, &Totals::default());
        }
    }

    /// The gauges are made anew from `status`, so a pod's series goes when its sandbox does.
    pub(super) fn scrape(&self, status: &Status, workloads: &[WorkloadTotals]) -> String {
        self.set_workloads(status, workloads);
        let sandboxes = &status.sandboxes;
        let mut counted = std::collections::HashSet::new();
        for sandbox in sandboxes.iter().filter(|sandbox| counted.insert(sandbox.netns_cookie)) {
            let name =
                if sandbox.name.pod.is_empty() { &sandbox.key.id } else { &sandbox.name.pod };
            let labels = [
                ("namespace", Plain(&sandbox.name.namespace).to_string()),
                ("pod", Plain(name).to_string()),
            ];
            self.flows.get_or_create(&labels).inc_by(sandbox.flows.cast_signed());
        }
        self.sandboxes.set(sandboxes.len() as i64);
        let unreachable = sandboxes.iter().filter(|sandbox| sandbox.unreachable.is_some());
        self.sandboxes_unreachable.set(unreachable.count() as i64);
        self.holds_running.set(sandboxes.iter().filter(|sandbox| sandbox.held).count() as i64);
        let gates = |states: &[GateState]| {
            sandboxes.iter().filter(|sandbox| states.contains(&sandbox.gate)).count() as i64
        };
        self.gates_listening.set(gates(&[GateState::Listening, GateState::Holding]));
        self.gates_failed.set(gates(&[GateState::Failed]));
        let page = encode(&self.registry);
        self.flows.clear();
        self.by_workload.iter().for_each(Family::clear);
        page
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const PREFACE: &str = "# Metrics

The agent serves these at `/metrics`, on port 9754. Each name starts with `cni_drain_`, and each counter starts at zero.

The `workload_` series outlive an agent's restart. A node keeps those of the 256 workloads that ended a pod last, and shows zeros for those that only run there.
[The JSON fields](json.md) explain the values of `outcome`, `held_by` and `fault`. The evacuator serves `evacuations_total`, by `result`, on port 9756.
The chart's alerts are in [`alerts.yaml`](../../deploy/chart/alerts.yaml). `CniDrainAgentDown` needs kube-state-metrics to notice a node that has no agent pod at all.

| Metric | Type | Labels | Meaning |
|---|---|---|---|
";

    #[test]
    fn the_reference_has_each_metric() {
        let sandbox = json!({
            "id": "", "ifname": "", "workload": "web", "netns": "", "netnsCookie": 1, "flows": 0, "correction": 0,
            "held": false, "shielded": false, "gate": "none", "gateProblems": [],
        });
        let status = serde_json::from_value(json!({"sandboxes": [sandbox]})).unwrap();
        let mut page = PREFACE.to_owned();
        for family in Metrics::default().scrape(&status, &[]).split("# HELP cni_drain_").skip(1) {
            let [help, kind, series, ..] = Vec::from_iter(family.lines())[..] else {
                panic!("{family}")
            };
            let ((name, help), kind) =
                (help.split_once(' ').unwrap(), kind.rsplit(' ').next().unwrap());
            let labels =
                series.split(['{', ',']).skip(1).filter_map(|pair| Some(pair.split_once('=')?.0));
            let (labels, total) =
                (Vec::from_iter(labels).join(", "), if kind == "counter" { "_total" } else { "" });
            page += &format!("| `{name}{total}` | {kind} | {labels} | {help} |\n");
        }
        expect_test::expect_file!["../../../docs/reference/metrics.md"].assert_eq(&page);
    }
}
