//! Scrapes and health checks are known by their bytes. A port's name is only a hint.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::atomic::Ordering,
    thread::sleep,
    time::Duration,
};

use drain_tests::{
    agent::Agent,
    exchanges::DECOY,
    gate::{self, Hook},
    lab::{self, FAMILIES, Family, Pod},
    load,
};
use serde_json::json;

use crate::{
    connections::{AT_ONCE, GET, say, unproved},
    on_node,
};

fn listen(pod: &Pod, port: u16) -> TcpListener {
    pod.netns.enter(|| TcpListener::bind(("::", port))).unwrap()
}

/// The pod's end and the client's.
fn ask(pod: &Pod, family: Family, listener: &TcpListener, request: &str) -> (TcpStream, TcpStream) {
    let mut client =
        lab::dial(pod.client(), (pod.ip(family), listener.local_addr().unwrap().port()).into());
    let (mut server, _) = listener.accept().unwrap();
    say(&mut client, &mut server, request);
    (server, client)
}

#[test]
fn frequent_monitoring_holds_nothing_and_the_same_traffic_from_a_client_does() {
    let cases = [
        ("path", "GET /actuator/prometheus HTTP/1.1\r\n\r\n", true),
        ("own-path", "GET /stats/all?format=text HTTP/1.1\r\n\r\n", true),
        ("agent", "GET / HTTP/1.1\r\nUser-Agent: ELB-HealthChecker/2.0\r\n\r\n", true),
        ("push", "PUT /metrics HTTP/1.1\r\nUser-Agent: Prometheus/3.1.0\r\n\r\n", false),
    ];
    on_node(|lab| {
        for (name, ..) in cases {
            gate::declare_with(name, "sleep=5", json!({"scrapePath": "/stats/all"}));
        }
        let _agent = Agent::start();
        for ((name, request, is_monitoring), family) in
            cases.into_iter().zip(FAMILIES.into_iter().cycle())
        {
            let pod = lab.gated_pod(name);
            let listener = listen(&pod, 8080);
            // One that is never answered, and then a new connection each time.
            let _running = is_monitoring.then(|| ask(&pod, family, &listener, request));
            let repeat = |is_over: &std::sync::atomic::AtomicBool| {
                let mut was_changed = false;
                while !is_over.load(Ordering::Relaxed) {
                    let (mut server, mut client) = ask(&pod, family, &listener, request);
                    let mut response = [0; DECOY.len()];
                    server
                        .write_all(DECOY.as_bytes())
                        .and_then(|()| client.read_exact(&mut response))
                        .unwrap();
                    was_changed |= response != DECOY.as_bytes();
                    drop((client, server));
                    sleep(Duration::from_millis(100));
                }
                was_changed
            };
            let (gate, changed) = load::beside(1, repeat, || Hook::call(&pod).gate());
            // The client's gate ends as `busy`, or as `deadline` if a request is running just then.
            let outcomes: &[_] = if is_monitoring { &["drained"] } else { &["busy", "deadline"] };
            assert!(outcomes.iter().any(|outcome| gate["outcome"] == *outcome), "{gate}");
            let is_held = gate["unproved"].as_array().unwrap().contains(&json!("arrivals"));
            assert_eq!([is_held, changed[0]], [!is_monitoring; 2], "{gate}");
        }
    });
}

#[test]
fn a_name_decides_only_for_what_cannot_be_read_and_only_if_another_port_is_served() {
    on_node(|lab| {
        gate::declare_with("web", AT_ONCE, json!({"sidePorts": [9090], "scrapedPort": 9091}));
        let _agent = Agent::start();
        let pod = lab.gated_pod("web");
        let hinted = [9090, 9091].map(|port| listen(&pod, port));
        let _tls =
            hinted.each_ref().map(|listener| ask(&pod, Family::V4, listener, "\x16\x03\x01"));
        assert_eq!(unproved(&pod), ["unknown-protocol"]);
        let _main = listen(&pod, 8080);
        assert_eq!(unproved(&pod), [""; 0]);
        let _client = ask(&pod, Family::V6, &hinted[0], GET);
        assert_eq!(unproved(&pod), ["request", "unknown-protocol"]);
    });
}
