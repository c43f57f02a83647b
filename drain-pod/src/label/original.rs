//! What a pod had before the label, as it is kept in annotations so that it can be put back.

use k8s_openapi::{
    api::core::v1::{Container, Lifecycle, Pod, PodSpec},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};

use crate::{
    pre_stop::{OwnHook, is_digits},
    spec::{grace_seconds, pre_stop},
};

/// The label and `inject` write this annotation. It says in words what they changed.
pub const CHANGES: &str = "cni-drain/gate-injected";

/// The label and `inject` keep the replaced hooks in this annotation, such as
/// `web=exec|sleep|15;nginx=sleep|15`.
const HOOKS: &str = "cni-drain/gate-original-hooks";

/// The label and `inject` note a raised grace period in this annotation, such as `30 to 45`.
const GRACE: &str = "cni-drain/gate-raised-grace";

pub fn keep_hooks(metadata: &mut ObjectMeta, hooks: &[(&str, &OwnHook)]) {
    let entries =
        Vec::from_iter(hooks.iter().map(|(name, hook)| format!("{name}={}", hook.text())));
    metadata.annotations.get_or_insert_default().insert(HOOKS.to_owned(), entries.join(";"));
}

pub fn raise_grace(metadata: &mut ObjectMeta, spec: &mut PodSpec, seconds: u64) {
    let text = format!("{} to {seconds}", grace_seconds(spec));
    metadata.annotations.get_or_insert_default().insert(GRACE.to_owned(), text);
    spec.termination_grace_period_seconds = seconds.try_into().ok();
}

/// A note that was copied from another pod would have the next pass lower the grace period.
pub fn keep_grace(metadata: &mut ObjectMeta) {
    metadata.annotations.get_or_insert_default().remove(GRACE);
}

/// The pod with its own hooks and grace period. What someone else has changed since then stays.
pub fn undo(pod: &Pod, gate_port: u16) -> Pod {
    let mut pod = pod.clone();
    let (Some(annotations), Some(spec)) = (&mut pod.metadata.annotations, &mut pod.spec) else {
        return pod;
    };
    let Some(hooks) = annotations.remove(HOOKS) else { return pod };
    annotations.remove(CHANGES);
    if let Some(text) = annotations.remove(GRACE)
        && let Some((from, to)) = text.split_once(" to ")
        && is_digits(from)
        && to == grace_seconds(spec).to_string()
    {
        spec.termination_grace_period_seconds = from.parse().ok();
    }
    for container in spec.containers.iter_mut().filter(|one| has_our_hook(one, gate_port)) {
        let mut entries = hooks.split(';').filter_map(|entry| entry.split_once('='));
        let own = entries
            .find(|(name, _)| *name == container.name)
            .map(|(_, text)| OwnHook::from_text(text));
        if let Some(own) = own.filter(|own| *own != OwnHook::Other) {
            container.lifecycle.get_or_insert_default().pre_stop = own.handler();
            container.lifecycle.take_if(|lifecycle| *lifecycle == Lifecycle::default());
        }
    }
    pod.metadata.annotations.take_if(|annotations| annotations.is_empty());
    pod
}

/// Istio's webhook points it at its own sidecar.
fn has_our_hook(container: &Container, gate_port: u16) -> bool {
    pre_stop(container).and_then(|handler| handler.http_get.as_ref()).is_some_and(|action| {
        action.port == IntOrString::Int(gate_port.into())
            || action.path.as_ref().is_some_and(|path| path.starts_with("/app-lifecycle/"))
    })
}
