//! Pods that the label could harm. Each runs twice: from before its namespace had the label, which
//! is the control, and from after.

use std::{fs, io::Write, process::Command, thread::sleep, time::Duration};

use drain_tests::{
    agent,
    cluster::{self, Cluster, Pod, PodSpec, kubectl},
    debian, http, isolated,
    shell::{self, eventually, printed, sh, succeed, wait_for},
};
use serde_json::{Value, json};

use crate::{
    injection::{doctor, exec, label, web, with_pre_stop},
    side_by_side,
};

type FromName = fn(&str) -> PodSpec;

/// It stays in the API after it has ended, with its containers' exit codes.
fn kept(pod: PodSpec) -> PodSpec {
    pod.set(&["metadata", "finalizers"], json!(["example.com/test"]))
}

/// A server that runs `script` at SIGTERM, and exits as that does.
fn stopping_with(name: &str, script: &str) -> PodSpec {
    let command = format!("trap '{script}; exit $?' TERM; workload serve & wait");
    kept(web(name)).container("command", json!(["sh", "-c", command]))
}

/// Starts each pod as `NAME-control`, labels the namespace, and starts each again as `NAME`.
fn start_pairs<const N: usize>(cluster: &Cluster, specs: [(&str, FromName); N]) -> [[Pod; 2]; N] {
    let controls = cluster.start_pods(specs.map(|(name, make)| make(&format!("{name}-control"))));
    label("replace-sleep");
    let labelled = cluster.start_pods(specs.map(|(name, make)| make(name)));
    std::array::from_fn(|index| [controls[index].clone(), labelled[index].clone()])
}

fn stored(pod: &str) -> Value {
    cluster::get(&format!("pods/{pod}")).unwrap()
}

fn hooks_and_grace(pod: &Value) -> Value {
    let hooks = pod["spec"]["containers"].as_array().unwrap().iter().map(|one| &one["lifecycle"]);
    json!([Vec::from_iter(hooks), pod["spec"]["terminationGracePeriodSeconds"]])
}

#[track_caller]
fn assert_left_alone(name: &str, reason: &str) {
    assert_eq!(
        hooks_and_grace(&stored(name)),
        hooks_and_grace(&stored(&format!("{name}-control")))
    );
    let finding = doctor(name);
    assert!(finding.contains(reason), "{finding}");
}

/// Of the first container. `state` is `state` or `lastState`.
#[track_caller]
fn exit_code(pod: &Pod, state: &str) -> i64 {
    wait_for("the container's end", || {
        stored(&pod.name)["status"]["containerStatuses"][0][state]["terminated"]["exitCode"]
            .as_i64()
    })
}

/// Deletes both, and calls each once, as a balancer would that hears 5 s late.
fn assert_serve_a_late_call(cluster: &Cluster, pods: &[Pod; 2]) {
    pods.iter().for_each(Pod::delete);
    sleep(Duration::from_secs(5));
    for pod in pods {
        assert_eq!(cluster.client.enter(|| http::get(pod.address(), "/")).unwrap().status, 200);
    }
}

#[test]
fn a_pod_keeps_its_time_to_stop_its_order_and_its_sleeps_purpose() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["gate.inject=true"]);
        let [trainer, poller, worker, webhook] = start_pairs(
            &cluster,
            [
                ("trainer", |name| stopping_with(name, "sleep 20")),
                ("poller", |name| stopping_with(name, "sleep 9").sleep(10)),
                ("worker", |name| {
                    stopping_with(name, "sleep 5; wget -q -O- http://127.0.0.1:8081/commit")
                        .sidecar(json!(["workload", "serve", "127.0.0.1:8081"]))
                        .container("ports", Value::Null)
                        .sleep(15)
                }),
                ("webhook", |name| web(name).sleep(10)),
            ],
        );
        let stops_cleanly = |pods: &[Pod; 2], said: &str| {
            let _open = pods.each_ref().map(|pod| {
                let mut stream = cluster.client.enter(|| http::connect(pod.address())).unwrap();
                stream.write_all(said.as_bytes()).map(|()| stream).unwrap()
            });
            pods.iter().for_each(Pod::delete);
            assert_eq!(pods.each_ref().map(|pod| exit_code(pod, "state")), [0, 0]);
        };
        for gated in ["trainer", "poller", "webhook"] {
            agent::await_status(gated, "gate", "listening");
        }
        assert_left_alone("worker", "hooks differ");
        side_by_side(&[
            &|| stops_cleanly(&trainer, "gossip\n"),
            &|| stops_cleanly(&poller, "GET /think/600 HTTP/1.1\r\n\r\n"),
            &|| stops_cleanly(&worker, ""),
            &|| assert_serve_a_late_call(&cluster, &webhook),
        ]);
        for (pod, unproved) in [("trainer", "unknown-protocol"), ("poller", "request")] {
            assert_eq!(agent::gate(pod)["unproved"][0], unproved);
        }
        assert!(agent::gate("webhook")["waitedMs"].as_u64() >= Some(10_000));
    });
}

/// Its liveness probe fails once `/dev/shm/sick` is there, and allows a restart 8 s.
fn ailing(name: &str, seconds_to_stop: u32) -> PodSpec {
    let mut probe = exec(&["sh", "-c", "! rm /dev/shm/sick"]);
    for (key, value) in
        [("periodSeconds", 1), ("failureThreshold", 1), ("terminationGracePeriodSeconds", 8)]
    {
        probe[key] = value.into();
    }
    stopping_with(name, &format!("sleep {seconds_to_stop}")).container("livenessProbe", probe)
}

#[test]
fn a_restart_or_a_lone_replicas_replacement_is_not_delayed() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["gate.inject=true"]);
        let stateful = |name: &str, pod: PodSpec| {
            cluster::create(&pod.controlled_by(
                "apps/v1",
                "StatefulSet",
                json!({"serviceName": name}),
            ));
            cluster.await_pod(name)
        };
        let control = stateful("db-control", web("db-control"));
        let [hung, by_hand] = start_pairs(
            &cluster,
            [("hung", |name| ailing(name, 5)), ("by-hand", |name| ailing(name, 3).gate(""))],
        );
        let restarts = || {
            let pods = [&hung[0], &hung[1], &by_hand[1]];
            pods[1..].iter().for_each(|pod| agent::await_status(&pod.name, "gate", "listening"));
            let _waiting = pods.map(|pod| {
                let mut stream = cluster.client.enter(|| http::connect(pod.address())).unwrap();
                http::send(&mut stream, "/think/600").unwrap();
                kubectl(&format!("exec {} -- touch /dev/shm/sick", pod.name));
                stream
            });
            assert_eq!(pods.map(|pod| exit_code(pod, "lastState")), [0; 3]);
            let outcomes = ["hung", "by-hand"].map(|pod| agent::gate(pod)["outcome"].clone());
            assert_eq!(outcomes, ["not-deleting", "slept"]);
        };
        let replacement = || {
            let labelled = stateful("db", web("db"));
            assert_eq!(hooks_and_grace(&stored("db-0")), hooks_and_grace(&stored(&control.name)));
            assert!(doctor("db-0").contains("its StatefulSet may start the next pod only"));
            let mut pooled = cluster.client.enter(|| http::connect(labelled.address())).unwrap();
            http::exchange(&mut pooled, "/").unwrap();
            labelled.delete();
            assert!(agent::drain("db-0")["gate"].is_null());
            stateful("asks", web("asks").labelled("enabled"));
            agent::await_status("asks-0", "gate", "listening");
        };
        side_by_side(&[&restarts, &replacement]);
    });
}

/// Has the API server send the pods with the label `meshed` through `tests/fixtures/injector.js`.
fn start_injector() -> std::process::Child {
    let server = debian::start("node /tmp/fixtures/injector.js");
    let certificate = sh(format!("base64 --wrap=0 {}/tmp/cert.pem", debian::ROOT));
    let webhook = json!({
        "name": "injector.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": "https://127.0.0.1:9443/", "caBundle": certificate},
        "objectSelector": {"matchLabels": {"meshed": "yes"}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
    });
    cluster::create(
        &json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration", "metadata": {"name": "injector"}, "webhooks": [webhook]}),
    );
    eventually("the webhook", || {
        !cluster::dry_run(&meshed("probe").0)["spec"]["containers"][1].is_null()
    });
    server
}

fn meshed(name: &str) -> PodSpec {
    web(name).sleep(10).set(&["metadata", "labels", "meshed"], "yes".into())
}

fn with_exporter(name: &str) -> PodSpec {
    with_pre_stop(web(name), exec(&["sh", "-c", "sleep 1; true"]))
        .sidecar(json!(["workload", "pause"]))
        .container("ports", Value::Null)
        .container("lifecycle", Value::Null)
}

/// kubectl, on a file with this pod.
fn kubectl_on(pod: &PodSpec, words: &str) -> Command {
    let path = format!("/run/{}.json", pod.0["metadata"]["name"].as_str().unwrap());
    fs::write(&path, pod.0.to_string()).unwrap();
    let mut command = cluster::tool("kubectl");
    command.args(words.split(' ')).args(["--filename", &path]);
    command
}

#[test]
fn a_pod_that_the_gate_cannot_serve_keeps_what_it_had() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["gate.inject=true"]);
        let injector = start_injector();
        let [mesh, serverless, _] = start_pairs(
            &cluster,
            [
                ("mesh", meshed),
                ("serverless", |name| {
                    let toleration =
                        json!([{"key": "virtual-kubelet.io/provider", "operator": "Exists"}]);
                    web(name).sleep(10).set(&["spec", "tolerations"], toleration)
                }),
                ("script", with_exporter),
            ],
        );
        // The first pass had replaced the sleep, so it is the second that has put it back.
        let said =
            printed(&kubectl_on(&meshed("seen"), "create --dry-run=server").output().unwrap());
        assert!(said.contains("replaces=sleep"), "{said}");
        for (name, reason) in
            [("mesh", "mesh sidecar"), ("serverless", "virtual node"), ("script", "hooks differ")]
        {
            assert_left_alone(name, reason);
        }
        let named = with_exporter("named")
            .set(&["metadata", "annotations", "cni-drain/gate-containers"], "sidecar".into());
        cluster.start_pods([named]);
        agent::await_status("named", "gate", "listening");
        assert_eq!(agent::sandbox("named").unwrap()["gateProblems"], json!([]));
        side_by_side(&[&|| assert_serve_a_late_call(&cluster, &mesh), &|| {
            assert_serve_a_late_call(&cluster, &serverless)
        }]);

        for (name, apply) in [("applied", "apply"), ("applied-by-server", "apply --server-side")] {
            for _ in 0..2 {
                succeed(&mut kubectl_on(&web(name).sleep(10), apply));
            }
        }
        // The control: one that was only created gets the gate, and then cannot be applied.
        let created = web("created").sleep(10);
        cluster::create(&created.0);
        shell::fail(&mut kubectl_on(&created, "apply"));
        shell::kill(injector);
    });
}

#[test]
fn a_label_that_does_nothing_is_named_by_both_doctors_and_the_advice() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        let [ended, _] = cluster.start_pods([web("ended"), web("running")]);
        drop(drain_tests::lab::dial(&cluster.client, ended.address()));
        ended.delete();
        agent::drain("ended");
        let says = |words| printed(&cluster::plugin(words).output().unwrap());
        assert!(!(says("doctor") + &says("report")).contains("label"));
        let assert_named = |by_doctors: &str, by_advice: &str| {
            for (text, words) in [
                (doctor("running"), by_doctors),
                (says("doctor"), by_doctors),
                (says("report"), by_advice),
            ] {
                assert!(text.contains(words), "{text}");
            }
        };
        kubectl("label namespace default cni-drain/gate=true");
        assert_named("is \"true\": expected enabled", "is \"true\", which means nothing");
        crate::shop::paste(&says("report"));
        assert_named("adds no wait and replaces no sleep", "as there is no policy");
    });
}
