//! The admission policy does what the rules of `drain-pod` do, for pods made from a seed.

use std::collections::{BTreeMap, HashSet};

use drain_pod::{
    label::{LabelRules, Reason},
    spec::{containers, grace_seconds},
};
use drain_tests::{
    cluster::{self, Cluster, NODE, kubectl},
    isolated,
    shell::eventually,
};
use fastrand::Rng;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde_json::{Value, json};

use crate::injection::{exec, injected, web};

const PODS: usize = 1500;
const NAMES: [&str; 3] = ["web", "web-2", "proxy"];

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn namespaces() -> [Value; 7] {
    let named = |name: &str, labels: Value| json!({"name": name, "labels": labels});
    [
        named("replace", json!({"cni-drain/gate": "replace-sleep"})),
        named(
            "shouted",
            json!({"cni-drain/gate": "Replace-Sleep", "istio-injection": "disabled", "istio.io/rev": "a"}),
        ),
        named("enabled", json!({"cni-drain/gate": "enabled"})),
        named("plain", json!({})),
        named("mistyped", json!({"cni-drain/gate": "true"})),
        named("istio", json!({"cni-drain/gate": "enabled", "istio-injection": "enabled"})),
        json!({"name": "linkerd", "labels": {"cni-drain/gate": "enabled"}, "annotations": {"linkerd.io/inject": "enabled"}}),
    ]
}

fn any_hook(rng: &mut Rng) -> Value {
    let sleeps = [
        json!({"sleep": {"seconds": 15}}),
        json!({"sleep": {"seconds": 5}}),
        exec(&["sleep", "15"]),
        exec(&["/usr/bin/sleep", "15.0s"]),
        exec(&["/bin/sh", "-c", "sleep 15"]),
        exec(&["bash", "-c", " /bin/sleep \t 0.5s\n"]),
        exec(&["/opt/v2/bin/sleep", "0.25m"]),
        exec(&["/usr/local/bin/bash", "-c", "./sleep .5"]),
        exec(&["sleep", pick(rng, &["1d", "24.h", "1440m"])]),
    ];
    let others = [
        exec(&["sh", "-c", "sleep 15; quit"]),
        exec(&["sh", "-c", "sleep\n15"]),
        exec(&["sleep|15"]),
        exec(&["sleep", "1234567890"]),
        exec(&["sleep", "1.5.0"]),
        exec(&["15"]),
        exec(&["sleep", pick(rng, &["15ms", "1m30s", ".", "s"])]),
        exec(&["sh", "-c", "quit;/bin/sleep 15"]),
        exec(&["/bin/nosleep", "15"]),
        json!({"httpGet": {"path": "/cni-drain", "port": 9755}}),
        json!({"httpGet": {"path": "/quit", "port": "http"}}),
    ];
    match rng.u8(..7) {
        0..3 => Value::Null,
        3..6 => pick(rng, &sleeps),
        _ => pick(rng, &others),
    }
}

fn container(name: &str, hook: Value) -> Value {
    json!({"name": name, "image": "none", "lifecycle": (!hook.is_null()).then(|| json!({"preStop": hook}))})
}

/// One field that the rules read, by its path.
fn any_field(rng: &mut Rng) -> (Vec<&'static str>, Value) {
    let label = |key, value: &str| (vec!["metadata", "labels", key], json!(value));
    let note = |key, value: &str| (vec!["metadata", "annotations", key], json!(value));
    let spec = |key, value| (vec!["spec", key], value);
    let init = |key: &str, value| {
        spec(
            "initContainers",
            json!([{"name": "init", "image": "none", "restartPolicy": "Always", key: value}]),
        )
    };
    let owner = |kind: &str| {
        let reference = json!({"apiVersion": "apps/v1", "kind": kind, "name": "owner", "uid": "1"});
        (vec!["metadata", "ownerReferences"], json!([reference]))
    };
    let fields = [
        label("cni-drain/gate", pick(rng, &["off", "enabled", "replace-sleep", "ENABLED", "yes"])),
        label("cni-drain/gate", "replace-sleep"),
        label("sidecar.istio.io/inject", pick(rng, &["true", "False"])),
        label(
            pick(
                rng,
                &["istio.io/rev", "eks.amazonaws.com/fargate-profile", "app.kubernetes.io/name"],
            ),
            "cni-drain",
        ),
        note("linkerd.io/inject", pick(rng, &["ingress", " disabled"])),
        note("cni-drain/enabled", pick(rng, &["No ", "true", "maybe"])),
        note("cni-drain/deadline", pick(rng, &["0", "0m0s", "10s"])),
        note(
            pick(
                rng,
                &["kubectl.kubernetes.io/last-applied-configuration", "meta.helm.sh/release-name"],
            ),
            "{}",
        ),
        note(
            "cni-drain/gate-containers",
            pick(rng, &["web", " Web,\nproxy ", "web-2;web", "", "init"]),
        ),
        note("cni-drain/gate-containers", "web"),
        note(
            "cni-drain/gate-parameters",
            pick(
                rng,
                &[
                    "timeout=1m",
                    "?quiet=5s\r\nSleep = 40s\n",
                    "sleep=2m&sleep=7",
                    "sleep=1m30s",
                    "sleep=5 # five",
                ],
            ),
        ),
        note(
            "cni-drain/gate-parameters",
            pick(rng, &["sleep=3m", "sleep=", "ports=80, 443", "\u{e9}"]),
        ),
        note(
            "cni-drain/gate-parameters",
            pick(
                rng,
                &[
                    "min=26s",
                    "MIN = 1.5m&timeout=20",
                    "quiet=20.25&sleep=9",
                    "min=90000ms",
                    "min=1h1s",
                    "min=1.m",
                ],
            ),
        ),
        spec(
            "readinessGates",
            json!([{"conditionType": pick(rng, &["target-health.elbv2.k8s.aws/web", "cloud.google.com/load-balancer-neg-ready", "example.com/warm"])}]),
        ),
        note(
            "cni-drain/gate-original-hooks",
            pick(rng, &["web=exec|rm|-r", "web=sleep|9;proxy=", ";=;"]),
        ),
        note("cni-drain/gate-raised-grace", pick(rng, &["20 to 30", "soon"])),
        spec("terminationGracePeriodSeconds", json!(pick(rng, &[0, 20, 120, 3600]))),
        spec("terminationGracePeriodSeconds", json!(60)),
        spec("hostNetwork", json!(true)),
        spec("os", json!({"name": pick(rng, &["linux", "windows"])})),
        spec("runtimeClassName", json!(pick(rng, &["listed", "kata"]))),
        spec("schedulerName", json!(pick(rng, &["fargate-scheduler", "volcano"]))),
        spec(
            "tolerations",
            json!([{"key": pick(rng, &["virtual-kubelet.io/provider", "azure.com/aci", "gpu", ""]), "operator": "Exists"}]),
        ),
        spec(
            "nodeSelector",
            pick(
                rng,
                &[
                    json!({"type": "virtual-kubelet"}),
                    json!({"eks.amazonaws.com/compute-type": "fargate"}),
                    json!({"kubernetes.io/os": "windows"}),
                ],
            ),
        ),
        spec("nodeSelector", json!({})),
        init("ports", json!([{"containerPort": 9755, "protocol": pick(rng, &["TCP", "UDP"])}])),
        init("name", json!(pick(rng, &["linkerd-proxy", "kuma-sidecar", "agent"]))),
        init("lifecycle", json!({pick(rng, &["preStop", "postStart"]): exec(&["true"])})),
        init(
            "securityContext",
            json!({"capabilities": {"add": [pick(rng, &["NET_ADMIN", "cap_net_admin", "ALL", "CHOWN"])]}}),
        ),
        init("securityContext", json!({"privileged": rng.bool()})),
        note("io.kubernetes.cri.untrusted-workload", pick(rng, &["true", "false"])),
        init(
            "resources",
            json!({"limits": {pick(rng, &["vpc.amazonaws.com/pod-eni", "cpu"]): "1"}}),
        ),
        owner(pick(rng, &["StatefulSet", "Cluster", "Job"])),
        owner(pick(rng, &["ReplicaSet", "ReplicationController"])),
        note("kubernetes.io/config.mirror", "1234"),
    ];
    pick(rng, &fields)
}

fn change(rng: &mut Rng, pod: &mut Value) {
    let (path, value) = any_field(rng);
    *path.iter().fold(pod, |object, key| &mut object[key]) = value;
}

fn any_pod(rng: &mut Rng, number: usize, namespace: &ObjectMeta, policy: &LabelRules) -> Pod {
    let usual = any_hook(rng);
    let names = &NAMES[..rng.usize(1..=3)];
    let containers =
        Vec::from_iter(names.iter().map(|name| {
            container(name, if rng.u8(..6) == 0 { any_hook(rng) } else { usual.clone() })
        }));
    let spec = json!({"containers": containers, "nodeName": NODE, "nodeSelector": {"pool": "web"}, "terminationGracePeriodSeconds": 30});
    let mut pod = json!({"metadata": {"name": format!("pod-{number}"), "namespace": namespace.name}, "spec": spec});
    if rng.u8(..5) == 0 {
        pod["spec"]["containers"][0]["lifecycle"]["postStart"] = exec(&["true"]);
    }
    (0..rng.u8(..3)).for_each(|_| change(rng, &mut pod));
    let read = |pod| serde_json::from_value(pod).unwrap();
    if rng.bool() {
        return read(pod);
    }
    // As the second pass finds it, after a webhook.
    let mut pod = json!(policy.admit(&read(pod), namespace));
    let containers = pod["spec"]["containers"].as_array_mut().unwrap();
    match rng.u8(..6) {
        0 => containers.insert(0, container(pick(rng, &["istio-proxy", "logs"]), any_hook(rng))),
        1 => containers[0]["lifecycle"]["preStop"] = any_hook(rng),
        2 => {
            containers[0]["lifecycle"]["preStop"] =
                json!({"httpGet": {"path": "/app-lifecycle/web/prestopz", "port": 15020}});
            containers.push(container("istio-proxy", Value::Null));
        }
        3 => {}
        _ => change(rng, &mut pod),
    }
    read(pod)
}

/// The API server refuses a sleep action that outlasts the grace period, and capabilities on Windows.
fn is_valid(pod: &Pod) -> bool {
    let spec = pod.spec.as_ref().unwrap();
    let mut sleeps = containers(spec)
        .filter_map(|container| container.lifecycle.as_ref()?.pre_stop.as_ref()?.sleep.as_ref());
    let is_windows = spec.os.as_ref().is_some_and(|os| os.name == "windows");
    sleeps.all(|sleep| sleep.seconds.cast_unsigned() <= grace_seconds(spec))
        && !(is_windows && containers(spec).any(|container| container.security_context.is_some()))
}

/// All that the policy may change, without the API server's defaults.
fn changeable(pod: &Pod) -> Value {
    let spec = pod.spec.as_ref().unwrap();
    let lifecycles = spec.containers.iter().map(|container| {
        let mut lifecycle = container.lifecycle.clone().unwrap_or_default();
        lifecycle
            .pre_stop
            .iter_mut()
            .flat_map(|hook| &mut hook.http_get)
            .for_each(|action| action.scheme = None);
        lifecycle
    });
    json!([
        Vec::from_iter(lifecycles),
        spec.termination_grace_period_seconds,
        pod.metadata.annotations.clone().unwrap_or_default()
    ])
}

#[test]
fn it_gives_what_the_rules_give() {
    isolated(|| {
        let _cluster = Cluster::start();
        cluster::apply_chart(&[
            "gate.inject=true",
            "gate.runtimeClasses={listed}",
            "gate.sleep=0.2m 500ms",
            "nodeSelector.pool=web",
        ]);
        let policy = LabelRules {
            gate_port: 9755,
            sleep_seconds: 13,
            runtime_classes: vec!["listed".to_owned()],
            node_selector: BTreeMap::from([("pool".to_owned(), "web".to_owned())]),
        };
        for name in ["listed", "kata"] {
            cluster::create(
                &json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": name}),
            );
        }
        let namespaces = namespaces().map(|metadata| {
            cluster::create(
                &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}),
            );
            let account = format!(
                "/namespaces/{}/serviceaccounts/default",
                metadata["name"].as_str().unwrap()
            );
            eventually("the namespace", || cluster::get(&account).is_some());
            serde_json::from_value::<ObjectMeta>(metadata).unwrap()
        });
        kubectl("label namespace default cni-drain/gate=enabled");
        eventually("the policy", || injected(&web("probe")).is_some());

        let (mut rng, mut reasons, mut changed) = (Rng::with_seed(9755), HashSet::new(), 0);
        let cases = (0..).map(|number| {
            let choices = if rng.u8(..4) == 0 { &namespaces[..] } else { &namespaces[..3] };
            let namespace = pick(&mut rng, choices);
            (any_pod(&mut rng, number, &namespace, &policy), namespace)
        });
        let valid = cases.filter(|(pod, namespace)| is_valid(&policy.admit(pod, namespace)));
        for (pod, namespace) in &Vec::from_iter(valid.take(PODS)) {
            let expected = changeable(&policy.admit(pod, namespace));
            let stored = serde_json::from_value(cluster::dry_run_quickly(&json!(pod))).unwrap();
            assert_eq!(changeable(&stored), expected, "{}", json!(pod));
            assert_eq!(changeable(&policy.admit(&stored, namespace)), expected, "a second pass");
            changed += usize::from(expected != changeable(pod));
            reasons.extend(
                policy.gate(pod, namespace).err().as_ref().map(std::mem::discriminant::<Reason>),
            );
        }
        assert!(changed > PODS / 5 && reasons.len() == 21, "{changed} changed, for {reasons:?}");
    });
}
