//! What the label does to a pod. The chart's `templates/injection.yaml` says the same in CEL, and a
//! test holds the two together.
//!
//! The control is the same pod with no label. So the label may only shorten a sleep on evidence, or
//! add a wait that has time of its own.

mod exemption;
mod original;
mod reason;

use std::collections::BTreeMap;

pub use drain_api::label::PARAMETERS;
use drain_api::{
    label::{self, Label, Mode},
    value,
};
use k8s_openapi::{
    api::core::v1::{Container, HTTPGetAction, LifecycleHandler, Pod, PodSpec},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};

pub use self::{
    exemption::has_sidecar,
    original::{OwnHook, undo},
    reason::Reason,
};
use crate::parameters::PATH;

/// The annotation in which a pod's owner names the containers to gate.
pub const CONTAINERS: &str = "cni-drain/gate-containers";

/// What was changed, for people.
pub const CHANGES: &str = "cni-drain/gate-injected";

/// A longer query is left out.
pub const LONGEST_QUERY: usize = 512;

const DEFAULT_GRACE_SECONDS: i64 = 30;

/// Those whose pods are replaced only once they have gone.
const WAITING_KINDS: [&str; 3] = ["StatefulSet", "DaemonSet", "Job"];

/// What the chart was told.
#[derive(Clone, Debug)]
pub struct Policy {
    pub gate_port: u16,
    /// The default `sleep`, rounded up.
    pub sleep_seconds: i64,
    pub runtime_classes: Vec<String>,
    /// The labels of the nodes that have an agent.
    pub node_selector: BTreeMap<String, String>,
}

impl Policy {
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
        let label = label_of(&pod.metadata, namespace).ok_or(Reason::NoLabel)?;
        if !label.is_on() {
            return Err(Reason::NotOn(label));
        }
        let mut pod = undo(pod, self.gate_port);
        let (metadata, spec) = (&mut pod.metadata, pod.spec.get_or_insert_default());
        exemption::find(metadata, spec, namespace, self).map_or(Ok(()), Err)?;
        let chosen = choose(metadata, spec)?;
        let hooks =
            Vec::from_iter(chosen.iter().map(|&index| OwnHook::of(&spec.containers[index])));
        let typed = typed_query(metadata).unwrap_or_default();

        let mut changes = Vec::new();
        let grace = grace_seconds(spec);
        let own_parameters = if hooks.iter().all(|hook| *hook == OwnHook::None) {
            may_add_a_wait(metadata, &label)?;
            let raised = grace + whole_seconds_of_sleep(&typed).unwrap_or(self.sleep_seconds);
            original::raise_grace(metadata, spec, raised);
            changes.push(format!("raised the grace period from {grace} s to {raised} s"));
            format!("replaces=nothing&reserve={grace}")
        } else {
            let seconds = common_sleep(&hooks)?;
            self.may_replace_a_sleep(spec, &label)?;
            original::keep_grace(metadata);
            format!("sleep={seconds}&replaces=sleep")
        };
        let path =
            format!("{PATH}?{own_parameters}{}{typed}", if typed.is_empty() { "" } else { "&" });

        let names = chosen.iter().map(|&index| spec.containers[index].name.as_str());
        let replaced = Vec::from_iter(names.zip(&hooks));
        original::keep_hooks(metadata, &replaced);
        changes.splice(
            ..0,
            replaced.iter().map(|(name, hook)| match hook.seconds() {
                Some(seconds) => format!("replaced sleep {seconds} in {name}"),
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
        let action = HTTPGetAction { path: Some(path.to_owned()), port, ..Default::default() };
        LifecycleHandler { http_get: Some(action), ..Default::default() }
    }
}

pub fn label_of(pod: &ObjectMeta, namespace: &ObjectMeta) -> Option<Label> {
    let [pods, namespaces] = [pod, namespace].map(|one| one.labels.as_ref()?.get(label::KEY));
    Label::of(pods, namespaces)
}

/// The pod's own parameters as a query. `None` for one that kubelet could not send.
pub fn typed_query(pod: &ObjectMeta) -> Option<String> {
    let typed = entry(&pod.annotations, PARAMETERS).unwrap_or_default().trim();
    let lines = typed.replace('\r', "").replace('\n', "&");
    let query = lines.strip_prefix('?').unwrap_or(&lines);
    let can_be_sent = query.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'#');
    (can_be_sent && query.len() <= LONGEST_QUERY).then(|| query.to_owned())
}

/// The containers that the pod's owner has named. Empty for none.
pub fn named_containers(pod: &ObjectMeta) -> Vec<&str> {
    let typed = entry(&pod.annotations, CONTAINERS).unwrap_or_default();
    let names = typed.split(|c: char| c == ',' || c == ';' || c.is_ascii_whitespace());
    names.filter(|name| !name.is_empty()).collect()
}

pub fn grace_seconds(spec: &PodSpec) -> i64 {
    spec.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS)
}

/// Init containers and native sidecars too.
pub fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.containers.iter().chain(spec.init_containers.iter().flatten())
}

/// The container that declares this TCP port.
pub fn owner_of_port(spec: &PodSpec, number: u16) -> Option<&Container> {
    containers(spec).find(|container| {
        container.ports.iter().flatten().any(|port| {
            port.container_port == i32::from(number)
                && port.protocol.as_deref().is_none_or(|name| name == "TCP")
        })
    })
}

/// The indexes of the containers that the rules are applied to.
fn choose(metadata: &ObjectMeta, spec: &PodSpec) -> Result<Vec<usize>, Reason> {
    let (named, all) = (named_containers(metadata), 0..spec.containers.len());
    if named.is_empty() {
        // A native sidecar's hook runs beside the others, and may count on their timing.
        let mut sidecars = spec.init_containers.iter().flatten();
        let have_hooks = sidecars.any(|sidecar| OwnHook::of(sidecar) != OwnHook::None);
        return if have_hooks { Err(Reason::HooksDiffer) } else { Ok(all.collect()) };
    }
    let is = |name: &str, index: usize| spec.containers[index].name.eq_ignore_ascii_case(name);
    match named.iter().find(|name| !all.clone().any(|index| is(name, index))) {
        Some(unknown) => Err(Reason::NoSuchContainer((*unknown).to_owned())),
        None => Ok(all.filter(|&index| named.iter().any(|name| is(name, index))).collect()),
    }
}

/// A wait only lengthens the outage of a pod whose replacement waits for it.
fn may_add_a_wait(metadata: &ObjectMeta, label: &Label) -> Result<(), Reason> {
    let mut owners = metadata.owner_references.iter().flatten();
    match owners.find(|owner| WAITING_KINDS.contains(&owner.kind.as_str())) {
        Some(owner) if !label.is_the_pods => Err(Reason::ReplacementWaits(owner.kind.clone())),
        _ => Ok(()),
    }
}

/// Hooks that differ are an order, which someone chose.
fn common_sleep(hooks: &[OwnHook]) -> Result<&str, Reason> {
    if hooks.iter().all(|hook| *hook == OwnHook::Other) {
        return Err(Reason::OwnHooks);
    }
    let first = hooks.first().and_then(OwnHook::seconds).ok_or(Reason::HooksDiffer)?;
    let is_the_same =
        |hook: &OwnHook| hook.seconds().map(value::duration) == Some(value::duration(first));
    if hooks.iter().all(is_the_same) { Ok(first) } else { Err(Reason::HooksDiffer) }
}

/// The query's last `sleep`, if that is a whole number of seconds or minutes. For any other the
/// grace period is raised by the default, and the gate keeps within that.
fn whole_seconds_of_sleep(query: &str) -> Option<i64> {
    let query = query.replace(' ', "").to_ascii_lowercase();
    let text = query.split('&').filter_map(|pair| pair.strip_prefix("sleep=")).next_back()?;
    let (digits, unit) = match text.strip_suffix('m') {
        Some(minutes) => (minutes, 60),
        None => (text.strip_suffix('s').unwrap_or(text), 1),
    };
    original::is_digits(digits).then(|| digits.parse().ok().map(|number: i64| number * unit))?
}

fn entry<'a>(map: &'a Option<BTreeMap<String, String>>, key: &str) -> Option<&'a str> {
    Some(map.as_ref()?.get(key)?)
}
