//! What a cluster says of one pod. No type here is Kubernetes's own.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use drain_api::{
    gate::GateRun,
    record::PodName,
    settings::Annotations,
    termination::{GateUse, PreStop, Template, Workload},
    time::Uptime,
};
use drain_pod::{
    destination::Backend, hooks::GateHook, kept::KeptHooks, label::Label, parameters::Parameters,
    ports::PortHints,
};
use serde::{Deserialize, Serialize};

use super::Part;

/// Kept in the run dir too, so that gates come back after a restart with the API server away.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pod {
    #[serde(flatten)]
    pub name: PodName,
    pub annotations: Annotations,
    /// Empty for a pod that has no netns of its own, or none any more.
    pub addresses: Vec<IpAddr>,
    pub is_terminating: bool,
    /// kubelet runs it from a file. Its API object is only a mirror, and may go while it lives.
    pub is_static: bool,
    /// What its deletion allows, and until then what its spec asks for.
    pub grace_seconds: u64,
    pub spec_grace_seconds: Option<u64>,
    /// The shortest that a probe of a container with a hook sets for a restart.
    pub probe_grace_seconds: Option<u64>,
    /// Its deletion allows less than its spec's grace period.
    pub is_forced: bool,
    pub hooks: Vec<GateHook>,
    /// Istio has pointed them at its sidecar, which passes them on.
    pub has_rewritten_hooks: bool,
    /// It has a mesh's sidecar, or asks for one.
    pub has_sidecar: bool,
    /// Whether a container has what it takes to add a qdisc.
    pub may_add_qdisc: bool,
    pub runtime_class: Option<String>,
    /// Whether a container has ever failed.
    pub has_crashed: bool,
    /// What a call from inside the pod gets, if the pod allows such calls.
    pub inner_hook: Option<GateHook>,
    /// It cannot end without kubelet calling a hook that is meant for us.
    pub expects_hook: bool,
    pub last_hook: Option<LastHook>,
    #[serde(flatten)]
    pub workload: Workload,
    pub pre_stop: PreStop,
    pub do_hooks_differ: bool,
    /// Why the label would leave it alone, whatever its hooks are.
    pub left_alone_because: Option<String>,
    /// Whether it asks for the filters, or asks not to have them.
    pub follow: Option<bool>,
    /// The value of its own label.
    pub label: Option<String>,
    /// The model keeps this up to date.
    pub namespace_label: Option<String>,
    /// Whether the label, if it had that, would have it followed.
    pub suits_label: bool,
    /// Its hooks, unless one is the gate.
    pub kept_hooks: Option<KeptHooks>,
    /// The longest of its hooks that are only a sleep.
    pub sleep_ms: Option<u64>,
    /// In Unix time.
    pub deleted_at_ms: Option<u64>,
    /// Whether it took a SIGKILL to stop a container. `None` until all have ended.
    pub was_killed: Option<bool>,
    #[serde(flatten)]
    pub hints: PortHints,
    pub declares_udp: bool,
    pub template: Template,
    /// What tells its Services, if it has any hook or is terminating.
    pub backend: Option<Backend>,
    /// The path at which Prometheus is told to scrape it.
    pub scrape_path: Option<String>,
    /// What is wrong with its hooks as they are written.
    pub hook_problems: Vec<String>,
    /// Why nothing may wait for this pod any more.
    pub release: Option<String>,
}

/// The last call of a pod's gate that was answered, or found to have been missed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastHook {
    pub ended: Uptime,
    pub summary: GateUse,
}

impl From<&GateRun> for LastHook {
    fn from(run: &GateRun) -> Self {
        let &GateRun { ended, outcome, connections_served, saved_ms, time, held_on, .. } = run;
        let (obstacle, unmovable) = (run.not_moved.obstacle.clone(), run.not_moved.unmovable());
        let summary =
            GateUse { outcome, connections_served, saved_ms, time, held_on, obstacle, unmovable };
        Self { ended, summary }
    }
}

impl Pod {
    /// Whether the hook was for the stop that a DEL has ended, and not for an earlier restart.
    pub fn is_of_last_stop(&self, hook: &LastHook, del_ended: Uptime) -> bool {
        const STOP_TO_DEL: Duration = Duration::from_secs(120);

        del_ended.since(hook.ended)
            < Duration::from_secs(self.grace_seconds).saturating_add(STOP_TO_DEL)
    }

    /// Whether the label has it followed, and its clients moved beside its own hooks.
    pub fn is_labelled(&self) -> bool {
        let label = Label::of(self.label.as_ref(), self.namespace_label.as_ref());
        self.suits_label && label.is_some_and(|label| label.is_on())
    }

    pub fn has_gate(&self) -> bool {
        !self.hooks.is_empty() || self.inner_hook.is_some()
    }

    /// Under an ambient mesh a proxy accepts every client, so it is on `lo` that the app refuses one.
    pub fn refusals(&self, ifname: &str) -> Part {
        Part::Refusals { ifname: if self.hints.is_ambient { "lo" } else { ifname }.to_owned() }
    }

    /// All that is wrong with its hooks, their parameters included.
    pub fn problems(&self) -> Vec<String> {
        let hooks = self.hooks.iter().chain(&self.inner_hook);
        let warnings = hooks.flat_map(|hook| Parameters::default().with_query(&hook.query).1);
        let bad_parameters =
            BTreeSet::from_iter(warnings.map(|warning| format!("preStop hook: {warning}")));
        self.hook_problems.iter().cloned().chain(bad_parameters).collect()
    }
}
