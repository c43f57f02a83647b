//! Applies the label's rules to manifests. Pure.

use std::collections::HashMap;

use anyhow::ensure;
use drain_pod::label::{self, CHANGES, LabelRules, Mode};
use k8s_openapi::{
    api::core::v1::{Pod, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde_json::{Value, json};

use crate::{
    manifest::{self, LONGEST_INPUT, Node, Problem},
    workload::{Kind, labelled},
};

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
        let original = label::undo(pod, self.policy.gate_port);
        let Some(mode) = self.mode else {
            let note = (original != *pod).then(|| "it has its own hooks back".to_owned());
            return (original, note);
        };
        let namespace = labelled(self.namespaces.get(namespace).cloned().unwrap_or_default(), mode);
        match self.policy.gate(pod, &namespace) {
            Ok(gated) => {
                let note =
                    gated.metadata.annotations.as_ref().and_then(|all| all.get(CHANGES).cloned());
                (gated, note)
            }
            Err(reason) => (original, Some(format!("left alone, as {reason}"))),
        }
    }
}

fn as_template(Pod { metadata, spec, .. }: Pod) -> Value {
    json!({"metadata": ObjectMeta { owner_references: None, ..metadata }, "spec": spec})
}

#[cfg(test)]
mod tests;
