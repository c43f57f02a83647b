//! Names a pod's workload from the pod alone, by the names that the controllers give.

use drain_api::termination::Workload;
use k8s_openapi::api::core::v1::Pod as PodObject;
use kube::ResourceExt;

/// What manages a ReplicaSet, by the label in which it keeps the end of that one's name.
const TEMPLATE_HASHES: [(&str, &str); 2] =
    [("pod-template-hash", "Deployment"), ("rollouts-pod-template-hash", "Rollout")];

/// A CronJob's Job is named after its minute since 1970, and starts less than this long after it.
const LATEST_START_MINUTES: u64 = 31 * 24 * 60;

pub fn of(object: &PodObject) -> Workload {
    let named = |kind: &str, name: &str| Workload { kind: kind.to_owned(), name: name.to_owned() };
    let owner = object.owner_references().iter().find(|owner| owner.controller == Some(true));
    // A node owns the mirror of each static pod.
    let Some(owner) = owner.filter(|owner| owner.kind != "Node") else {
        return named("Pod", &object.name_any());
    };
    let parent = owner.name.rsplit_once('-').and_then(|(name, suffix)| match owner.kind.as_str() {
        "ReplicaSet" => {
            let has_hash =
                |label: &str| object.labels().get(label).is_some_and(|hash| hash == suffix);
            TEMPLATE_HASHES
                .iter()
                .find(|(label, _)| has_hash(label))
                .map(|(_, kind)| named(kind, name))
        }
        "Job" => {
            let created = object.creation_timestamp()?.0.as_second() / 60;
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
            let workload = of(&serde_json::from_value(json!({"metadata": metadata})).unwrap());
            assert_eq!(format!("{} {}", workload.kind, workload.name), expected);
        }
    }
}
