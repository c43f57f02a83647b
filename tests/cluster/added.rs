//! The wait that the label adds to a pod with no hook. The control is the same pod with the label `off`.

use std::{
    net::SocketAddr,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use drain_tests::{
    agent,
    clients::{Client, failures_during},
    cluster::{self, Balancer, Cluster, NODE_IP, PodSpec, kubectl},
    debian, http, isolated,
    load::Load,
    shell::eventually,
};
use serde_json::{Value, json};

use crate::{
    injection::{doctor, label, web},
    side_by_side,
};

/// Each client always has a request running.
const BUSY: Load =
    Load { clients: 3, interval: Duration::ZERO, path: "/think/0.2", keeps_alive: true };

fn every(seconds: u64) -> Load {
    Load { clients: 1, interval: Duration::from_secs(seconds), path: "/", keeps_alive: false }
}

fn start() -> Cluster {
    let cluster = Cluster::with_chart(&["gate.inject=true"]);
    cluster::allow_privileged_pods();
    label("enabled");
    cluster
}

/// Gives the control's result first. `play` also gets a number, by which the two can differ.
fn against_no_label<T: Send>(pod: PodSpec, play: impl Fn(PodSpec, u16) -> T + Sync) -> [T; 2] {
    let control = pod.clone().named(&format!("{}-control", pod.name())).labelled("off");
    thread::scope(|scope| {
        let control = scope.spawn(|| play(control, 0));
        let labelled = play(pod, 1);
        [control.join().unwrap(), labelled]
    })
}

/// Rolls it while `load` runs. That gives the failures, and this gives them with the old pod's gate.
fn roll(
    cluster: &Cluster,
    (pod, port): (PodSpec, u16),
    load: impl Fn(SocketAddr, &dyn Fn()) -> usize,
) -> (usize, Value) {
    let app = pod.name().to_owned();
    let address = cluster::deploy(pod, 1, port);
    let old = cluster.await_pod(&app).name;
    let failures = load(address, &|| println!("{app}: gone after {:.1} s", cluster::roll(&app)));
    println!("{app}: {failures} failed");
    (failures, gate_of(&old))
}

/// Null for a pod that had none.
fn gate_of(pod: &str) -> Value {
    if agent::drain(pod)["gate"].is_null() { Value::Null } else { agent::gate(pod) }
}

#[test]
fn it_does_not_wait_for_clients_that_it_cannot_move_or_only_expects() {
    isolated(|| {
        let cluster = start();
        let unmovable = |name, server: &str, client: &str, port: u16| {
            let pod = PodSpec::new(name, "workload").debian(server).tcp_probe();
            let [(without, _), (with, gate)] = against_no_label(pod, |pod, number| {
                roll(&cluster, (pod, port + number), |address, roll| {
                    let words = format!("{client} {NODE_IP} {}", address.port());
                    failures_during([cluster.client.enter(|| Client::start(name, &words))], roll)
                        .len()
                })
            });
            assert!(with <= without && gate["outcome"] == "no-gain", "{gate}");
        };
        let sparse = || {
            let [(without, _), (with, gate)] = against_no_label(web("sparse"), |pod, number| {
                let app = pod.name().to_owned();
                roll(&cluster, (pod, 30084 + number), |address, roll| {
                    // Through the Service it would share the busy clients' address.
                    let old = cluster.await_pod(&app).address();
                    let call = || cluster.client.enter(|| http::get(old, "/")).unwrap();
                    let after_two_calls = || {
                        call();
                        sleep(Duration::from_secs(5));
                        call();
                        roll();
                    };
                    BUSY.during(&cluster.client, address, after_two_calls).1.failed
                })
            });
            assert!(without > 0 && with == 0 && gate["outcome"] == "no-gain", "{gate}");
        };
        side_by_side(&[
            &|| {
                let server = "node /tmp/fixtures/shop-server.js http 8080";
                unmovable(
                    "websocket",
                    server,
                    "node /tmp/fixtures/shop-client.js websocket",
                    30080,
                );
            },
            &|| {
                let server = &debian::redis(cluster::HTTP_PORT);
                unmovable("redis", server, "python3 /tmp/fixtures/redis_peer.py count", 30082);
            },
            &sparse,
        ]);
    });
}

#[test]
fn it_does_not_keep_a_pod_whose_replacement_waits() {
    isolated(|| {
        let cluster = start();
        let recreated = || {
            let [_, gate] = against_no_label(web("lone"), |pod, number| {
                let app = pod.name().to_owned();
                let address = cluster::deploy(pod, 1, 30080 + number);
                let strategy = json!({"type": "Recreate", "rollingUpdate": null});
                cluster::patch(
                    &format!("deployment {app}"),
                    &json!({"spec": {"strategy": strategy}}),
                );
                let old = cluster.await_pod(&app).name;
                BUSY.during(&cluster.client, address, || {
                    let began = Instant::now();
                    cluster::roll(&app);
                    cluster.await_pod(&app);
                    println!("{app}: no ready endpoint for {:.1?}", began.elapsed());
                });
                gate_of(&old)
            });
            assert!(
                gate["outcome"] == "no-gain" && gate["unproved"][0] == "replacement-waits",
                "{gate}"
            );
        };
        let operated = || {
            let owner = json!({"apiVersion": "postgresql.cnpg.io/v1", "kind": "Cluster", "name": "db", "uid": "1"});
            let owned = |name| web(name).set(&["metadata", "ownerReferences"], json!([owner]));
            let pods = cluster.start_pods([owned("db"), owned("asks").labelled("enabled")]);
            assert!(doctor("db").contains("its Cluster may start the next pod only"));
            agent::await_status("asks", "gate", "listening");
            pods.iter().for_each(cluster::Pod::delete);
            assert_eq!(["db", "asks"].map(|pod| gate_of(pod).is_null()), [true, false]);
        };
        side_by_side(&[&recreated, &operated]);
    });
}

#[test]
fn it_outlasts_a_balancer_that_hears_after_the_default_sleep() {
    const CONDITION: &str = "target-health.elbv2.k8s.aws/web";

    isolated(|| {
        let cluster = start();
        let [spare] = cluster.start_pods([web("spare")]);
        let late = |pod: PodSpec, load: Load, lag| {
            let [without, with] = against_no_label(pod, |pod, _| {
                let name = pod.name().to_owned();
                cluster::create(&pod.0);
                let conditions =
                    json!({"status": {"conditions": [{"type": CONDITION, "status": "True"}]}});
                kubectl(&format!("patch pod {name} --subresource=status --patch={conditions}"));
                let pod = cluster.await_pod(&name);
                let balancer = Balancer::new(&cluster.client, pod.address());
                let delete = || {
                    sleep(load.interval * 2);
                    pod.delete();
                    sleep(Duration::from_secs(lag));
                    balancer.route(spare.address());
                    eventually("the pod to go", || cluster::pods_of(&name).is_empty());
                };
                load.during(&cluster.client, balancer.address, delete).1
            });
            println!("{lag} s late: {without:?} with no label, and {with:?} with it");
            assert!(without.failed > 0 && with.failed == 0);
        };
        let pod = |name| web(name).readiness_probe();
        let with_min = ["metadata", "annotations", "cni-drain/gate-parameters"];
        side_by_side(&[
            &|| late(pod("min").set(&with_min, "min=26s".into()), every(1), 22),
            &|| {
                let gates = json!([{"conditionType": CONDITION}]);
                late(pod("cloud").set(&["spec", "readinessGates"], gates), every(3), 35);
            },
        ]);
    });
}
