//! The one change that a piece of advice asks for, as a command and in words.

use std::{fmt, time::Duration};

use drain_api::{
    gate::DEFAULT_PORT,
    termination::{ContainerHook, Cost, Template, Termination},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::Labelling;
use crate::{
    label::{FOLLOW, KEY, Label, Mode, PARAMETERS},
    parameters::{PATH, query_of},
    pre_stop::OwnHook,
    spec::{DEFAULT_GRACE_SECONDS, entry},
};

/// The kinds whose pod template `kubectl patch` can merge into, containers included.
const BUILT_IN: [&str; 4] = ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The label alone, for a pod that keeps its hook.
    Label,
    /// The label and the hook that it stands for.
    Gate(Mode),
    Follow,
    /// One of the gate's parameters, and the seconds by which that may lengthen its wait.
    Parameter {
        key: &'static str,
        value: String,
        more_seconds: u64,
    },
    LengthenSleeps {
        seconds: u64,
    },
    RaiseGrace {
        seconds: u64,
    },
    RaiseDeadline {
        seconds: u64,
    },
    KeepAReplica,
    LabelNamespace,
    Enforce,
    Doctor,
    Preview,
}

/// To follow a colon.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label => write!(f, "label its pods {KEY}=enabled"),
            Self::Gate(mode) => write!(f, "give its pods the gate, with {KEY}={}", mode.word()),
            Self::Follow => write!(f, "annotate its pods {FOLLOW}=true, to count their requests"),
            Self::Parameter { key, value, .. } => write!(f, "give its gate {key}={value}"),
            Self::LengthenSleeps { seconds } => write!(f, "lengthen the sleep by {seconds} s"),
            Self::RaiseGrace { seconds } => write!(f, "add {seconds} s to its grace period"),
            Self::RaiseDeadline { seconds } => write!(f, "give its hold {seconds} s"),
            Self::KeepAReplica => f.write_str("keep another replica ready, if two may run at once"),
            Self::LabelNamespace => write!(f, "label the namespace {KEY}=enabled"),
            Self::Enforce => f.write_str("set the chart's plugin.mode to enforce"),
            Self::Doctor => f.write_str("check the nodes"),
            Self::Preview => f.write_str("see what the label does to it"),
        }
    }
}

/// The workload that a command is for, as one of its pods showed it.
struct Subject<'a> {
    namespace: &'a str,
    kind: &'a str,
    /// Such as `-n shop deployment/web`.
    target: String,
    cost: &'a Cost,
    labelling: Labelling<'a>,
}

impl Change {
    /// For a POSIX shell. `None` if no command could make the change, as in a pod with no template.
    pub fn command(&self, newest: &Termination, labelling: Labelling<'_>) -> Option<String> {
        let (namespace, workload) = (&newest.name.namespace, newest.workload());
        // Whoever may create Events can write a record.
        let is_name = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c))
        };
        if ![namespace, &workload.kind, &workload.name].into_iter().all(|text| is_name(text)) {
            return None;
        }
        let (target, cost) = (format!("-n {namespace} {workload}"), &newest.cost);
        self.command_for(&Subject { namespace, kind: &workload.kind, target, cost, labelling })
    }

    fn command_for(&self, subject: &Subject<'_>) -> Option<String> {
        let Subject { namespace, target, .. } = subject;
        let labelled = |mode: Mode| json!({"metadata": {"labels": {KEY: mode.word()}}});
        let annotated = |key: &str, value: &str| json!({"metadata": {"annotations": {key: value}}});
        match self {
            Self::Label => subject.patch_template(labelled(Mode::Enabled)),
            Self::Gate(mode) => {
                let patch = subject.patch_template(labelled(*mode))?;
                let has_policy = subject.labelling.has_policy == Some(true);
                Some(if has_policy { patch } else { subject.through_inject(&patch) })
            }
            Self::Follow => subject.patch_template(annotated(FOLLOW, "true")),
            Self::Parameter { key, value, more_seconds } => {
                subject.set_parameter(&format!("{key}={value}"), *more_seconds)
            }
            Self::LengthenSleeps { seconds } => {
                let more = Duration::from_secs(*seconds);
                let longer = |text: &str| Some(json!(OwnHook::from_text(text).lengthened(more)?));
                let mut spec = subject.with_hooks(longer)?;
                spec["terminationGracePeriodSeconds"] = subject.grace_plus(*seconds).into();
                subject.patch_template(json!({"spec": spec}))
            }
            Self::RaiseGrace { seconds } => {
                let spec = json!({"terminationGracePeriodSeconds": subject.grace_plus(*seconds)});
                subject.patch_template(json!({"spec": spec}))
            }
            Self::RaiseDeadline { seconds } => {
                subject.patch_template(annotated("cni-drain/deadline", &format!("{seconds}s")))
            }
            Self::KeepAReplica => match subject.kind {
                "Deployment" => {
                    let update = json!({"maxSurge": "25%", "maxUnavailable": 0});
                    let strategy = json!({"type": "RollingUpdate", "rollingUpdate": update});
                    subject.patch(&json!({"spec": {"strategy": strategy}}))
                }
                "StatefulSet" | "ReplicaSet" => {
                    Some(format!("kubectl scale {target} --current-replicas=1 --replicas=2"))
                }
                _ => None,
            },
            Self::LabelNamespace => {
                Some(format!("kubectl label namespace {namespace} --overwrite {KEY}=enabled"))
            }
            Self::Enforce => {
                let Chart { namespace, release, source } = subject.labelling.chart?;
                Some(format!(
                    "helm upgrade -n {namespace} {release} {source} --reuse-values --set plugin.mode=enforce"
                ))
            }
            Self::Doctor => Some("kubectl cni-drain doctor".to_owned()),
            Self::Preview => Some(format!("kubectl cni-drain preview {target}")),
        }
    }
}

/// Where cni-drain is installed.
#[derive(Clone, Debug)]
pub struct Chart {
    namespace: String,
    release: String,
    /// The words by which Helm finds the same chart again.
    source: String,
}

impl Chart {
    /// From one of the agents' pods. A released chart says there where it came from.
    pub fn of(agent: &ObjectMeta) -> Self {
        let or = |found: Option<&str>, default: &str| found.unwrap_or(default).to_owned();
        Self {
            namespace: or(agent.namespace.as_deref(), "kube-system"),
            release: or(entry(&agent.labels, "app.kubernetes.io/instance"), "cni-drain"),
            source: or(entry(&agent.annotations, "cni-drain/chart"), "deploy/chart"),
        }
    }
}

impl Subject<'_> {
    fn patch_template(&self, template: Value) -> Option<String> {
        self.patch(&json!({"spec": {"template": template}}))
    }

    fn patch(&self, patch: &Value) -> Option<String> {
        let has_list = patch.pointer("/spec/template/spec/containers").is_some();
        let option = match self.kind {
            kind if BUILT_IN.contains(&kind) => "",
            "Rollout" if !has_list => " --type=merge",
            _ => return None,
        };
        let quoted = patch.to_string().replace('\'', "\\u0027");
        Some(format!("kubectl patch {}{option} -p '{quoted}'", self.target))
    }

    /// `inject` reads the mode from the pod's own label, or else from `--mode`.
    fn through_inject(&self, patch: &str) -> String {
        let port = self.cost.gate_port.filter(|&port| port != DEFAULT_PORT);
        let mut options = port.map(|port| format!(" --gate-port={port}")).unwrap_or_default();
        if self.has_replaced_a_sleep() {
            options += " --mode=replace-sleep";
        }
        format!(
            "{patch} --dry-run=client -o yaml | kubectl cni-drain inject{options} | kubectl replace -f -"
        )
    }

    /// A hook that was written by hand has its parameters in its path. Any other takes the annotation's.
    fn set_parameter(&self, pair: &str, more_seconds: u64) -> Option<String> {
        let Template { gate_parameters, is_injected, .. } = &self.cost.template;
        let in_path = |path: &str| {
            let query = with_pair(query_of(path).filter(|_| !is_injected)?, pair);
            Some(json!({"httpGet": {"path": format!("{PATH}?{query}")}}))
        };
        let mut template = match self.with_hooks(in_path) {
            Some(spec) => json!({"spec": spec}),
            None => {
                json!({"metadata": {"annotations": {PARAMETERS: with_pair(gate_parameters, pair)}}})
            }
        };
        // For an added wait, the label and `inject` raise it themselves.
        if more_seconds > 0 && (!is_injected || self.has_replaced_a_sleep()) {
            template["spec"]["terminationGracePeriodSeconds"] =
                self.grace_plus(more_seconds).into();
        }
        let patch = self.patch_template(template)?;
        Some(if *is_injected && !self.is_by_policy() { self.through_inject(&patch) } else { patch })
    }

    /// A pod's spec with the hooks that `change` gives. `None` if it gives none.
    fn with_hooks(&self, change: impl Fn(&str) -> Option<Value>) -> Option<Value> {
        let changed = |ContainerHook { container, pre_stop }: &ContainerHook| {
            Some(json!({"name": container, "lifecycle": {"preStop": change(pre_stop)?}}))
        };
        let containers = Vec::from_iter(self.cost.template.hooks.iter().filter_map(changed));
        (!containers.is_empty()).then(|| json!({"containers": containers}))
    }

    fn is_by_policy(&self) -> bool {
        let label = Label::of(self.cost.label.as_ref(), self.labelling.of_namespace);
        self.labelling.has_policy == Some(true) && label.is_some_and(|label| label.is_on())
    }

    fn has_replaced_a_sleep(&self) -> bool {
        self.cost.gate.as_ref().is_some_and(|gate| gate.time.sleep_before_ms > Some(0))
    }

    fn grace_plus(&self, seconds: u64) -> u64 {
        self.cost.grace_seconds.unwrap_or(DEFAULT_GRACE_SECONDS).saturating_add(seconds)
    }
}

/// `query`, with `pair` in place of any that has the same key.
fn with_pair(query: &str, pair: &str) -> String {
    let key_of = |pair: &str| pair.split('=').next().unwrap_or(pair).trim().to_lowercase();
    let others =
        query.split('&').filter(|old| !old.trim().is_empty() && key_of(old) != key_of(pair));
    Vec::from_iter(others.chain([pair])).join("&")
}
