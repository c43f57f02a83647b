//! The label and annotations by which a pod asks for the gate, and why the chart's admission policy
//! did or did not give it the hook. `templates/injection.yaml` has the policy itself.

use std::collections::BTreeMap;

use anyhow::Context;
use drain_core::{
    hook,
    settings::{Policy, Settings},
    value::is_word,
};
use k8s_openapi::api::core::v1::{Namespace, Pod as PodObject, PodSpec};
use kube::{Api, ResourceExt, api::ListParams};

use super::{hooks, pod};
use crate::model::{Hook, Pod};

const LABEL: &str = "cni-drain/gate";
const PARAMETERS: &str = "cni-drain/gate-parameters";
const CHANGES: &str = "cni-drain/gate-injected";

/// The policy leaves out a longer query, and one that kubelet could not send.
const LONGEST_QUERY: usize = 512;

/// What the chart has installed.
pub struct Injection {
    pub is_on: bool,
    pub runtime_classes: Vec<String>,
    pub gate_port: u16,
}

pub enum Explanation {
    AsAsked(String),
    Mistake(String),
}

fn is_on(value: &str) -> bool {
    is_word(value, "enabled") || is_word(value, "replace-sleep")
}

/// Lets the pod call its own gate, if it has the label or an annotation of ours.
pub fn read_own_settings(object: &PodObject, gate_port: u16, pod: &mut Pod) {
    let (label, annotations) = (object.labels().get(LABEL), object.annotations());
    let is_annotated = annotations.contains_key(PARAMETERS) || annotations.contains_key(CHANGES);
    if let Some(value) = label.filter(|value| !is_on(value) && !is_word(value, "off")) {
        pod.hook_problems.push(unknown_value("its", value));
    }
    let can_listen = |spec: &PodSpec| {
        spec.host_network != Some(true) && hooks::owner_of(spec, gate_port).is_none()
    };
    if !label.map_or(is_annotated, |value| is_on(value))
        || !object.spec.as_ref().is_some_and(can_listen)
    {
        return;
    }
    let typed = annotations.get(PARAMETERS).map_or("", |text| text.trim());
    let mut query = typed.strip_prefix('?').unwrap_or(typed).replace('\r', "").replace('\n', "&");
    if query.len() > LONGEST_QUERY
        || !query.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'#')
    {
        pod.hook_problems.push(format!(
            "the annotation {PARAMETERS} was ignored: it must be at most {LONGEST_QUERY} printable ASCII characters, with no #"
        ));
        query.clear();
    }
    pod.inner_hook = Some(Hook { query, user_agent: None });
}

fn unknown_value(whose: &str, value: &str) -> String {
    format!("{whose} label {LABEL} is {value:?}: expected enabled, replace-sleep or off")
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
    let mut namespace = Namespace::default();
    if injection.is_on {
        let name = object.namespace().unwrap_or_default();
        namespace = Api::all(client).get(&name).await.context("cannot read its namespace")?;
    }
    Ok(Some(explain(&object, &namespace, injection)))
}

fn explain(object: &PodObject, namespace: &Namespace, injection: &Injection) -> Explanation {
    use Explanation::{AsAsked, Mistake};

    let spec = object.spec.clone().unwrap_or_default();
    if let Some(changes) = object.annotations().get(CHANGES) {
        return AsAsked(format!("the policy has {changes}"));
    }
    if spec.containers.iter().any(|container| hooks::is_meant_for_us(&spec, &container.name)) {
        return AsAsked(format!("its manifest calls {}", hook::PATH));
    }
    let own = object.labels().get(LABEL).map(|value| ("its", value));
    let label = own.or(namespace.labels().get(LABEL).map(|value| ("its namespace's", value)));
    match label {
        Some((whose, value)) if is_word(value, "off") => AsAsked(format!("none, as {whose} label {LABEL} is off")),
        Some((whose, value)) if !is_on(value) => Mistake(format!("none, as {}", unknown_value(whose, value))),
        _ if !injection.is_on => AsAsked("none, as the chart's gate.inject is false".to_owned()),
        None => AsAsked(format!("none, as neither it nor its namespace has the label {LABEL}")),
        Some(_) => match exemption(object, &spec, namespace, injection) {
            Some(reason) => AsAsked(format!("none, as {reason}")),
            None if spec.containers.iter().all(|container| hooks::pre_stop(container).is_some()) => AsAsked(
                "none, as each container has a hook of its own; under replace-sleep, a bare sleep is replaced in new pods that declare a port".to_owned(),
            ),
            None => Mistake("none: the pod is older than the label or the policy, so replace it; if a new pod has none either, the API server is not applying the policy".to_owned()),
        },
    }
}

/// Why the policy leaves the pod alone.
fn exemption(
    object: &PodObject,
    spec: &PodSpec,
    namespace: &Namespace,
    injection: &Injection,
) -> Option<&'static str> {
    let has = |map: &BTreeMap<String, String>, key: &str, word: &str| {
        map.get(key).is_some_and(|value| is_word(value, word))
    };
    let selector = spec.node_selector.clone().unwrap_or_default();
    let is_windows = spec.os.as_ref().is_some_and(|os| os.name == "windows")
        || has(&selector, "kubernetes.io/os", "windows");
    let is_opted_out = Settings::default().policy("", &object.annotations().iter().collect()).0
        == Policy::OptedOut;
    let class = spec.runtime_class_name.as_ref().filter(|class| !class.is_empty());
    let reasons = [
        (spec.host_network == Some(true), "it is on the host's network"),
        (is_windows, "it is a Windows pod"),
        (pod::is_mirror(object), "it is a static pod"),
        (is_opted_out, "it has opted out"),
        (hooks::owner_of(spec, injection.gate_port).is_some(), "it declares the gate's port"),
        (
            class.is_some_and(|class| !injection.runtime_classes.contains(class)),
            "its runtime class is not in gate.runtimeClasses",
        ),
        (asks_for_sidecar(object, spec, namespace), "it asks for a mesh sidecar"),
        (
            has(object.labels(), "app.kubernetes.io/name", "cni-drain"),
            "it is one of cni-drain's own",
        ),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

fn asks_for_sidecar(object: &PodObject, spec: &PodSpec, namespace: &Namespace) -> bool {
    const ISTIO: &str = "sidecar.istio.io/inject";
    const REVISION: &str = "istio.io/rev";
    const LINKERD: &str = "linkerd.io/inject";

    let of_namespace = namespace.labels().get("istio-injection");
    let by_default = of_namespace.map_or_else(
        || object.labels().contains_key(REVISION) || namespace.labels().contains_key(REVISION),
        |value| is_word(value, "enabled"),
    );
    let istio = object.labels().get(ISTIO).or(object.annotations().get(ISTIO));
    let linkerd = object.annotations().get(LINKERD).or(namespace.annotations().get(LINKERD));
    istio.map_or(by_default, |value| !is_word(value, "false"))
        || linkerd.is_some_and(|value| !is_word(value, "disabled"))
        || hooks::containers(spec)
            .any(|container| matches!(container.name.as_str(), "istio-proxy" | "linkerd-proxy"))
}
