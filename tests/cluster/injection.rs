//! The admission policy that gives labelled pods the hook.

use std::time::Duration;

use drain_tests::{
    agent,
    cluster::{self, Cluster, NODE, PodSpec, kubectl},
    http, isolated,
    load::Load,
    shell::{eventually, printed},
};
use serde_json::{Value, json};

use crate::side_by_side;

const CHANGES: &str = "cni-drain/gate-injected";
const LOAD: Load = Load {
    clients: 4,
    interval: Duration::from_millis(50),
    path: "/think/0.1",
    keeps_alive: false,
};

pub fn web(name: &str) -> PodSpec {
    PodSpec::new(name, "workload").container("ports", json!([{"containerPort": 8080}]))
}

pub fn with_pre_stop(pod: PodSpec, handler: Value) -> PodSpec {
    pod.container("lifecycle", json!({"preStop": handler}))
}

pub fn exec(words: &[&str]) -> Value {
    json!({"exec": {"command": words}})
}

/// The path of the first container's hook, if the policy has changed the pod.
pub fn injected(pod: &PodSpec) -> Option<String> {
    let stored = cluster::dry_run(&pod.0);
    let hook = &stored["spec"]["containers"][0]["lifecycle"]["preStop"];
    if stored["metadata"]["annotations"][CHANGES].is_null() {
        assert_eq!(*hook, pod.0["spec"]["containers"][0]["lifecycle"]["preStop"]);
        return None;
    }
    assert_eq!((hook.as_object().unwrap().len(), &hook["httpGet"]["port"]), (1, &json!(9755)));
    Some(hook["httpGet"]["path"].as_str().unwrap().to_owned())
}

/// Labels the default namespace, and waits until the API server goes by that.
pub fn label(mode: &str) {
    kubectl(&format!("label namespace default --overwrite cni-drain/gate={mode}"));
    let wanted = [mode != "off", mode == "replace-sleep"];
    eventually("the policy", || {
        [web("probe"), web("probe").sleep(1)].map(|pod| injected(&pod).is_some()) == wanted
    });
}

pub fn doctor(pod: &str) -> String {
    let text = printed(&cluster::exec_agent(&["doctor", pod]).output().unwrap());
    text.lines()
        .find(|line| line.contains(" hook  "))
        .unwrap_or_else(|| panic!("{text}"))
        .to_owned()
}

#[test]
fn only_a_hook_that_is_nothing_but_a_sleep_is_replaced() {
    isolated(|| {
        let _cluster = Cluster::with_chart(&["gate.inject=true"]);
        label("replace-sleep");
        for (handler, seconds) in [
            (json!({"sleep": {"seconds": 25}}), Some("25")),
            (exec(&["sleep", "15"]), Some("15")),
            (exec(&["/usr/bin/sleep", "7s"]), Some("7")),
            (exec(&["/bin/sh", "-c", "sleep 0.5"]), Some("0.5")),
            (exec(&["bash", "-c", "/bin/sleep  20s\n"]), Some("20")),
            (exec(&["/opt/sleep", "5"]), Some("5")),
            (exec(&["sleep", "1m"]), Some("1m")),
            (exec(&["sleep", "500ms"]), None),
            (exec(&["sleep", "5", "5"]), None),
            (exec(&["sleep 5"]), None),
            (exec(&["sleep", "$(DELAY)"]), None),
            (exec(&["sh", "-c", "sleep 5; nginx -s quit"]), None),
            (exec(&["sh", "-c", "deregister\nsleep 5"]), None),
            (exec(&["sh", "-c", "sleep\n5"]), None),
            (exec(&["sh", "-c", "sleep", "5"]), None),
            (exec(&["python3", "-c", "sleep 5"]), None),
            (json!({"httpGet": {"path": "/quit", "port": 8080, "scheme": "HTTP"}}), None),
        ] {
            let expected =
                seconds.map(|seconds| format!("/cni-drain?sleep={seconds}&replaces=sleep"));
            assert_eq!(
                injected(&with_pre_stop(web("web"), handler.clone())),
                expected,
                "{handler}"
            );
        }

        for (typed, query) in [
            ("quiet=5s", "&quiet=5s"),
            (" ?quiet=5s\r\nports=80, 443\n", "&quiet=5s&ports=80, 443"),
            ("'}] + \"$(x)\" {{ . }} %zz", "&'}] + \"$(x)\" {{ . }} %zz"),
            ("min=5 # five", ""),
            ("min=\u{1b}\u{e9}", ""),
            (&"x".repeat(100_000), ""),
        ] {
            let pod = web("web")
                .sleep(9)
                .set(&["metadata", "annotations", "cni-drain/gate-parameters"], typed.into());
            assert_eq!(injected(&pod), Some(format!("/cni-drain?sleep=9&replaces=sleep{query}")));
        }

        let start = exec(&["true"]);
        let mut pod = web("web").sleep(5).sidecar(json!(["true"])).container(
            "lifecycle",
            json!({"postStart": start, "preStop": exec(&["sleep", "5.0"])}),
        );
        let mut native = pod.0["spec"]["containers"][1].clone();
        native["lifecycle"] = json!({"postStart": start});
        (native["name"], native["restartPolicy"]) = ("native".into(), "Always".into());
        pod = pod
            .set(&["spec", "initContainers"], json!([native]))
            .set(&["metadata", "labels", "cni-drain/gate"], "Replace-Sleep".into());
        let mut once = cluster::dry_run(&pod.0);
        assert_eq!(
            once["metadata"]["annotations"][CHANGES],
            "replaced sleep 5 in main; replaced sleep 5.0 in sidecar"
        );
        assert_eq!(once["spec"]["containers"][1]["lifecycle"]["postStart"], start);
        assert_eq!(once["spec"]["initContainers"][0]["lifecycle"], json!({"postStart": start}));
        once["metadata"]["uid"].take();
        let twice = cluster::dry_run(&once);
        assert_eq!(
            (&twice["spec"], &twice["metadata"]["annotations"]),
            (&once["spec"], &once["metadata"]["annotations"])
        );

        label("enabled");
        assert_eq!(injected(&web("web")).unwrap(), "/cni-drain?replaces=nothing&reserve=30");
        cluster::apply_chart(&["gate.inject=true", "nodeSelector.pool=web"]);
        let anywhere = web("web")
            .sleep(5)
            .set(&["metadata", "labels", "cni-drain/gate"], "replace-sleep".into());
        eventually("a sleep to stay where there may be no agent", || injected(&anywhere).is_none());
        assert!(injected(&anywhere.set(&["spec", "nodeSelector", "pool"], "web".into())).is_some());
    });
}

#[test]
fn pods_that_the_gate_cannot_serve_are_left_alone_and_doctor_says_why() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["gate.inject=true", "gate.runtimeClasses={listed}"]);
        cluster.start_pods([web("older")]);
        assert!(doctor("older").contains("neither it nor its namespace"));
        cluster::allow_privileged_pods();
        for name in ["listed", "kata"] {
            cluster::create(
                &json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": name}),
            );
        }
        label("enabled");
        assert!(doctor("older").contains("older than the label"));
        let (labels, annotations) =
            (|key| vec!["metadata", "labels", key], |key| vec!["metadata", "annotations", key]);
        let rows = [
            (labels("tier"), json!("web"), "added the hook to main"),
            (labels("cni-drain/gate"), json!("off"), "its label cni-drain/gate is off"),
            (labels("cni-drain/gate"), json!("true"), "expected enabled, replace-sleep or off"),
            (vec!["spec", "hostNetwork"], json!(true), "host's network"),
            (vec!["spec", "nodeSelector", "kubernetes.io/os"], json!("windows"), "Windows"),
            (annotations("kubernetes.io/config.mirror"), json!("1234"), "static pod"),
            (annotations("cni-drain/enabled"), json!(" No"), "opted out"),
            (annotations("cni-drain/deadline"), json!("0s"), "opted out"),
            (annotations("cni-drain/deadline"), json!("10s"), "added the hook"),
            (
                vec!["spec", "initContainers"],
                json!([{"name": "init", "image": "none", "ports": [{"containerPort": 9755}]}]),
                "declares the gate's port",
            ),
            (vec!["spec", "runtimeClassName"], json!("kata"), "gate.runtimeClasses"),
            (vec!["spec", "runtimeClassName"], json!("listed"), "added the hook"),
            (labels("sidecar.istio.io/inject"), json!("true"), "mesh sidecar"),
            (labels("istio.io/rev"), json!("canary"), "mesh sidecar"),
            (annotations("linkerd.io/inject"), json!("enabled"), "mesh sidecar"),
            (vec!["spec", "schedulerName"], json!("fargate-scheduler"), "Fargate"),
            (vec!["spec", "terminationGracePeriodSeconds"], json!(0), "grace period is 0"),
            (annotations("cni-drain/gate-containers"), json!("mian"), "not one of its containers"),
            (labels("app.kubernetes.io/name"), json!("cni-drain"), "cni-drain's own"),
        ];
        // With kubelet away, no pod runs and no mirror pod is taken back.
        cluster.daemons.kill("kubelet");
        let check = |name: &str, pod: PodSpec, reason: &str| {
            let pod = pod.on_node(NODE).set(&["spec", "securityContext"], Value::Null);
            assert_eq!(injected(&pod).is_some(), reason.starts_with("added"), "{reason}");
            cluster::create(&pod.0);
            let mut command = agent::command(&[
                "doctor",
                name,
                "--node-name",
                NODE,
                "--gate-inject",
                "--gate-runtime-classes=listed",
            ]);
            let text = printed(&command.env("KUBECONFIG", cluster::ADMIN_CONFIG).output().unwrap());
            assert!(text.contains(reason), "{reason}: {text}");
        };
        for (index, (path, value, reason)) in rows.into_iter().enumerate() {
            let name = format!("row-{index}");
            check(&name, web(&name).set(&path, value), reason);
        }
        kubectl("label namespace default istio-injection=enabled");
        eventually("the mesh's label", || injected(&web("probe")).is_none());
        check("meshed", web("meshed"), "mesh sidecar");
        check(
            "unmeshed",
            web("unmeshed").set(&labels("sidecar.istio.io/inject"), "false".into()),
            "added",
        );

        kubectl("label namespace default istio-injection- cni-drain/gate-");
        eventually("the pod's own label", || {
            injected(&web("probe").set(&labels("cni-drain/gate"), "enabled".into())).is_some()
        });
        assert_eq!(injected(&web("probe")), None);
    });
}

#[test]
fn untouched_deployments_roll_with_no_failure_and_back_out_to_a_sleep() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["gate.inject=true"]);
        let behind_nginx = |name: &str| {
            PodSpec::new(name, "nginx-abrupt").sidecar(json!([
                "workload",
                "serve",
                "127.0.0.1:8081"
            ]))
        };
        let deploy = |prefix: &str, port| {
            [
                cluster::deploy(behind_nginx(&format!("{prefix}-pair")), 1, port),
                cluster::deploy(web(&format!("{prefix}-sleep")).sleep(15), 1, port + 1),
            ]
        };
        let roll = |app: &str, address| {
            let path = if app.ends_with("pair") { "/app/think/0.1" } else { LOAD.path };
            let (seconds, tally) =
                Load { path, ..LOAD }.during(&cluster.client, address, || cluster::roll(app));
            println!("{app}: {tally:?} in {seconds:.1} s");
            tally.failed
        };
        let before = deploy("before", 30080);
        label("replace-sleep");
        let (labelled, after) = (deploy("labelled", 30082), deploy("after", 30084));
        side_by_side(&[&|| assert!(roll("before-pair", before[0]) > 0), &|| {
            assert_eq!(roll("labelled-pair", labelled[0]), 0)
        }]);
        assert_eq!(roll("labelled-sleep", labelled[1]), 0);
        let gates = agent::list(&["history"], "gates");
        // An added wait ends `quiet` after the last connection, which can be just before it is drained.
        // The pod's other hook is then answered with it, as `busy`.
        let has_ended_early = |gate: &Value| match gate["outcome"].as_str().unwrap() {
            "no-gain" | "busy" => {
                gate["sleepBeforeMs"] == 0 && gate["waitedMs"].as_u64() < Some(15_000)
            }
            outcome => outcome == "drained",
        };
        assert!(gates.len() == 3 && gates.iter().all(has_ended_early), "{gates:?}");

        cluster::uninstall_chart();
        eventually("pods to be as their manifests say", || injected(&web("probe")).is_none());
        side_by_side(&[
            &|| assert_eq!(roll("before-sleep", before[1]), 0),
            &|| assert_eq!(roll("after-pair", after[0]), 0),
            &|| assert_eq!(roll("after-sleep", after[1]), 0),
        ]);
    });
}

#[test]
fn a_job_and_a_worker_are_not_kept_and_a_script_can_call_the_gate() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["gate.inject=true", "gate.quiet=20s"]);
        label("enabled");
        let job = PodSpec::new("job", "workload")
            .container("command", json!(["true"]))
            .set(&["spec", "restartPolicy"], "Never".into());
        cluster::create(&job.controlled_by("batch/v1", "Job", json!({})));
        kubectl("wait --for=condition=complete job/job --timeout=60s");
        cluster::create(
            &PodSpec::new("worker", "workload")
                .container("command", json!(["workload", "pause"]))
                .0,
        );
        cluster.await_pod("worker").delete();
        let gates = [agent::gate("worker")];
        assert!(gates[0]["outcome"] == "drained" && gates[0]["heldBy"].is_null(), "{gates:?}");
        assert_eq!(agent::list(&["history"], "gates"), gates);

        let script = exec(&["sh", "-c", "wget -q -O- 'http://127.0.0.1:9755/cni-drain?sleep=0'"]);
        let pod = with_pre_stop(web("script"), script).readiness_probe();
        let [pod] = cluster.start_pods([pod.set(
            &["metadata", "annotations", "cni-drain/gate-parameters"],
            "quiet=2&sleep=6&timeout=25".into(),
        )]);
        agent::await_status("script", "gate", "listening");
        let mut stream = cluster.client.enter(|| http::connect(pod.address())).unwrap();
        std::thread::scope(|scope| {
            let call = scope
                .spawn(|| kubectl("exec script -- wget -q -O- http://127.0.0.1:9755/cni-drain"));
            eventually("the call's end", || {
                assert!(!http::exchange(&mut stream, "/").unwrap().closes);
                call.is_finished()
            });
        });
        let gate = agent::gate("script");
        assert!(
            gate["outcome"] == "busy"
                && gate["fromPod"] == true
                && gate["waitedMs"].as_u64() >= Some(6000),
            "{gate}"
        );

        // It is drained only if kubelet's probes are known for what they are.
        http::send(&mut stream, "/think/8").unwrap();
        pod.delete();
        assert!(http::receive(&mut stream).unwrap().closes);
        pod.await_gone();
        assert_eq!(agent::gate("script")["outcome"], "drained");
    });
}
