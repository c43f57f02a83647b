//! When a NoExecute taint makes a pod due for evacuation. Pure, and by Kubernetes's own rules.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Node, Pod, Taint, Toleration},
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

/// Label a pod with `true` to let it be evacuated from a tainted node.
pub const LABEL: &str = "cni-drain/evacuate";
const NO_EXECUTE: &str = "NoExecute";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvacuateAfter {
    HalfToleration,
    Immediately,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Due {
    pub at: Timestamp,
    /// The taint, as `kubectl taint` writes it.
    pub taint: String,
}

/// When each taint with no `timeAdded` was first seen, in Unix seconds, by node and taint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sightings {
    first_seen: BTreeMap<String, BTreeMap<String, i64>>,
}

impl Sightings {
    /// The node's NoExecute taints, each with a `timeAdded`.
    pub fn date(&mut self, node: &Node, now: Timestamp) -> Vec<Taint> {
        let earlier = self.first_seen.remove(&node.name_any()).unwrap_or_default();
        let mut taints =
            node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default();
        taints.retain(|taint| taint.effect == NO_EXECUTE);
        for taint in taints.iter_mut().filter(|taint| taint.time_added.is_none()) {
            let seen = earlier.get(&describe(taint)).copied().unwrap_or(now.as_second());
            self.first_seen.entry(node.name_any()).or_default().insert(describe(taint), seen);
            taint.time_added = Some(Timestamp::from_second(seen).unwrap_or(now).into());
        }
        taints
    }

    pub fn retain_nodes(&mut self, exists: impl Fn(&str) -> bool) {
        self.first_seen.retain(|node, _| exists(node));
    }
}

/// The pod's tolerations, if it has asked to be evacuated.
pub fn candidate(pod: &Pod) -> Option<Vec<Toleration>> {
    let is_labelled =
        pod.labels().get(LABEL).is_some_and(|value| drain_api::value::is_word(value, "true"));
    is_labelled
        .then(|| pod.spec.as_ref().and_then(|spec| spec.tolerations.clone()).unwrap_or_default())
}

/// `None` if the pod may stay for ever. `taints` come from [`Sightings::date`].
pub fn due(taints: &[Taint], tolerations: &[Toleration], after: EvacuateAfter) -> Option<Due> {
    let due_to = |taint: &Taint| {
        // Kubernetes goes by the first toleration that matches, not by the best.
        let seconds = match tolerations.iter().find(|toleration| tolerates(toleration, taint)) {
            Some(toleration) => toleration.toleration_seconds?.max(0),
            None => 0,
        };
        let added = taint.time_added.as_ref()?.0;
        let at = match after {
            // Not `added`, which another machine's clock may have put in the future.
            EvacuateAfter::Immediately => Timestamp::MIN,
            EvacuateAfter::HalfToleration => {
                added.checked_add(SignedDuration::from_secs(seconds) / 2).unwrap_or(Timestamp::MAX)
            }
        };
        Some(Due { at, taint: describe(taint) })
    };
    taints.iter().filter_map(due_to).min_by_key(|due| due.at)
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let is_empty_or = |field, wanted: &str| ["", wanted].contains(&text(field).as_str());
    let (ours, theirs) = (text(&toleration.value), text(&taint.value));
    let numbers = || theirs.parse::<i64>().ok().zip(ours.parse::<i64>().ok());
    let value_matches = match text(&toleration.operator).as_str() {
        "" | "Equal" => ours == theirs,
        "Exists" => true,
        "Lt" => numbers().is_some_and(|(taint, limit)| taint < limit),
        "Gt" => numbers().is_some_and(|(taint, limit)| taint > limit),
        _ => false,
    };
    is_empty_or(&toleration.effect, &taint.effect)
        && is_empty_or(&toleration.key, &taint.key)
        && value_matches
}

fn describe(taint: &Taint) -> String {
    match taint.value.as_deref().unwrap_or_default() {
        "" => format!("{}:{}", taint.key, taint.effect),
        value => format!("{}={value}:{}", taint.key, taint.effect),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(seconds).unwrap()
    }

    fn node(taints: &Value) -> Node {
        serde_json::from_value(json!({"metadata": {"name": "n"}, "spec": {"taints": taints}}))
            .unwrap()
    }

    fn due_at(taints: &Value, tolerations: Value, after: EvacuateAfter) -> Option<Timestamp> {
        let tolerations: Vec<Toleration> = serde_json::from_value(tolerations).unwrap();
        due(&Sightings::default().date(&node(taints), at(1000)), &tolerations, after)
            .map(|due| due.at)
    }

    #[test]
    fn tolerations_match_as_in_kubernetes() {
        let taint = json!([{"key": "k", "value": "5", "effect": "NoExecute"}]);
        let exists =
            |seconds: i64| json!({"key": "k", "operator": "Exists", "tolerationSeconds": seconds});
        for (tolerations, expected) in [
            (json!([]), Some(1000)),
            (json!([{"operator": "Exists"}]), None),
            (json!([{"key": "k", "value": "5"}]), None),
            (json!([{"key": "k", "operator": "Equal", "value": "6"}]), Some(1000)),
            (json!([{"key": "k"}]), Some(1000)),
            (json!([{"key": "other", "operator": "Exists"}]), Some(1000)),
            (json!([{"key": "k", "operator": "Exists", "effect": "NoSchedule"}]), Some(1000)),
            (json!([{"key": "k", "operator": "Exists", "effect": "NoExecute"}]), None),
            (json!([{"key": "k", "operator": "Gt", "value": "4"}]), None),
            (json!([{"key": "k", "operator": "Lt", "value": "4"}]), Some(1000)),
            (json!([exists(300)]), Some(1150)),
            (json!([exists(0)]), Some(1000)),
            (json!([exists(-8)]), Some(1000)),
            (json!([exists(300), exists(10)]), Some(1150)),
            (json!([{"operator": "Exists"}, exists(10)]), None),
        ] {
            assert_eq!(
                due_at(&taint, tolerations.clone(), EvacuateAfter::HalfToleration),
                expected.map(at),
                "{tolerations}"
            );
            let immediately = due_at(&taint, tolerations, EvacuateAfter::Immediately);
            assert_eq!(immediately, expected.map(|_| Timestamp::MIN));
        }
        assert_eq!(
            due_at(&taint, json!([exists(i64::MAX)]), EvacuateAfter::HalfToleration),
            Some(Timestamp::MAX)
        );
    }

    #[test]
    fn the_taint_that_runs_out_first_decides() {
        let taints = json!([
            {"key": "soft", "effect": "NoSchedule"},
            {"key": "forever", "effect": "NoExecute"},
            {"key": "old", "effect": "NoExecute", "timeAdded": "1970-01-01T00:15:00Z"},
            {"key": "new", "effect": "NoExecute"},
        ]);
        let tolerations = |old: i64| {
            json!([
                {"key": "forever", "operator": "Exists"},
                {"key": "old", "operator": "Exists", "tolerationSeconds": old},
                {"key": "new", "operator": "Exists", "tolerationSeconds": 60},
            ])
        };
        assert_eq!(due_at(&taints, tolerations(100), EvacuateAfter::HalfToleration), Some(at(950)));
        assert_eq!(
            due_at(&taints, tolerations(600), EvacuateAfter::HalfToleration),
            Some(at(1030))
        );
    }

    #[test]
    fn first_sight_lasts_until_the_taint_goes() {
        let tainted = node(&json!([{"key": "k", "effect": "NoExecute"}]));
        let mut sightings = Sightings::default();
        let mut added = |node: &Node, now| {
            sightings
                .date(node, at(now))
                .pop()
                .and_then(|taint| taint.time_added)
                .map(|time| time.0)
        };
        assert_eq!(added(&tainted, 10), Some(at(10)));
        assert_eq!(added(&tainted, 20), Some(at(10)));
        assert_eq!(added(&node(&json!([])), 30), None);
        assert_eq!(added(&tainted, 40), Some(at(40)));
    }
}
