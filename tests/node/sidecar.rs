//! Pods behind a sidecar, which takes every connection and passes it on from inside the pod.

use std::{
    io::Write,
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use drain_tests::{
    agent::{self, Agent},
    exchanges::DECOY,
    gate::{self, ENDLESS, Hook, PORT},
    http,
    lab::{self, Family, Pod},
    mesh::{ISTIO_HOOK, Mesh},
    shell::eventually,
};
use serde_json::json;

use crate::{
    connections::{GET, say},
    on_node, rewrite, with_gates,
};

const SLEEP: Duration = Duration::from_secs(3);

fn at(pod: &Pod, port: u16) -> SocketAddr {
    (pod.ip(Family::V4), port).into()
}

#[test]
fn a_hook_that_it_passes_on_is_a_sleep() {
    on_node(|lab| {
        let cases = [
            ("linkerd", Mesh::Linkerd, (PORT, "/cni-drain"), "Linkerd"),
            ("istio", Mesh::IstioSidecar, (PORT, "/cni-drain"), "Istio's sidecar"),
            ("rewritten", Mesh::IstioSidecar, ISTIO_HOOK, "Istio's sidecar"),
        ];
        cases.iter().for_each(|(name, ..)| gate::declare(name, "sleep=3"));
        let _agent = Agent::start();
        for (name, mesh, (port, path), mesh_name) in cases {
            let pod = lab.gated_pod(name);
            let _proxy = mesh.enrol(&pod.netns, pod.ip(Family::V4), &[]);
            assert!(agent::finding(&[name], "path").contains("proxied: "));
            assert!(agent::finding(&[name], "mesh").contains(mesh_name));
            let (is_answered, waited) = Hook::call_at(&pod, at(&pod, port), path).join();
            assert!(is_answered && waited >= SLEEP, "{name}: {waited:?}");
            let gate = agent::gate(name);
            assert_eq!((&gate["outcome"], &gate["route"]), (&json!("slept"), &json!("proxied")));
        }
    });
}

#[test]
fn a_stranger_who_is_kept_waiting_changes_no_response_and_ends_no_hook() {
    on_node(|lab| {
        gate::declare_with("running", "sleep=3", json!({"isTerminating": false}));
        gate::declare("ending", &format!("replaces=sleep&sleep=3&timeout=50m&{ENDLESS}"));
        let _agent = Agent::start();
        let running = lab.gated_pod("running");
        let mut pair = rewrite::connect(&running, Family::V4);
        let call = lab.client.enter(|| Hook::call(&running));
        eventually("the answer", || {
            assert!(!rewrite::is_told(&mut pair));
            call.is_over()
        });
        assert!(call.join().1 >= SLEEP);

        let ending = lab.gated_pod("ending");
        let hook = Hook::start(&ending);
        let stranger = lab.client.enter(|| http::connect(at(&ending, PORT)));
        stranger.and_then(|mut stream| http::send(&mut stream, "/cni-drain")).unwrap();
        eventually("the stranger to be gone", || ending.netns.sh("ss -tH").lines().count() == 1);
        assert_eq!(hook.release()["outcome"], "released");
        assert_eq!(agent::list(&["history"], "gates").len(), 1);
    });
}

/// The app's end of a connection on which a request is running, and the client's.
fn request(pod: &Pod, app: &TcpListener, port: u16) -> (TcpStream, TcpStream) {
    let mut client = lab::dial(pod.client(), at(pod, port));
    client.write_all(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
    let mut server = app.accept().unwrap().0;
    http::read_head(&mut server).map(|_| (server, client)).unwrap()
}

#[test]
fn ports_leaves_out_nothing_that_a_sidecar_may_pass_on() {
    let names = ["linkerd", "istio"];
    with_gates(&names.map(|name| (name, "ports=8080&sleep=3&quiet=0")), |lab, _agent| {
        for (name, mesh) in names.into_iter().zip([Mesh::Linkerd, Mesh::IstioSidecar]) {
            let pod = lab.gated_pod(name);
            let _proxy = mesh.enrol(&pod.netns, pod.ip(Family::V4), &[PORT]);
            assert!(agent::finding(&[name], "path").starts_with("ok"));
            let app = pod.netns.enter(|| TcpListener::bind("0.0.0.0:8080")).unwrap();
            let _running = request(&pod, &app, 8080);
            let gate = Hook::call(&pod).gate();
            assert_eq!(
                (&gate["outcome"], &gate["forwardedPorts"]),
                (&json!("slept"), &json!([8080]))
            );
        }
    });
}

/// The proxy is of no mesh, and has no connection to the app when the hook comes.
#[test]
fn nor_what_any_other_proxy_in_the_pod_may() {
    let names = ["control", "proxied"];
    with_gates(&names.map(|name| (name, "ports=8080&sleep=0&timeout=0&quiet=0")), |lab, _agent| {
        let unproved = names.map(|name| {
            let pod = lab.gated_pod(name);
            pod.netns.sh("ip link set lo up");
            let app = pod.netns.enter(|| TcpListener::bind("0.0.0.0:8080")).unwrap();
            if name == "proxied" {
                let hop = pod.netns.enter(|| TcpStream::connect("127.0.0.1:8080"));
                drop((hop.unwrap(), app.accept().unwrap()));
                eventually("the hop to end", || pod.netns.sh("ss -tH").is_empty());
            }
            let (mut proxy, mut client) = rewrite::connect(&pod, Family::V4);
            say(&mut client, &mut proxy, GET);
            Hook::call(&pod).gate()["unproved"].clone()
        });
        assert_eq!(unproved, [json!([]), json!(["request"])]);
    });
}

#[test]
fn kubelets_probes_do_not_count_under_a_redirect() {
    with_gates(&[("web", "sleep=0&timeout=0&quiet=0")], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let _proxy = Mesh::Linkerd.enrol(&pod.netns, pod.ip(Family::V4), &[PORT]);
        let app = pod.netns.enter(|| TcpListener::bind("0.0.0.0:8080")).unwrap();
        let mut probe = http::connect(at(&pod, 8080)).unwrap();
        http::send(&mut probe, "/").unwrap();
        let mut server = app.accept().unwrap().0;
        server.write_all(DECOY.as_bytes()).unwrap();
        assert_eq!(Hook::call(&pod).gate()["busyConnections"], 0);
        let _control = request(&pod, &app, 8080);
        assert_eq!(Hook::call(&pod).gate()["busyConnections"], 1);
    });
}
