//! A real kubelet's hooks and probes, through stand-ins for meshes.

use std::{sync::Mutex, time::Duration};

use drain_tests::{
    agent,
    cluster::{self, Cluster, Pod, PodSpec},
    filters, http, isolated, load,
    mesh::{ISTIO_HOOK, Mesh, Proxy},
    shell::eventually,
};
use serde_json::json;

use crate::{finding, side_by_side};

fn server(name: &str) -> PodSpec {
    PodSpec::new(name, "workload")
}

/// As Istio's webhook leaves a pod that had our hook.
fn rewritten(name: &str) -> PodSpec {
    let (port, path) = ISTIO_HOOK;
    let original =
        json!({path: {"httpGet": {"path": "/cni-drain?sleep=8", "port": 9755, "scheme": "HTTP"}}});
    server(name)
        .container("lifecycle", json!({"preStop": {"httpGet": {"path": path, "port": port}}}))
        .container(
            "env",
            json!([{"name": "ISTIO_KUBE_APP_PROBERS", "value": original.to_string()}]),
        )
}

fn enrol(cluster: &Cluster, mesh: Mesh, spec: PodSpec, excluded: &[u16]) -> (Pod, Proxy) {
    let has_gate = !spec.0["spec"]["containers"][0]["lifecycle"]["preStop"]["httpGet"].is_null();
    let [pod] = cluster.start_pods([spec]);
    has_gate.then(|| agent::await_status(&pod.name, "gate", "listening"));
    let proxy = mesh.enrol(&pod.netns(), pod.ip.into(), excluded);
    (pod, proxy)
}

/// Deletes the pod while a request runs, and gives that request's status. The client stays connected.
fn status_through_a_deletion(cluster: &Cluster, pod: &Pod) -> u16 {
    let mut stream = cluster.client.enter(|| http::connect(pod.address())).unwrap();
    http::send(&mut stream, "/think/6").unwrap();
    pod.delete();
    let status = http::receive(&mut stream).map_or(0, |response| response.status);
    pod.await_gone();
    status
}

#[test]
fn behind_a_sidecar_the_gate_is_no_worse_than_the_sleep() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        let assert_saved = |mesh, spec, excluded: &[u16], path: &str, event: &str| {
            let (pod, _proxy) = enrol(&cluster, mesh, spec, excluded);
            assert!(finding(&pod.name, "path").contains(path));
            assert_eq!(status_through_a_deletion(&cluster, &pod), 200);
            assert!(cluster::event(&pod.name, "GateSlept").contains(event));
            // The stand-in is no container, so DEL may wait a moment for its connections.
            let mut reasons = cluster::event_reasons(&pod.name);
            reasons.retain(|reason| reason != "Drained");
            assert_eq!(reasons, ["GateSlept"]);
        };
        side_by_side(&[
            &|| {
                let (pod, _proxy) = enrol(&cluster, Mesh::Linkerd, server("no-hook"), &[]);
                assert_ne!(status_through_a_deletion(&cluster, &pod), 200);
            },
            &|| {
                assert_saved(
                    Mesh::Linkerd,
                    server("linkerd").gate("?sleep=8"),
                    &[],
                    "proxied",
                    "through a proxy",
                )
            },
            &|| {
                assert_saved(
                    Mesh::IstioSidecar,
                    rewritten("istio"),
                    &[],
                    "proxied",
                    "through a proxy",
                )
            },
            &|| {
                let spec = server("ports").gate("?sleep=10&ports=8080");
                assert_saved(Mesh::IstioSidecar, spec, &[9755], "reached", "all ports counted");
            },
            &|| {
                let spec = server("probed").gate("?sleep=25").readiness_probe();
                let (pod, _proxy) = enrol(&cluster, Mesh::Linkerd, spec, &[9755]);
                eventually("a probe through the proxy", || {
                    pod.netns().sh("ss -tanH").contains(&format!("{}:4143 ", pod.ip))
                });
                pod.delete();
                assert_eq!(agent::gate("probed")["outcome"], "drained");
            },
        ]);
    });
}

/// Five keep-alive clients, whose new connections go to another pod once this one is deleted.
fn failures_in_ambient(cluster: &Cluster, spec: PodSpec, other: &Pod) -> usize {
    let spec =
        spec.set(&["metadata", "annotations"], json!({"ambient.istio.io/redirection": "enabled"}));
    let (pod, _proxy) = enrol(cluster, Mesh::IstioAmbient, spec.readiness_probe(), &[]);
    (pod.name == "gate").then(|| filters::await_on(&pod.netns(), "lo"));
    let target = Mutex::new(pod.address());
    let client =
        |is_over: &_| cluster.client.enter(|| LOAD.client(|| *target.lock().unwrap(), is_over));
    let ((), tallies) = load::beside(LOAD.clients, client, || {
        eventually("the clients", || {
            pod.netns().sh("ss -tH sport 15006").lines().count() == LOAD.clients
        });
        *target.lock().unwrap() = other.address();
        pod.delete();
        pod.await_gone();
    });
    tallies.iter().map(|tally| tally.failed).sum()
}

const LOAD: load::Load = load::Load {
    clients: 5,
    interval: Duration::from_millis(500),
    path: "/think/0.5",
    keeps_alive: true,
};

#[test]
fn in_ambient_mode_clients_are_moved_and_failures_are_counted_once() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        let [other] = cluster.start_pods([server("other")]);
        side_by_side(&[
            &|| {
                assert_eq!(failures_in_ambient(&cluster, server("sleep").sleep(3), &other), 5);
                assert!((1..=5).contains(&agent::drain("sleep")["requestsCut"].as_u64().unwrap()));
            },
            &|| {
                assert_eq!(failures_in_ambient(&cluster, server("gate").gate(""), &other), 0);
                let gate = agent::gate("gate");
                assert_eq!(
                    (&gate["outcome"], &gate["connectionsMoved"]),
                    (&json!("drained"), &json!(5))
                );
            },
        ]);
    });
}
