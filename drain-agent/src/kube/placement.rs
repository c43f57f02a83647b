//! Whether a pod's node selector and affinity allow a node. Pure.

use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, NodeSelectorTerm, PodSpec};
use kube::ResourceExt;

pub fn allows(spec: &PodSpec, node: &Node) -> bool {
    let fits = |term: &NodeSelectorTerm| {
        let mut on_labels = term.match_expressions.iter().flatten();
        let mut on_fields = term.match_fields.iter().flatten();
        on_labels.all(|one| is_met(one, node.labels().get(&one.key)))
            && on_fields.all(|one| is_met(one, node.metadata.name.as_ref()))
    };
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required =
        affinity.and_then(|one| one.required_during_scheduling_ignored_during_execution.as_ref());
    spec.node_selector.iter().flatten().all(|(key, value)| node.labels().get(key) == Some(value))
        && required.is_none_or(|selector| selector.node_selector_terms.iter().any(fits))
}

fn is_met(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let listed = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| listed.contains(value));
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(listed.first()));
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        // In doubt the plugin stays installed.
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn one_term_must_fit_as_a_whole() {
        let node = json!({"metadata": {"name": "a", "labels": {"pool": "web", "cores": "8"}}});
        let node = serde_json::from_value(node).unwrap();
        let term = |key, operator, value| json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]});
        let other_node =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["b"]}]});
        for (terms, expected) in [
            (vec![term("pool", "In", "web")], true),
            (vec![term("pool", "NotIn", "web")], false),
            (vec![term("type", "NotIn", "virtual-kubelet")], true),
            (vec![term("gpu", "Exists", "")], false),
            (vec![term("cores", "Lt", "4"), term("cores", "Gt", "4")], true),
            (vec![other_node], false),
        ] {
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            let spec = json!({"containers": [], "affinity": {"nodeAffinity": required}});
            assert_eq!(
                allows(&serde_json::from_value(spec).unwrap(), &node),
                expected,
                "{terms:?}"
            );
        }
    }
}
