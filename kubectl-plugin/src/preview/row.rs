//! What the label would do to one workload, and what its owner must weigh. Pure.

use drain_api::{
    tables::{Column, table_of},
    termination::Workload,
    text::Plain,
};
use drain_pod::{
    label::{self, CHANGES, LabelRules},
    network::has_sidecar,
    parameters::query_of,
    pre_stop::OwnHook,
    remedy::UNSEEN_WORK,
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

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    namespace: String,
    #[serde(flatten)]
    workload: Workload,
    today: Stop,
    /// `None` if it would be left alone.
    with_label: Option<Stop>,
    changes: Option<String>,
    left_alone_because: Option<String>,
    /// It keeps its own hooks, and its clients are moved while they run.
    moves_clients: bool,
    warnings: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Stop {
    hooks: Vec<ContainerHook>,
    grace_seconds: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ContainerHook {
    container: String,
    /// `none`, `sleep 15`, `script`, or the gate's path.
    pre_stop: String,
}

/// How a controller replaces its pods.
#[derive(Default, Deserialize)]
pub struct Replacement {
    replicas: Option<i32>,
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
        if gated.is_ok() && today.hooks.iter().any(|hook| hook.pre_stop.starts_with("sleep")) {
            warnings.push(format!("its sleep can end early, which is right {UNSEEN_WORK}"));
        }
        let why = |reason: &label::Reason| {
            if has_gate { "it has the gate already".to_owned() } else { reason.to_string() }
        };
        let changes = |pod: &Pod| pod.metadata.annotations.as_ref()?.get(CHANGES).cloned();
        Self {
            namespace: surroundings.namespace.name.clone().unwrap_or_default(),
            workload,
            today,
            with_label: gated.as_ref().ok().map(Stop::of),
            changes: gated.as_ref().ok().and_then(changes),
            moves_clients: gated.is_err()
                && surroundings.policy.moves_clients(pod, surroundings.namespace),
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
            hooks: spec.containers.iter().chain(sidecars).map(ContainerHook::of).collect(),
            grace_seconds: grace_seconds(&spec),
        }
    }

    fn hooks_in_words(&self) -> String {
        match &self.hooks[..] {
            [first, rest @ ..] if rest.iter().all(|hook| hook.pre_stop == first.pre_stop) => {
                first.pre_stop.clone()
            }
            all => Vec::from_iter(
                all.iter().map(|hook| format!("{}: {}", hook.container, hook.pre_stop)),
            )
            .join(", "),
        }
    }
}

impl ContainerHook {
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
            && strategy.type_.as_deref() != Some("Recreate")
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
        ("HOOKS TODAY", &|row| row.today.hooks_in_words()),
        ("GRACE PERIOD", &|row| match (row.today.grace_seconds, &row.with_label) {
            (today, Some(Stop { grace_seconds, .. })) if today != *grace_seconds => {
                format!("{today}s, then {grace_seconds}s")
            }
            (today, _) => format!("{today}s"),
        }),
        ("WITH THE LABEL", &|row| match (&row.with_label, &row.left_alone_because) {
            (Some(stop), _) => stop.hooks_in_words(),
            (None, _) if row.moves_clients => "keeps its hook; its clients are moved".to_owned(),
            (None, why) => format!("left alone, as {}", why.as_deref().unwrap_or_default()),
        }),
    ];
    let mut text = table_of(columns, rows);
    let warnings =
        rows.iter().flat_map(|row| row.warnings.iter().map(move |warning| (row, warning)));
    for (index, (Row { namespace, workload, .. }, warning)) in warnings.enumerate() {
        let gap = if index == 0 { "\n" } else { "" };
        text += &format!(
            "{gap}\nwarning: {}",
            Plain(format_args!("{workload} in {namespace}: {warning}"))
        );
    }
    text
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
