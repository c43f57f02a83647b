//! Applies the label's rules to manifests. Pure.

use std::collections::{HashMap, btree_map::Entry};

use anyhow::ensure;
use drain_pod::{
    kept::KeptHooks,
    label::{self, CHANGES, KEY, LabelRules, Mode},
    remedy::UNSEEN_WORK,
};
use k8s_openapi::{
    api::core::v1::{Pod, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde_json::{Value, json};

use crate::{
    manifest::{self, LONGEST_INPUT, Node, Problem},
    workload::{Kind, labelled},
};

/// The annotation that says that the pod's label is ours, and so that `--undo` removes it.
const ADDED_LABEL: &str = "cni-drain/gate-added-label";

pub struct Injector {
    policy: LabelRules,
    /// `None` gives the original hooks back.
    mode: Option<Mode>,
    /// The namespaces that the input has defined so far, which may ask for a mesh.
    namespaces: HashMap<String, ObjectMeta>,
    /// What was done to each workload, for people.
    pub notes: Vec<String>,
}

impl Injector {
    pub fn new(policy: LabelRules, mode: Option<Mode>) -> Self {
        Self { policy, mode, namespaces: HashMap::new(), notes: Vec::new() }
    }

    pub fn run(&mut self, input: Vec<u8>) -> anyhow::Result<Vec<u8>> {
        ensure!(input.len() as u64 <= LONGEST_INPUT, "it is larger than 64 MiB");
        // As kubectl does, this takes UTF-16 with a byte-order mark, which PowerShell writes.
        let (text, _, has_errors) = encoding_rs::UTF_8.decode(&input);
        let line = || text.split('\u{fffd}').next().unwrap_or_default().matches('\n').count() + 1;
        ensure!(!has_errors, "line {} is not UTF-8", line());
        let output = manifest::edit(&text, |root| self.visit(root, ("", "")))?;
        Ok(if output == text { input } else { output.into_bytes() })
    }

    /// The items of a list such as a DeploymentList have their version and kind from that.
    fn visit(&mut self, object: &mut Node, implied: (&str, &str)) -> Result<bool, Problem> {
        let api_version = object.text("apiVersion").unwrap_or(implied.0).to_owned();
        let kind = object.text("kind").unwrap_or(implied.1).to_owned();
        let metadata = object.get("metadata");
        let [name, namespace] = ["name", "namespace"]
            .map(|key| metadata.and_then(|node| node.text(key)).unwrap_or_default().to_owned());
        if let Some(metadata) = metadata.filter(|_| kind == "Namespace") {
            self.namespaces.extend(metadata.read().map(|read| (name, read)));
            return Ok(false);
        }
        if let Some((of_items, items)) = kind.strip_suffix("List").zip(object.get_mut("items")) {
            let visit =
                |has_changed, item| Ok(self.visit(item, (&api_version, of_items))? || has_changed);
            return items.items_mut().iter_mut().try_fold(false, visit);
        }
        let Some(kind) = Kind::find(&api_version, &kind) else { return Ok(false) };
        // A Rollout may borrow a Deployment's template, and a patch may have none.
        let template = kind.template.iter().try_fold(object, |node, key| node.get_mut(key));
        let Some(template) = template.filter(|node| node.get("spec").is_some_and(Node::is_map))
        else {
            return Ok(false);
        };
        let before = kind.pod(template.read::<PodTemplateSpec>()?);
        let (after, note) = self.change(&before, &namespace);
        self.notes.extend(note.map(|note| format!("{}/{name}: {note}", kind.name.to_lowercase())));
        let [before, after] = [before, after].map(as_template);
        template.patch(&before, &after);
        Ok(before != after)
    }

    fn change(&self, pod: &Pod, namespace: &str) -> (Pod, Option<String>) {
        let original = unlabelled(label::undo(pod, self.policy.gate_port));
        let Some(mode) = self.mode else {
            let note = (original != *pod).then(|| "it is as it was before".to_owned());
            return (original, note);
        };
        let namespace = labelled(self.namespaces.get(namespace).cloned().unwrap_or_default(), mode);
        match self.policy.gate(&original, &namespace) {
            Ok(gated) => {
                let changes = gated.metadata.annotations.as_ref().and_then(|all| all.get(CHANGES));
                let has_had_a_hook = original.spec.as_ref().and_then(KeptHooks::of).is_some();
                let caveat = if has_had_a_hook && mode == Mode::ReplaceSleep {
                    &format!(", which is right {UNSEEN_WORK}")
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

fn as_template(Pod { metadata, spec, .. }: Pod) -> Value {
    json!({"metadata": ObjectMeta { owner_references: None, ..metadata }, "spec": spec})
}

#[cfg(test)]
mod tests;
