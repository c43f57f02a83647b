//! Names a pod's workload from the pod alone, by the names that the controllers give.

use drain_api::termination::Workload;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use crate::spec::entry;

/// What manages a ReplicaSet, by the label in which it keeps the end of that one's name.
const TEMPLATE_HASHES: [(&str, &str); 2] =
    [("pod-template-hash", "Deployment"), ("rollouts-pod-template-hash", "Rollout")];

/// A CronJob's Job is named after its minute since 1970, and starts less than this long after it.
const LATEST_START_MINUTES: u64 = 31 * 24 * 60;

/// A node owns the mirror of each static pod, but does not count.
pub fn controller(object: &ObjectMeta) -> Option<&OwnerReference> {
    let mut owners = object.owner_references.iter().flatten();
    owners.find(|owner| owner.controller == Some(true) && owner.kind != "Node")
}

/// The hash of the template from which the pod was made.
pub fn revision(pod: &ObjectMeta) -> Option<&str> {
    let keys = TEMPLATE_HASHES.map(|(key, _)| key).into_iter().chain(["controller-revision-hash"]);
    keys.into_iter().find_map(|key| entry(&pod.labels, key))
}

pub fn workload(pod: &ObjectMeta) -> Workload {
    let named = |kind: &str, name: &str| Workload { kind: kind.to_owned(), name: name.to_owned() };
    let Some(owner) = controller(pod) else {
        return named("Pod", pod.name.as_deref().unwrap_or_default());
    };
    let parent = owner.name.rsplit_once('-').and_then(|(name, suffix)| match owner.kind.as_str() {
        "ReplicaSet" => {
            let found =
                TEMPLATE_HASHES.iter().find(|(key, _)| entry(&pod.labels, key) == Some(suffix));
            found.map(|(_, kind)| named(kind, name))
        }
        "Job" => {
            let created = pod.creation_timestamp.as_ref()?.0.as_second() / 60;
            (created.abs_diff(suffix.parse().ok()?) < LATEST_START_MINUTES)
                .then(|| named("CronJob", name))
        }
        _ => None,
    });
    parent.unwrap_or_else(|| named(&owner.kind, &owner.name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_named_after_the_top_of_its_owners() {
        for (kind, name, expected) in [
            ("ReplicaSet", "web-shop-5d4f", "Deployment web-shop"),
            ("ReplicaSet", "web-blue", "ReplicaSet web-blue"),
            ("Job", "backup-29969820", "CronJob backup"),
            ("Job", "backup-20261225", "Job backup-20261225"),
            ("StatefulSet", "db", "StatefulSet db"),
            ("Node", "node1", "Pod solo"),
        ] {
            let owner = json!({"apiVersion": "v1", "uid": "1", "kind": kind, "name": name, "controller": true});
            let metadata = json!({
                "name": "solo", "creationTimestamp": "2026-12-25T09:00:00Z",
                "labels": {"pod-template-hash": "5d4f"}, "ownerReferences": [owner],
            });
            let workload = workload(&serde_json::from_value(metadata).unwrap());
            assert_eq!(format!("{} {}", workload.kind, workload.name), expected);
        }
    }
}
