//! Reads from a Pod object the little that the node needs.

use drain_api::{
    record::PodName,
    text::clip,
    time::{millis, unix_millis},
    value::{self, Warning},
};
use drain_pod::{
    control::Control,
    destination::Backend,
    hooks::{self, GateHook, Hooks},
    kept::KeptHooks,
    label::{self, CHANGES, FOLLOW, LONGEST_QUERY, Label, LabelRules, PARAMETERS},
    network, owner,
    parameters::Parameters,
    ports, spec, template,
};
use k8s_openapi::{
    api::core::v1::{Pod as PodObject, PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;

use super::stop;
use crate::model::Pod;

/// On a static pod's mirror, the UID by which kubelet and the runtime know the pod.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

const SCRAPE_PATH_ANNOTATION: &str = "prometheus.io/path";

pub fn name(object: &PodObject) -> PodName {
    let uid = object.annotations().get(MIRROR_ANNOTATION).cloned().or_else(|| object.uid());
    PodName {
        namespace: object.namespace().unwrap_or_default(),
        pod: object.name_any(),
        uid: uid.unwrap_or_default(),
    }
}

pub fn is_mirror(object: &PodObject) -> bool {
    object.annotations().contains_key(MIRROR_ANNOTATION)
}

pub fn read(object: &PodObject, rules: &LabelRules, gate_defaults: &Parameters) -> Pod {
    let (metadata, default) = (&object.metadata, PodSpec::default());
    let spec = object.spec.as_ref().unwrap_or(&default);
    let asked = spec::grace_seconds(spec);
    let of_deletion = metadata.deletion_grace_period_seconds;
    let grace = of_deletion.map_or(asked, |seconds| seconds.try_into().unwrap_or(0));
    let found = Hooks::of(metadata, spec, rules.gate_port, gate_defaults);
    let (pre_stop, sleep) = hooks::kind(spec);
    let mut pod = Pod {
        name: name(object),
        annotations: object.annotations().iter().collect(),
        // Deleting a mirror does not stop the static pod.
        is_terminating: metadata.deletion_timestamp.is_some() && !is_mirror(object),
        workload: owner::workload(metadata),
        is_static: is_mirror(object),
        grace_seconds: grace,
        spec_grace_seconds: Some(asked),
        probe_grace_seconds: spec::probe_grace_seconds(spec),
        is_forced: grace < asked,
        hooks: found.gates,
        has_rewritten_hooks: found.are_rewritten,
        hook_problems: found.problems,
        pre_stop,
        kept_hooks: KeptHooks::of(spec),
        suits_label: rules.would_follow(object, &ObjectMeta::default()),
        sleep_ms: sleep.map(millis),
        do_hooks_differ: Control::of_pod(spec).is_none(),
        left_alone_because: rules.why_unfit(object).map(|reason| reason.to_string()),
        declares_udp: spec::declares_udp(spec),
        template: template::of(metadata, spec),
        hints: ports::hints(metadata, spec),
        has_sidecar: network::has_sidecar(metadata, spec, &ObjectMeta::default()),
        may_add_qdisc: spec::containers(spec).any(network::has_net_admin),
        runtime_class: network::runtime_class(metadata, spec).map(str::to_owned),
        has_crashed: stop::has_crashed(object),
        scrape_path: object.annotations().get(SCRAPE_PATH_ANNOTATION).map(|path| clip(path)),
        ..Pod::default()
    };
    // A finished pod still shows the address that another pod may have by now.
    let running = object
        .status
        .as_ref()
        .filter(|status| !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")));
    if let Some(status) = running.filter(|_| spec.host_network != Some(true)) {
        pod.addresses =
            status.pod_ips.iter().flatten().filter_map(|entry| entry.ip.parse().ok()).collect();
    }
    read_own_settings(object, rules.gate_port, &mut pod);
    read_follow(object, &mut pod);
    let has_hook = pod.has_gate() || pod.kept_hooks.is_some();
    pod.backend = (has_hook || pod.is_terminating).then(|| Backend::of(metadata, spec));
    if pod.is_terminating {
        (pod.deleted_at_ms, pod.was_killed) =
            (stop::deleted_at_ms(object, unix_millis()), stop::was_killed(object));
    }
    // Another pod can finish by itself, and kubelet calls no hook for a container that has stopped.
    let must_be_stopped = pod.is_terminating || spec.restart_policy.as_deref() == Some("Always");
    let statuses = running.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let mut running = statuses
        .filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()));
    pod.expects_hook = must_be_stopped
        && pod.grace_seconds > 0
        && running.any(|status| hooks::is_meant_for_us(spec, &status.name));
    pod
}

fn read_follow(object: &PodObject, pod: &mut Pod) {
    for (key, text) in object.annotations().iter().filter(|(key, _)| value::is_word(key, FOLLOW)) {
        match value::boolean(text) {
            Ok(is_wanted) => pod.follow = Some(is_wanted),
            Err(expected) => {
                pod.hook_problems.push(Warning::unreadable(key, text, expected).to_string())
            }
        }
    }
}

/// Lets the pod call its own gate, if it has the label or an annotation of ours.
fn read_own_settings(object: &PodObject, gate_port: u16, pod: &mut Pod) {
    let (label, annotations) =
        (Label::on(&object.metadata, &ObjectMeta::default()), object.annotations());
    let is_annotated = annotations.contains_key(PARAMETERS) || annotations.contains_key(CHANGES);
    pod.label = label.as_ref().map(|label| clip(&label.value));
    pod.hook_problems.extend(label.as_ref().and_then(|label| label.mistake(true)));
    let can_listen = |spec: &PodSpec| {
        spec.host_network != Some(true) && spec::owner_of_port(spec, gate_port).is_none()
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
    pod.inner_hook = Some(GateHook { query, user_agent: None });
}
