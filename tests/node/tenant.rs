//! What one pod cannot make cni-drain do to another. SECURITY.md names these tests.

use std::{fs, io::Write, net::TcpStream};

use drain_tests::{
    agent::{self, Agent},
    filters,
    gate::{self, ENDLESS, Hook},
    http,
    lab::{self, Family},
    shell::{eventually, project},
    traffic::{BODY, End, Received},
};
use serde_json::json;

use crate::{
    on_node,
    rewrite::{connect, is_told, start_hook},
    with_agent, with_gates,
};

#[test]
fn a_pod_that_takes_a_neighbours_address_does_not_get_its_traffic_changed() {
    on_node(|lab| {
        // The agent reaches the second pod last, when its claim would win.
        let [victim, thief] = ["a-victim", "b-thief"].map(|name| lab.pod(name));
        thief
            .netns
            .sh(format!("ip link set lo up; ip address add {} dev lo", victim.ip(Family::V4)));
        for pod in [&victim, &thief] {
            gate::declare_with(&pod.name, ENDLESS, json!({"addresses": [pod.ip(Family::V4)]}));
        }
        let _agent = Agent::start();
        filters::await_on(&thief.netns, "eth0");
        agent::await_status("b-thief", "gate", "listening");

        let mut victims = connect(&victim, Family::V4);
        let port = victims.0.local_addr().unwrap().port();
        let _same_port =
            thief.netns.enter(|| std::net::TcpListener::bind(("0.0.0.0", port))).unwrap();
        let _hook = start_hook(&thief, &mut connect(&thief, Family::V4));
        assert!(!is_told(&mut victims));
    });
}

#[test]
fn a_pods_resets_reach_no_other_pods_connection_from_the_same_ports() {
    with_agent(|lab, _| {
        let (leaving, staying) =
            (lab.pod_with("leaving", json!({"deadline": "100ms"})), lab.pod("staying"));
        let [cut, kept] = [&leaving, &staying].map(|pod| {
            let listener = pod.netns.enter(|| std::net::TcpListener::bind("0.0.0.0:80")).unwrap();
            socket2::SockRef::from(&listener).set_send_buffer_size(1 << 20).unwrap();
            lab.client.sh("echo 40000 40000 >/proc/sys/net/ipv4/ip_local_port_range");
            let client = lab::dial(&lab.client, (pod.ip(Family::V4), 80).into());
            (listener.accept().unwrap().0, pod.download_on(client))
        });
        assert_eq!(cut.1.stream.local_addr().unwrap(), kept.1.stream.local_addr().unwrap());
        assert_eq!(leaving.del().finish().number("flowsReset"), 1);
        assert_eq!(cut.1.read().end, End::Reset);
        let (mut server, download) = kept;
        std::thread::spawn(move || server.write_all(&BODY).unwrap());
        assert_eq!(download.read(), Received::WHOLE);
    });
}

#[test]
fn a_call_from_inside_a_pod_ends_no_hook_and_needs_the_pods_consent() {
    on_node(|lab| {
        gate::declare_with("consents", ENDLESS, json!({"innerHook": {"query": "sleep=0"}}));
        // Without consent it is taken for a proxy's, and gets the sleep of the hook that it names.
        gate::declare_with(
            "plain",
            "",
            json!({"hooks": [{"query": ENDLESS}, {"query": "sleep=0"}]}),
        );
        let _agent = Agent::start();
        for (name, path, gates) in
            [("consents", "/cni-drain?min=1h", 1), ("plain", "/cni-drain?sleep=0", 0)]
        {
            let pod = lab.gated_pod(name);
            pod.netns.sh("ip link set lo up");
            let hook = Hook::start(&pod);
            let answer = pod.netns.enter(|| http::get(([127, 0, 0, 1], gate::PORT).into(), path));
            assert_eq!(answer.unwrap().status, 200);
            eventually("its record", || agent::list(&["history", name], "gates").len() == gates);
            assert!(!hook.is_over());
            assert_eq!(hook.release()["outcome"], "released");
        }
    });
}

#[test]
fn a_pod_reaches_neither_the_agents_routes_nor_its_records() {
    with_gates(&[("web", "")], |lab, _agent| {
        let pod = lab.gated_pod("web");
        pod.netns.sh("ip link set lo up");
        pod.netns.enter(|| TcpStream::connect("10.244.0.1:9754")).unwrap_err();
        let through_gate =
            pod.netns.enter(|| http::get(([127, 0, 0, 1], gate::PORT).into(), "/v1/node"));
        assert_eq!(through_gate.unwrap().body, "");
    });
}

#[test]
fn each_test_that_the_threat_model_names_exists() {
    let page = fs::read_to_string(project("SECURITY.md")).unwrap();
    let rows =
        Vec::from_iter(page.lines().filter(|line| line.starts_with("| ") && line.contains("::")));
    assert!(rows.len() >= 10);
    for test in rows.iter().flat_map(|row| row.split('`')).filter(|word| word.contains("::")) {
        let (file, name) = test.split_once("::").unwrap();
        let source = fs::read_to_string(project("tests").join(file).with_extension("rs")).unwrap();
        assert!(source.contains(&format!("fn {name}")), "{test}");
    }
}
