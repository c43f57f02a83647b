//! Applies the label's rules to manifests. Pure.

use std::{borrow::Cow, collections::btree_map::Entry};

use drain_pod::{
    kept::KeptHooks,
    label::{self, CHANGES, KEY, LabelRules, Mode},
    remedy::{UNDO_FIRST, UNSEEN_WORK},
};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde_json::{Value, json};

use crate::{
    manifest::Change,
    templates::{self, Found},
    workload::labelled,
};

/// `inject` writes this annotation when it labels a pod, so that `--undo` removes only a label of its own.
const ADDED_LABEL: &str = "cni-drain/gate-added-label";

pub struct Injector {
    policy: LabelRules,
    /// `None` gives the original hooks back.
    mode: Option<Mode>,
    /// What was done to each workload, for people.
    pub notes: Vec<String>,
}

impl Injector {
    pub fn new(policy: LabelRules, mode: Option<Mode>) -> Self {
        Self { policy, mode, notes: Vec::new() }
    }

    pub fn run<'a>(&mut self, input: &'a [u8]) -> anyhow::Result<Cow<'a, [u8]>> {
        templates::edit(input, |Found { kind, name, namespace, pod, .. }| {
            let (after, note) = self.change(&pod, namespace);
            self.notes
                .extend(note.map(|note| format!("{}/{name}: {note}", kind.name.to_lowercase())));
            Ok(difference(&pod, &after))
        })
    }

    fn change(&self, pod: &Pod, namespace: ObjectMeta) -> (Pod, Option<String>) {
        let original = unlabelled(label::undo(pod, self.policy.gate_port));
        let Some(mode) = self.mode else {
            let note = (original != *pod).then(|| "it is as it was before".to_owned());
            return (original, note);
        };
        let namespace = labelled(namespace, mode);
        match self.policy.gate(&original, &namespace) {
            Ok(gated) => {
                let changes = gated.metadata.annotations.as_ref().and_then(|all| all.get(CHANGES));
                let has_had_a_hook = original.spec.as_ref().and_then(KeptHooks::of).is_some();
                let caveat = if has_had_a_hook && mode == Mode::ReplaceSleep {
                    &format!(", which is right only {UNSEEN_WORK}; {UNDO_FIRST}")
                } else {
                    ""
                };
                let note = changes.map(|changes| format!("{changes}{caveat}"));
                (gated, note)
            }
            Err(reason) if self.policy.moves_clients(&original, &namespace) => {
                let note = format!(
                    "it keeps its hook, and its label has its clients moved; it gets no gate, as {reason}"
                );
                (with_label(original), Some(note))
            }
            Err(reason) => (original, Some(format!("left alone, as {reason}"))),
        }
    }
}

/// Unless it has the label already.
fn with_label(mut pod: Pod) -> Pod {
    if let Entry::Vacant(label) = pod.metadata.labels.get_or_insert_default().entry(KEY.to_owned())
    {
        label.insert(Mode::Enabled.word().to_owned());
        pod.metadata
            .annotations
            .get_or_insert_default()
            .insert(ADDED_LABEL.to_owned(), "true".to_owned());
    }
    pod
}

/// Without a label that an earlier pass has added.
fn unlabelled(mut pod: Pod) -> Pod {
    let ObjectMeta { labels, annotations, .. } = &mut pod.metadata;
    if annotations.as_mut().and_then(|all| all.remove(ADDED_LABEL)).is_some() {
        labels.as_mut().and_then(|all| all.remove(KEY));
        labels.take_if(|all| all.is_empty());
        annotations.take_if(|all| all.is_empty());
    }
    pod
}

/// A field of the spec that goes is set to null. Otherwise `kubectl apply` would leave it in an object
/// that it did not create, and then refuse a hook with two handlers. A label or an annotation that is
/// null would be created empty.
fn difference(before: &Pod, after: &Pod) -> Option<Change> {
    let parts = [
        ("metadata", json!(before.metadata), json!(after.metadata), Change::Remove),
        ("spec", json!(before.spec), json!(after.spec), Change::Set(Value::Null)),
    ];
    let changes = parts.into_iter().filter_map(|(key, before, after, removal)| {
        Some((key.to_owned(), Change::between(&before, &after, &removal)?))
    });
    Some(Vec::from_iter(changes)).filter(|all| !all.is_empty()).map(Change::Entries)
}

#[cfg(test)]
mod tests;
