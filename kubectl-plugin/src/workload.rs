//! The kinds that make pods, and the pod that admission would be shown for each. Pure.

use drain_pod::label::{KEY, Mode};
use k8s_openapi::{
    api::core::v1::{Pod, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};

pub struct Kind {
    pub name: &'static str,
    /// Empty for the core group.
    pub group: &'static str,
    pub version: &'static str,
    /// Where its pod template is. A Pod is its own.
    pub template: &'static [&'static str],
}

const IN_SPEC: &[&str] = &["spec", "template"];

pub const KINDS: [Kind; 10] = [
    Kind { name: "Deployment", group: "apps", version: "v1", template: IN_SPEC },
    Kind { name: "StatefulSet", group: "apps", version: "v1", template: IN_SPEC },
    Kind { name: "DaemonSet", group: "apps", version: "v1", template: IN_SPEC },
    Kind { name: "ReplicaSet", group: "apps", version: "v1", template: IN_SPEC },
    Kind { name: "Job", group: "batch", version: "v1", template: IN_SPEC },
    Kind {
        name: "CronJob",
        group: "batch",
        version: "v1",
        template: &["spec", "jobTemplate", "spec", "template"],
    },
    Kind { name: "Rollout", group: "argoproj.io", version: "v1alpha1", template: IN_SPEC },
    Kind { name: "ReplicationController", group: "", version: "v1", template: IN_SPEC },
    Kind { name: "PodTemplate", group: "", version: "v1", template: &["template"] },
    Kind { name: "Pod", group: "", version: "v1", template: &[] },
];

impl Kind {
    /// Another group may use the same name for something else.
    pub fn find(api_version: &str, name: &str) -> Option<&'static Self> {
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        KINDS.iter().find(|kind| (kind.group, kind.name) == (group, name))
    }

    pub fn pod(&self, template: PodTemplateSpec) -> Pod {
        let mut metadata = template.metadata.unwrap_or_default();
        if !self.template.is_empty() {
            let kind = match self.name {
                "CronJob" => "Job",
                "Deployment" | "Rollout" | "PodTemplate" => "ReplicaSet",
                same => same,
            };
            let kind = kind.to_owned();
            metadata.owner_references = Some(vec![OwnerReference { kind, ..Default::default() }]);
        }
        Pod { metadata, spec: template.spec, status: None }
    }
}

/// The namespace as it would be with the label.
pub fn labelled(mut namespace: ObjectMeta, mode: Mode) -> ObjectMeta {
    namespace.labels.get_or_insert_default().insert(KEY.to_owned(), mode.word().to_owned());
    namespace
}
