//! What the label does to a pod, and that the report reads the pod in the same way.

use std::time::Duration;

use drain_api::termination::PreStop;
use drain_pod::{
    control::Control,
    hooks,
    kept::KeptHooks,
    label::{CHANGES, Label, LabelRules, Reason, undo},
    network,
    spec::{self, grace_seconds},
};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde_json::{Value, json};

fn rules() -> LabelRules {
    let node_selector = [("pool", "web"), ("kubernetes.io/os", "linux")];
    LabelRules {
        gate_port: 9755,
        sleep_seconds: 15,
        runtime_classes: vec!["listed".to_owned()],
        node_selector: node_selector.map(|(key, value)| (key.to_owned(), value.to_owned())).into(),
    }
}

fn namespace(mode: &str) -> ObjectMeta {
    serde_json::from_value(json!({"labels": {"cni-drain/gate": mode}})).unwrap()
}

fn exec(words: &[&str]) -> Value {
    json!({"exec": {"command": words}})
}

fn sleep(seconds: u64) -> Value {
    json!({"sleep": {"seconds": seconds}})
}

/// Its containers `c0`, `c1` and so on have these hooks. Each field is set by its path, as in `spec nodeName`.
fn pod(hooks: &[Value], fields: &[(&str, Value)]) -> Pod {
    let container = |(index, hook): (usize, &Value)| json!({"name": format!("c{index}"), "lifecycle": (!hook.is_null()).then(|| json!({"preStop": hook}))});
    let containers = Vec::from_iter(hooks.iter().enumerate().map(container));
    let spec = json!({"containers": containers, "nodeSelector": {"pool": "web"}, "terminationGracePeriodSeconds": 30});
    let mut pod = json!({"metadata": {}, "spec": spec});
    for (path, value) in fields {
        *path.split(' ').fold(&mut pod, |object, key| &mut object[key]) = value.clone();
    }
    serde_json::from_value(pod).unwrap()
}

fn gate(pod: &Pod) -> Result<Pod, Reason> {
    rules().gate(pod, &namespace("replace-sleep"))
}

/// The query of each container's gate.
fn queries(pod: &Pod) -> Vec<String> {
    let spec = pod.spec.as_ref().unwrap();
    let found = hooks::Hooks::of(&pod.metadata, spec, 9755, &Default::default());
    found.gates.into_iter().map(|hook| hook.query).collect()
}

#[test]
fn a_sleep_is_one_in_any_directory_and_with_any_unit_to_the_label_and_the_report_alike() {
    let script = |text| exec(&["sh", "-c", text]);
    for (hook, expected) in [
        (sleep(5), Some(("5", 5000))),
        (exec(&["/bin/sleep", "0.5"]), Some(("0.5", 500))),
        (exec(&["/opt/v2/bin/sleep", "1m"]), Some(("1m", 60_000))),
        (exec(&["sleep", ".0015s"]), Some((".0015", 2))),
        (exec(&["sleep", "2.h"]), Some(("2.h", 7_200_000))),
        (exec(&["/usr/local/bin/bash", "-c", " ./sleep \t 1d\n"]), Some(("1d", 86_400_000))),
        (script("sleep 15s"), Some(("15", 15_000))),
        (script("sleep 5 && stop"), None),
        (script("stop;/bin/sleep 5"), None),
        (exec(&["python", "-c", "sleep 5"]), None),
        (exec(&["nosleep", "5"]), None),
        (exec(&["sleep|5"]), None),
        (exec(&["sleep", "$DELAY"]), None),
        (exec(&["sleep", "500ms"]), None),
        (exec(&["sleep", "1m30s"]), None),
        (exec(&["sleep", "1234567890"]), None),
        (exec(&["sleep", "."]), None),
    ] {
        let before = pod(std::slice::from_ref(&hook), &[]);
        let to_the_report = hooks::kind(before.spec.as_ref().unwrap());
        let Some((time, millis)) = expected else {
            assert_eq!(
                (gate(&before), to_the_report),
                (Err(Reason::OwnHooks), (PreStop::Script, None)),
                "{hook}"
            );
            continue;
        };
        let after = gate(&before).unwrap();
        assert_eq!(to_the_report, (PreStop::Sleep, Some(Duration::from_millis(millis))), "{hook}");
        assert_eq!(queries(&after), [format!("sleep={time}&replaces=sleep")]);
        assert_eq!(hooks::kind(after.spec.as_ref().unwrap()), (PreStop::Gate, None));
        assert_eq!((undo(&after, 9755), gate(&after)), (before, Ok(after)));
    }
}

#[test]
fn hooks_differ_unless_all_do_the_same() {
    let sidecar = |hook: Value| {
        vec![("spec initContainers", json!([{"name": "proxy", "lifecycle": {"preStop": hook}}]))]
    };
    for (hooks, fields, expected) in [
        ([sleep(60), exec(&["sleep", "1m"])], vec![], Some(Control::Sleep)),
        ([Value::Null, Value::Null], sidecar(Value::Null), Some(Control::NoHook)),
        ([exec(&["stop"]), exec(&["quit"])], vec![], Some(Control::OwnHook)),
        ([sleep(5), sleep(6)], vec![], None),
        ([sleep(5), Value::Null], vec![], None),
        ([sleep(5), sleep(5)], sidecar(sleep(5)), None),
    ] {
        let pod = pod(&hooks, &fields);
        assert_eq!(Control::of_pod(pod.spec.as_ref().unwrap()), expected, "{hooks:?}");
        assert_eq!(gate(&pod) == Err(Reason::HooksDiffer), expected.is_none());
        assert_eq!(rules().why_unfit(&pod), None);
    }
}

#[test]
fn an_added_wait_has_time_of_its_own_and_the_owners_parameters() {
    let too_long = "x".repeat(513);
    for (typed, more, grace) in [
        ("", "", 45),
        ("?quiet=5s\r\nSleep = 40s\n", "&quiet=5s&Sleep = 40s", 70),
        ("sleep=7&sleep=2m", "&sleep=7&sleep=2m", 150),
        ("sleep=1m30s", "&sleep=1m30s", 120),
        ("min=26s", "&min=26s", 56),
        ("timeout=20.5&min=3", "&timeout=20.5&min=3", 51),
        ("sleep=5&quiet=6s", "&sleep=5&quiet=6s", 36),
        ("sleep=5 # five", "", 45),
        ("\u{e9}", "", 45),
        (&too_long, "", 45),
        (&too_long[1..], &format!("&{}", &too_long[1..]), 45),
    ] {
        let before = pod(
            &[Value::Null],
            &[("metadata annotations cni-drain/gate-parameters", json!(typed))],
        );
        let after = gate(&before).unwrap();
        assert_eq!(queries(&after), [format!("replaces=nothing&reserve=30{more}")]);
        assert_eq!(grace_seconds(after.spec.as_ref().unwrap()), grace);
        let changes =
            format!("added the hook to c0; raised the grace period from 30 s to {grace} s");
        assert_eq!(after.metadata.annotations.as_ref().unwrap()[CHANGES], changes);
        assert_eq!(rules().admit(&after, &namespace("off")), before);
        assert_eq!(rules().admit(&after, &ObjectMeta::default()), after);
    }
}

#[test]
fn an_added_wait_outlasts_a_cloud_balancer_unless_the_owner_sets_its_length() {
    for (condition, typed, more, grace) in [
        ("target-health.elbv2.k8s.aws/k8s-shop-web", "", "&sleep=150", 180),
        ("cloud.google.com/load-balancer-neg-ready", "sleep=40", "&sleep=150&sleep=40", 70),
        ("example.com/warm", "", "", 45),
    ] {
        let fields = [
            ("spec readinessGates", json!([{"conditionType": condition}])),
            ("metadata annotations cni-drain/gate-parameters", json!(typed)),
        ];
        let after = gate(&pod(&[Value::Null], &fields)).unwrap();
        assert_eq!(queries(&after), [format!("replaces=nothing&reserve=30{more}")]);
        assert_eq!(grace_seconds(after.spec.as_ref().unwrap()), grace);
    }
}

#[test]
fn clients_are_moved_beside_any_hook_but_the_gate() {
    let calls = |path, port| json!({"httpGet": {"path": path, "port": port}});
    let owner = json!([{"apiVersion": "v1", "kind": "StatefulSet", "name": "a", "uid": "1"}]);
    for (hooks, field, expected) in [
        (vec![sleep(5), sleep(9)], None, Some(Some(9000))),
        (vec![sleep(5), Value::Null], None, Some(Some(5000))),
        (vec![sleep(5), exec(&["stop"])], None, Some(None)),
        (vec![calls("/quit", 80)], Some(("metadata ownerReferences", owner)), Some(None)),
        (vec![calls("/cni-drain", 9755), sleep(5)], None, None),
        (vec![Value::Null], None, None),
        (vec![sleep(5)], Some(("spec hostNetwork", json!(true))), None),
        (vec![sleep(5)], Some(("metadata labels cni-drain/gate", json!("off"))), None),
    ] {
        let pod = pod(&hooks, field.as_slice());
        let kept = KeptHooks::of(pod.spec.as_ref().unwrap());
        let moves = rules().moves_clients(&pod, &namespace("enabled"));
        assert_eq!(kept.filter(|_| moves).map(|kept| kept.sleep_ms), expected, "{hooks:?}");
        assert_eq!(moves, expected.is_some());
    }
}

#[test]
fn only_the_named_containers_are_changed() {
    let named = |names| {
        pod(
            &[sleep(5), sleep(9), sleep(5)],
            &[("metadata annotations cni-drain/gate-containers", json!(names))],
        )
    };
    for (names, count) in [("c1", 1), ("C0,c2", 2), ("c0;c2", 2), (" c0\nc2 ", 2)] {
        assert_eq!(queries(&gate(&named(names)).unwrap()).len(), count, "{names}");
    }
    // Only a pod with a gate, and no names, is warned of a container that has no hook.
    let names = [("metadata annotations cni-drain/gate-containers", json!("c0"))];
    for pod in [gate(&pod(&[sleep(5), Value::Null], &names)).unwrap(), pod(&[Value::Null], &[])] {
        let found = hooks::Hooks::of(&pod.metadata, &pod.spec.unwrap(), 9755, &Default::default());
        assert_eq!(found.problems, [""; 0]);
    }
    assert_eq!(gate(&named("c0 c1")), Err(Reason::HooksDiffer));
    assert_eq!(gate(&named("c0 c7")), Err(Reason::NoSuchContainer("c7".to_owned())));
}

#[test]
fn what_someone_else_has_changed_since_is_not_undone() {
    let after = json!(gate(&pod(&[Value::Null], &[])).unwrap());
    let undone = |hook: Value, grace: u64| {
        let mut changed = after.clone();
        changed["spec"]["containers"][0]["lifecycle"]["preStop"] = hook;
        changed["spec"]["terminationGracePeriodSeconds"] = grace.into();
        undo(&serde_json::from_value(changed).unwrap(), 9755)
    };
    let calls = |path, port| json!({"httpGet": {"path": path, "port": port}});
    let longer = [("spec terminationGracePeriodSeconds", json!(90))];
    assert_eq!(undone(calls("/quit", 80), 90), pod(&[calls("/quit", 80)], &longer));
    assert_eq!(undone(calls("/app-lifecycle/c0/prestopz", 15020), 45), pod(&[Value::Null], &[]));

    let copied = pod(
        &[sleep(5)],
        &[("metadata annotations cni-drain/gate-raised-grace", json!("20 to 30"))],
    );
    assert_eq!(undo(&gate(&copied).unwrap(), 9755), pod(&[sleep(5)], &[]));
}

#[test]
fn each_pod_that_the_gate_could_harm_is_left_alone_and_gets_no_advice_to_have_it() {
    use Reason::*;

    let init =
        |key: &str, value: Value| ("spec initContainers", json!([{"name": "init", key: value}]));
    let adds = |name| init("securityContext", json!({"capabilities": {"add": [name]}}));
    let port = |protocol: Option<&str>| {
        init("ports", json!([{"containerPort": 9755, "protocol": protocol}]))
    };
    let manager = |operation| ("metadata managedFields", json!([{"operation": operation}]));
    for (field, expected) in [
        (("spec hostNetwork", json!(true)), Some(HostNetwork)),
        (("spec os name", json!("windows")), Some(Windows)),
        (("spec nodeSelector kubernetes.io/os", json!("windows")), Some(Windows)),
        (("metadata annotations kubernetes.io/config.mirror", json!("1")), Some(Static)),
        (("metadata annotations cni-drain/enabled", json!("No")), Some(OptedOut)),
        (port(None), Some(DeclaresGatePort)),
        (port(Some("TCP")), Some(DeclaresGatePort)),
        (port(Some("UDP")), None),
        (("spec runtimeClassName", json!("kata")), Some(RuntimeClass)),
        (("spec runtimeClassName", json!("listed")), None),
        (("spec runtimeClassName", json!("")), None),
        (
            ("metadata annotations io.kubernetes.cri.untrusted-workload", json!("true")),
            Some(RuntimeClass),
        ),
        (("metadata labels istio.io/rev", json!("a")), Some(Mesh)),
        (("metadata labels sidecar.istio.io/inject", json!("true")), Some(Mesh)),
        (("metadata annotations sidecar.istio.io/inject", json!("False")), None),
        (("metadata annotations linkerd.io/inject", json!("ingress")), Some(Mesh)),
        (("metadata annotations linkerd.io/inject", json!("disabled")), None),
        (init("name", json!("kuma-sidecar")), Some(Mesh)),
        (adds("NET_ADMIN"), Some(ConfiguresItsNetwork)),
        (adds("cap_net_admin"), Some(ConfiguresItsNetwork)),
        (adds("ALL"), Some(ConfiguresItsNetwork)),
        (adds("NET_RAW"), None),
        (init("securityContext", json!({"privileged": true})), Some(ConfiguresItsNetwork)),
        (("spec schedulerName", json!("fargate-scheduler")), Some(VirtualNode)),
        (("metadata labels eks.amazonaws.com/fargate-profile", json!("a")), Some(VirtualNode)),
        (("spec nodeSelector eks.amazonaws.com/compute-type", json!("fargate")), Some(VirtualNode)),
        (("spec nodeSelector type", json!("virtual-kubelet")), Some(VirtualNode)),
        (("spec tolerations", json!([{"key": "azure.com/aci"}])), Some(VirtualNode)),
        (
            init("resources", json!({"limits": {"vpc.amazonaws.com/pod-eni": "1"}})),
            Some(SecurityGroup),
        ),
        (("metadata labels app.kubernetes.io/name", json!("cni-drain")), Some(OurOwn)),
        (("spec terminationGracePeriodSeconds", json!(0)), Some(NoGracePeriod)),
        (("metadata annotations meta.helm.sh/release-name", json!("a")), Some(Applied)),
        (manager("Apply"), Some(Applied)),
        (manager("Update"), None),
        (("spec nodeSelector pool", json!("batch")), Some(MayHaveNoAgent)),
    ] {
        let pod = pod(&[sleep(5)], std::slice::from_ref(&field));
        assert_eq!(
            (&gate(&pod).err(), &rules().why_unfit(&pod)),
            (&expected, &expected),
            "{field:?}"
        );
        assert!(expected.is_none_or(|reason| reason.to_string().len() > 10));
    }
}

#[test]
fn the_labels_value_and_place_decide() {
    let owned = |kind| {
        (
            "metadata ownerReferences",
            json!([{"apiVersion": "v1", "kind": kind, "name": "a", "uid": "1"}]),
        )
    };
    let own = |mode| ("metadata labels cni-drain/gate", json!(mode));
    let why = |hook, fields: &[_], mode| {
        rules().gate(&pod(&[hook], fields), &namespace(mode)).err().map(|why| why.to_string())
    };
    assert_eq!(why(sleep(5), &[], "enabled"), Some(Reason::SleepIsKept.to_string()));
    assert_eq!(why(sleep(5), &[own("Replace-Sleep")], "off"), None);
    assert_eq!(why(sleep(5), &[own("off")], "enabled").unwrap(), "its label cni-drain/gate is off");
    assert!(
        why(sleep(5), &[], "yes")
            .unwrap()
            .starts_with("its namespace's label cni-drain/gate is \"yes\"")
    );
    for kind in ["Job", "StatefulSet", "Cluster", "StrimziPodSet"] {
        let reason = why(Value::Null, &[owned(kind)], "enabled").unwrap();
        assert!(reason.starts_with(&format!("its {kind} may start")));
    }
    assert_eq!(why(Value::Null, &[owned("Job"), own("enabled")], "enabled"), None);
    assert_eq!(why(Value::Null, &[owned("ReplicaSet")], "enabled"), None);
    assert_eq!(Label::on(&ObjectMeta::default(), &namespace("off")).unwrap().mistake(false), None);
}

#[test]
fn a_namespace_can_ask_for_a_mesh() {
    let Pod { metadata, spec, .. } = pod(
        &[Value::Null],
        &[("metadata annotations ambient.istio.io/redirection", json!("enabled"))],
    );
    for (labels, expected) in [
        (json!({"istio-injection": "enabled"}), true),
        (json!({"istio-injection": "disabled", "istio.io/rev": "a"}), false),
    ] {
        let namespace = serde_json::from_value(json!({"labels": labels})).unwrap();
        assert_eq!(network::has_sidecar(&metadata, spec.as_ref().unwrap(), &namespace), expected);
    }
    assert!(network::is_ambient(&metadata) && !network::is_ambient(&ObjectMeta::default()));
}

#[test]
fn only_the_probes_of_containers_with_a_hook_shorten_a_restart() {
    let probe = |seconds| json!({"terminationGracePeriodSeconds": seconds});
    let containers = json!([
        {"name": "web", "lifecycle": {"preStop": sleep(5)}, "livenessProbe": probe(9), "startupProbe": probe(7)},
        {"name": "logs", "livenessProbe": probe(2)},
    ]);
    let spec = pod(&[], &[("spec containers", containers)]).spec.unwrap();
    assert_eq!(spec::probe_grace_seconds(&spec), Some(7));
}
