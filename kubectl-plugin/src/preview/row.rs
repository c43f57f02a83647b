//! What the label would do to one workload, and what its owner must weigh. Pure.

use std::time::Duration;

use drain_api::{
    tables::{Column, table_of},
    termination::Workload,
};
use drain_pod::{
    control::Control,
    label::{self, CHANGES, LabelRules},
    limits::{Grace, Limits},
    network::has_sidecar,
    parameters::{Parameters, query_of},
    pre_stop::OwnHook,
    remedy::{UNDO_FIRST, UNSEEN_WORK},
    spec::{self, grace_seconds},
};
use k8s_openapi::{
    api::{
        apps::v1::DeploymentStrategy,
        core::v1::{Container, Pod, PodSpec},
    },
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use serde::{Deserialize, Serialize};

use crate::text;

const LEFT_ALONE: &str = "is left alone";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    namespace: String,
    #[serde(flatten)]
    workload: Workload,
    /// Its hooks and grace period now.
    today: Stop,
    /// The same under the label, or `None` if those would not change.
    with_label: Option<Stop>,
    /// That change in words.
    changes: Option<String>,
    /// Why they would not change.
    left_alone_because: Option<String>,
    /// It keeps its own hooks, and its clients are moved while they run.
    moves_clients: bool,
    /// All that in a few words.
    effect: String,
    warnings: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Stop {
    hooks: Vec<PreviewHook>,
    grace_seconds: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PreviewHook {
    container: String,
    /// `none`, `sleep 15`, `script`, or the gate's path.
    pre_stop: String,
}

/// How a controller replaces its pods.
#[derive(Default, Deserialize)]
pub struct Replacement {
    pub replicas: Option<i32>,
    strategy: Option<DeploymentStrategy>,
}

pub struct Surroundings<'a> {
    pub policy: &'a LabelRules,
    /// With the label.
    pub namespace: &'a ObjectMeta,
    pub replacement: &'a Replacement,
}

impl Row {
    pub fn new(workload: Workload, pod: &Pod, surroundings: &Surroundings<'_>) -> Self {
        let gated = surroundings.policy.gate(pod, surroundings.namespace);
        let today = Stop::of(pod);
        let has_gate = today.hooks.iter().any(|hook| query_of(&hook.pre_stop).is_some());
        let mut warnings = warnings(&workload, pod, gated.is_ok() || has_gate, surroundings);
        let has_sleep =
            |stop: &Stop| stop.hooks.iter().any(|hook| hook.pre_stop.starts_with("sleep"));
        let had_sleep = has_sleep(&Stop::of(&label::undo(pod, surroundings.policy.gate_port)));
        if gated.is_ok() && had_sleep {
            warnings.push(format!("its sleep can end early, which is right only {UNSEEN_WORK}"));
        }
        // A template has no status, and the policy changes none.
        let is_injected = had_sleep && !has_sleep(&today) && pod.status.is_none();
        if is_injected {
            warnings.push(format!("`inject` has replaced its sleep; {UNDO_FIRST}"));
        } else if gated.is_ok() && had_sleep {
            warnings.push(format!(
                "if you replace its sleep with `inject`, and not with the label: {UNDO_FIRST}"
            ));
        }
        let why = |reason: &label::Reason| {
            if has_gate { "it has the gate already".to_owned() } else { reason.to_string() }
        };
        let changes = |pod: &Pod| pod.metadata.annotations.as_ref()?.get(CHANGES).cloned();
        let with_label = gated.as_ref().ok().map(Stop::of);
        let moves_clients =
            gated.is_err() && surroundings.policy.moves_clients(pod, surroundings.namespace);
        let effect = match &with_label {
            Some(stop) => stop.wait_in_words(surroundings),
            None if has_gate => "keeps its gate".to_owned(),
            None if moves_clients => "keeps its hook; its clients are moved".to_owned(),
            None => LEFT_ALONE.to_owned(),
        };
        Self {
            namespace: surroundings.namespace.name.clone().unwrap_or_default(),
            workload,
            today,
            with_label,
            changes: gated.as_ref().ok().and_then(changes),
            moves_clients,
            effect,
            left_alone_because: gated.as_ref().err().map(why),
            warnings,
        }
    }
}

impl Stop {
    fn of(pod: &Pod) -> Self {
        let spec = pod.spec.clone().unwrap_or_default();
        let sidecars =
            spec.init_containers.iter().flatten().filter(|one| OwnHook::of(one) != OwnHook::None);
        Self {
            hooks: spec.containers.iter().chain(sidecars).map(PreviewHook::of).collect(),
            grace_seconds: grace_seconds(&spec),
        }
    }

    fn hooks_in_words(&self) -> &str {
        match &self.hooks[..] {
            [first, rest @ ..] if rest.iter().any(|hook| hook.pre_stop != first.pre_stop) => {
                "several"
            }
            [first, ..] if query_of(&first.pre_stop).is_some() => "gate",
            [first, ..] => &first.pre_stop,
            [] => "none",
        }
    }

    /// For a pod that has the label's hook.
    fn wait_in_words(&self, Surroundings { policy, replacement, .. }: &Surroundings<'_>) -> String {
        let query = self.hooks.iter().find_map(|hook| query_of(&hook.pre_stop));
        let defaults = Parameters {
            sleep: Duration::from_secs(policy.sleep_seconds),
            ..Parameters::default()
        };
        let parameters = defaults.with_query(query.unwrap_or_default()).0;
        let grace = Grace { seconds: self.grace_seconds, probe_seconds: None, is_deletion: true };
        let Limits { min, timeout, .. } = Limits::new(&parameters, grace);
        let [usual, most] =
            [parameters.quiet.max(min).min(timeout), timeout].map(|it| it.as_secs_f64());
        if parameters.control == Control::Sleep {
            format!("waits until its clients have left, {most} s at most")
        } else if replacement.is_recreated() && min.is_zero() {
            "does not wait, as its strategy is Recreate".to_owned()
        } else {
            format!("waits about {usual} s, {most} s at most")
        }
    }
}

impl PreviewHook {
    fn of(container: &Container) -> Self {
        let path = || spec::pre_stop(container)?.http_get.as_ref()?.path.clone();
        let pre_stop = match OwnHook::of(container) {
            OwnHook::None => "none".to_owned(),
            OwnHook::Sleep(sleep) => format!("sleep {}", sleep.time),
            OwnHook::Other => path()
                .filter(|path| query_of(path).is_some())
                .unwrap_or_else(|| "script".to_owned()),
        };
        Self { container: container.name.clone(), pre_stop }
    }
}

impl Replacement {
    fn is_recreated(&self) -> bool {
        self.strategy.as_ref().is_some_and(|strategy| strategy.type_.as_deref() == Some("Recreate"))
    }

    /// Whether its only pod goes before the next is ready.
    fn leaves_a_gap(&self, kind: &str) -> bool {
        // A percentage of one pod is rounded up for the surge, and down for the other.
        let is_at_least = |value: &Option<IntOrString>, percent: i32| match value {
            Some(IntOrString::Int(count)) => *count > 0,
            Some(IntOrString::String(text)) => {
                text.trim_end_matches('%').parse().is_ok_and(|share: i32| share >= percent)
            }
            None => 25 >= percent,
        };
        let strategy = self.strategy.clone().unwrap_or_default();
        let update = strategy.rolling_update.unwrap_or_default();
        let surges = matches!(kind, "Deployment" | "Rollout")
            && !self.is_recreated()
            && is_at_least(&update.max_surge, 1)
            && !is_at_least(&update.max_unavailable, 100);
        self.replicas == Some(1) && !surges
    }
}

fn warnings(
    workload: &Workload,
    pod: &Pod,
    has_gate: bool,
    surroundings: &Surroundings<'_>,
) -> Vec<String> {
    let Surroundings { namespace, replacement, .. } = *surroundings;
    let (default, metadata) = (PodSpec::default(), &pod.metadata);
    let spec = pod.spec.as_ref().unwrap_or(&default);
    let label_on = |object: &ObjectMeta, key: &str| object.labels.as_ref()?.get(key).cloned();
    let dataplane = [metadata, namespace]
        .into_iter()
        .find_map(|object| label_on(object, "istio.io/dataplane-mode"));
    let all = [
        (
            has_gate && replacement.leaves_a_gap(&workload.kind),
            "it has one replica and no surge, so its clients have nowhere to go while the gate waits; add a replica, or surge with maxUnavailable: 0",
        ),
        (
            has_sidecar(metadata, spec, namespace),
            "it has a mesh sidecar, behind which a gate is only a sleep; keep its own hook, and the mesh's drain",
        ),
        (
            has_gate && dataplane.as_deref() == Some("ambient"),
            "it is in an ambient mesh, where the gate moves HTTP/1 clients and not those of gRPC",
        ),
        (
            grace_seconds(spec) == 0,
            "its grace period is 0, so it is killed at once and no hook runs; raise terminationGracePeriodSeconds to protect its clients",
        ),
    ];
    all.into_iter().filter(|&(applies, _)| applies).map(|(_, text)| text.to_owned()).collect()
}

pub fn draw(rows: &[Row]) -> String {
    let columns: &[Column<'_, Row>] = &[
        ("NAMESPACE", &|row| row.namespace.clone()),
        ("WORKLOAD", &|row| row.workload.to_string()),
        ("HOOKS TODAY", &|row| row.today.hooks_in_words().to_owned()),
        ("GRACE PERIOD", &|row| match (row.today.grace_seconds, &row.with_label) {
            (today, Some(Stop { grace_seconds, .. })) if today != *grace_seconds => {
                format!("{today}s, then {grace_seconds}s")
            }
            (today, _) => format!("{today}s"),
        }),
        ("WITH THE LABEL", &|row| row.effect.clone()),
    ];
    let has_namespaces = rows.iter().any(|row| row.namespace != rows[0].namespace);
    let mut lines = vec![table_of(&columns[usize::from(!has_namespaces)..], rows), String::new()];
    for row in rows {
        let place = if has_namespaces { format!(" in {}", row.namespace) } else { String::new() };
        let (name, is_left_alone) = (format!("{}{place}", row.workload), row.effect == LEFT_ALONE);
        let why = row.left_alone_because.iter().filter(|_| is_left_alone);
        lines.extend(
            why.map(|why| text::paragraph("", format_args!("{name} {LEFT_ALONE}, as {why}."))),
        );
        let warn = |warning| text::paragraph("warning: ", format_args!("{name}: {warning}"));
        lines.extend(row.warnings.iter().map(warn));
    }
    lines.join("\n").trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_lone_pod_leaves_a_gap_unless_its_successor_comes_first() {
        let update = |surge, unavailable| json!({"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}});
        for (kind, replicas, strategy, expected) in [
            ("Deployment", 1, update(json!("25%"), json!("25%")), false),
            ("Deployment", 1, update(json!(0), json!("25%")), true),
            ("Deployment", 1, update(json!(1), json!(1)), true),
            ("Deployment", 1, update(json!(1), json!("100%")), true),
            ("Deployment", 1, json!({"type": "Recreate"}), true),
            ("Deployment", 2, update(json!(0), json!(1)), false),
            ("Rollout", 1, json!({"canary": {}}), false),
            ("StatefulSet", 1, json!(null), true),
        ] {
            let replacement: Replacement =
                serde_json::from_value(json!({"replicas": replicas, "strategy": strategy}))
                    .unwrap();
            assert_eq!(replacement.leaves_a_gap(kind), expected, "{kind} {strategy}");
        }
    }
}
