//! `doctor`'s account of what the label did to a pod.

use anyhow::Context;
use drain_pod::{
    hooks,
    label::{CHANGES, Label, LabelRules, Reason},
    parameters::PATH,
};
use k8s_openapi::{
    api::core::v1::{Namespace, Pod as PodObject},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{Api, ResourceExt, api::ListParams};

use super::pod;

pub enum Explanation {
    AsAsked(String),
    Mistake(String),
}

/// For the pod of this node that `wanted` names, as `NAME` or `NAMESPACE/NAME`. `has_policy` is the
/// chart's `gate.inject`.
pub async fn explain_pod(
    node_name: &str,
    wanted: &str,
    rules: &LabelRules,
    has_policy: bool,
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
    Ok(Some(explain(&object, &namespace.metadata, rules, has_policy)))
}

fn explain(
    object: &PodObject,
    namespace: &ObjectMeta,
    rules: &LabelRules,
    has_policy: bool,
) -> Explanation {
    use Explanation::{AsAsked, Mistake};

    let spec = object.spec.clone().unwrap_or_default();
    if let Some(changes) = object.annotations().get(CHANGES) {
        return AsAsked(format!("the policy or inject has {changes}"));
    }
    if spec.containers.iter().any(|container| hooks::is_meant_for_us(&spec, &container.name)) {
        return AsAsked(format!("its manifest calls {PATH}"));
    }
    let label = Label::on(&object.metadata, namespace);
    let gated = rules.gate(object, namespace);
    let moves_clients = rules.moves_clients(object, namespace);
    if let Some(reason) =
        gated.as_ref().err().filter(|it| moves_clients && !matches!(it, Reason::NoSuchContainer(_)))
    {
        return AsAsked(format!(
            "its own, and its clients are moved while that runs; it gets no gate, as {reason}"
        ));
    }
    match (label.and_then(|label| label.mistake(has_policy)), gated) {
        (Some(mistake), _) => Mistake(format!("none, as {mistake}")),
        (None, Err(reason @ Reason::NoSuchContainer(_))) => Mistake(format!("none, as {reason}")),
        (None, Err(reason)) => AsAsked(format!("none, as {reason}")),
        (None, Ok(_)) => Mistake("none: the pod is older than the label or the policy, so replace it; if a new pod has none either, the API server is not applying the policy".to_owned()),
    }
}
