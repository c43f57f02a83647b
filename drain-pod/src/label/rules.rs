//! What the label does to a pod. The chart's `templates/_policy.tpl` says the same in CEL, and a
//! test holds the two together.
//!
//! The control is the same pod with no label. So the label may only shorten a sleep on evidence, or
//! add a wait that has time of its own.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{HTTPGetAction, LifecycleHandler, Pod, PodSpec},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};

use super::{
    added, exemption,
    mode::{KEY, Label, Mode},
    original::{self, CHANGES, undo},
    reason::Reason,
    settings::{named_containers, typed_query},
};
use crate::{
    control::Control,
    kept::KeptHooks,
    parameters::PATH,
    pre_stop::OwnHook,
    spec::{entry, grace_seconds},
};

/// What the chart was told.
#[derive(Clone, Debug)]
pub struct LabelRules {
    pub gate_port: u16,
    /// The default `sleep`, rounded up.
    pub sleep_seconds: u64,
    pub runtime_classes: Vec<String>,
    /// The labels of the nodes that have an agent.
    pub node_selector: BTreeMap<String, String>,
}

impl LabelRules {
    /// The pod as it is admitted. One that is left alone gets back whatever an earlier pass replaced.
    pub fn admit(&self, pod: &Pod, namespace: &ObjectMeta) -> Pod {
        match self.gate(pod, namespace) {
            Ok(gated) => gated,
            Err(Reason::NoLabel) => pod.clone(),
            Err(_) => undo(pod, self.gate_port),
        }
    }

    /// The pod with the gate, or why it is left alone. A second pass changes nothing.
    pub fn gate(&self, pod: &Pod, namespace: &ObjectMeta) -> Result<Pod, Reason> {
        let label = Label::on(&pod.metadata, namespace).ok_or(Reason::NoLabel)?;
        if !label.is_on() {
            return Err(Reason::NotOn(label));
        }
        let mut pod = undo(pod, self.gate_port);
        let (metadata, spec) = (&mut pod.metadata, pod.spec.get_or_insert_default());
        exemption::of_pod(metadata, spec, namespace, &self.runtime_classes)
            .or_else(|| exemption::of_hook(metadata, spec, self.gate_port))
            .map_or(Ok(()), Err)?;
        let chosen = choose(metadata, spec)?;
        let hooks =
            Vec::from_iter(chosen.iter().map(|&index| OwnHook::of(&spec.containers[index])));
        let mut typed = typed_query(metadata).unwrap_or_default();

        let mut changes = Vec::new();
        let grace = grace_seconds(spec);
        match Control::of(&hooks).ok_or(Reason::HooksDiffer)? {
            Control::OwnHook | Control::Kept => return Err(Reason::OwnHooks),
            Control::NoHook => {
                added::check_owners(metadata, &label)?;
                typed = added::query(spec, &typed, self.sleep_seconds);
                let raised = grace + added::longest_seconds(&typed, self.sleep_seconds);
                original::raise_grace(metadata, spec, raised);
                changes.push(format!("raised the grace period from {grace} s to {raised} s"));
            }
            Control::Sleep => {
                self.may_replace_a_sleep(spec, &label)?;
                original::keep_grace(metadata);
            }
        }
        let sleep = hooks.first().and_then(OwnHook::sleep).map(|sleep| sleep.time.as_str());
        let path = gate_path(sleep, grace, &typed);

        let names = chosen.iter().map(|&index| spec.containers[index].name.as_str());
        let replaced = Vec::from_iter(names.zip(&hooks));
        original::keep_hooks(metadata, &replaced);
        changes.splice(
            ..0,
            replaced.iter().map(|(name, hook)| match hook.sleep() {
                Some(sleep) => format!("replaced sleep {} in {name}", sleep.time),
                None => format!("added the hook to {name}"),
            }),
        );
        metadata.annotations.get_or_insert_default().insert(CHANGES.to_owned(), changes.join("; "));
        for index in chosen {
            spec.containers[index].lifecycle.get_or_insert_default().pre_stop =
                Some(self.hook(&path));
        }
        Ok(pod)
    }

    /// Whether the label would have the agent follow a pod, and so move its clients if it has hooks of its own.
    pub fn would_follow(&self, pod: &Pod, namespace: &ObjectMeta) -> bool {
        let is_fit = |spec| {
            exemption::of_pod(&pod.metadata, spec, namespace, &self.runtime_classes).is_none()
        };
        pod.spec.as_ref().is_some_and(is_fit)
    }

    /// Whether a pod, as it is, keeps its hooks and has its clients moved.
    pub fn moves_clients(&self, pod: &Pod, namespace: &ObjectMeta) -> bool {
        Label::on(&pod.metadata, namespace).is_some_and(|label| label.is_on())
            && self.would_follow(pod, namespace)
            && pod.spec.as_ref().and_then(KeptHooks::of).is_some()
    }

    /// Why neither the label nor a hook like the label's would do for a pod, whatever its hooks are.
    pub fn why_unfit(&self, pod: &Pod) -> Option<Reason> {
        let mut labelled = pod.clone();
        let labels = labelled.metadata.labels.get_or_insert_default();
        labels.insert(KEY.to_owned(), Mode::ReplaceSleep.word().to_owned());
        let reason = self.gate(&labelled, &ObjectMeta::default()).err();
        reason.filter(|reason| !matches!(reason, Reason::OwnHooks | Reason::HooksDiffer))
    }

    fn may_replace_a_sleep(&self, spec: &PodSpec, label: &Label) -> Result<(), Reason> {
        let is_selected = |(key, wanted): (&String, &String)| {
            key == "kubernetes.io/os"
                || entry(&spec.node_selector, key).unwrap_or_default() == wanted
        };
        if label.mode() != Some(Mode::ReplaceSleep) {
            Err(Reason::SleepIsKept)
        } else if !self.node_selector.iter().all(is_selected) {
            Err(Reason::MayHaveNoAgent)
        } else {
            Ok(())
        }
    }

    fn hook(&self, path: &str) -> LifecycleHandler {
        let port = IntOrString::Int(self.gate_port.into());
        // A server-side apply removes only what it once set, and a defaulted scheme would keep the handler.
        let (path, scheme) = (Some(path.to_owned()), Some("HTTP".to_owned()));
        let action = HTTPGetAction { path, port, scheme, ..Default::default() };
        LifecycleHandler { http_get: Some(action), ..Default::default() }
    }
}

/// The hook's path for a pod that has this sleep, or no hook and this grace period. `more` has
/// further parameters.
fn gate_path(sleep: Option<&str>, grace_seconds: u64, more: &str) -> String {
    let control = match sleep {
        Some(time) => format!("sleep={time}&replaces=sleep"),
        None => format!("replaces=nothing&reserve={grace_seconds}"),
    };
    format!("{PATH}?{control}{}{more}", if more.is_empty() { "" } else { "&" })
}

/// The indexes of the containers that the rules are applied to.
fn choose(metadata: &ObjectMeta, spec: &PodSpec) -> Result<Vec<usize>, Reason> {
    let (named, all) = (named_containers(metadata), 0..spec.containers.len());
    if named.is_empty() {
        return Control::of_pod(spec).map(|_| all.collect()).ok_or(Reason::HooksDiffer);
    }
    let is = |name: &str, index: usize| spec.containers[index].name.eq_ignore_ascii_case(name);
    match named.iter().find(|name| !all.clone().any(|index| is(name, index))) {
        Some(unknown) => Err(Reason::NoSuchContainer((*unknown).to_owned())),
        None => Ok(all.filter(|&index| named.iter().any(|name| is(name, index))).collect()),
    }
}
