//! What the node makes of a pod's label and annotations, and `doctor`'s account of what the label did.

use anyhow::Context;
use drain_core::{hook, text::clip};
use drain_gate::label::{self, CHANGES, LONGEST_QUERY, PARAMETERS, Policy, Reason};
use k8s_openapi::{
    api::core::v1::{Namespace, Pod as PodObject, PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{Api, ResourceExt, api::ListParams};

use super::{hooks, pod};
use crate::model::{Hook, Pod};

/// What the chart has installed.
pub struct Injection {
    pub is_on: bool,
    pub policy: Policy,
}

pub enum Explanation {
    AsAsked(String),
    Mistake(String),
}

/// Lets the pod call its own gate, if it has the label or an annotation of ours.
pub fn read_own_settings(object: &PodObject, gate_port: u16, pod: &mut Pod) {
    let (label, annotations) =
        (label::label_of(&object.metadata, &ObjectMeta::default()), object.annotations());
    let is_annotated = annotations.contains_key(PARAMETERS) || annotations.contains_key(CHANGES);
    pod.label = label.as_ref().map(|label| clip(&label.value));
    pod.hook_problems.extend(label.as_ref().and_then(|label| label.mistake(true)));
    let can_listen = |spec: &PodSpec| {
        spec.host_network != Some(true) && label::owner_of_port(spec, gate_port).is_none()
    };
    if !label.map_or(is_annotated, |label| label.is_on())
        || !object.spec.as_ref().is_some_and(can_listen)
    {
        return;
    }
    let query = label::typed_query(&object.metadata).unwrap_or_else(|| {
        pod.hook_problems.push(format!(
            "the annotation {PARAMETERS} was ignored: it must be at most {LONGEST_QUERY} printable ASCII characters, with no #"
        ));
        String::new()
    });
    pod.inner_hook = Some(Hook { query, user_agent: None });
}

/// For the pod of this node that `wanted` names, as `NAME` or `NAMESPACE/NAME`.
pub async fn explain_pod(
    node_name: &str,
    wanted: &str,
    injection: &Injection,
) -> anyhow::Result<Option<Explanation>> {
    let client = super::client().await?;
    let name = wanted.rsplit('/').next().unwrap_or(wanted);
    let on_node =
        ListParams::default().fields(&format!("spec.nodeName={node_name},metadata.name={name}"));
    let pods = Api::<PodObject>::all(client.clone())
        .list(&on_node)
        .await
        .context("cannot read the pod")?;
    let is_meant = |object: &PodObject| name == wanted || pod::name(object).to_string() == wanted;
    let Some(object) = pods.into_iter().find(is_meant) else { return Ok(None) };
    let (namespaces, name) =
        (Api::<Namespace>::all(client), object.namespace().unwrap_or_default());
    let namespace = namespaces.get(&name).await.context("cannot read its namespace")?;
    Ok(Some(explain(&object, &namespace.metadata, injection)))
}

fn explain(object: &PodObject, namespace: &ObjectMeta, injection: &Injection) -> Explanation {
    use Explanation::{AsAsked, Mistake};

    let spec = object.spec.clone().unwrap_or_default();
    if let Some(changes) = object.annotations().get(CHANGES) {
        return AsAsked(format!("the policy or inject has {changes}"));
    }
    if spec.containers.iter().any(|container| hooks::is_meant_for_us(&spec, &container.name)) {
        return AsAsked(format!("its manifest calls {}", hook::PATH));
    }
    let label = label::label_of(&object.metadata, namespace);
    let gated = injection.policy.gate(object, namespace);
    // With no policy, a pod's own label still lets its script call the gate.
    let is_for_a_script =
        gated == Err(Reason::OwnHooks) && label.as_ref().is_some_and(|one| one.is_the_pods);
    match (label.and_then(|label| label.mistake(injection.is_on || is_for_a_script)), gated) {
        (Some(mistake), _) => Mistake(format!("none, as {mistake}")),
        (None, Err(reason @ Reason::NoSuchContainer(_))) => Mistake(format!("none, as {reason}")),
        (None, Err(reason)) => AsAsked(format!("none, as {reason}")),
        (None, Ok(_)) => Mistake("none: the pod is older than the label or the policy, so replace it; if a new pod has none either, the API server is not applying the policy".to_owned()),
    }
}
