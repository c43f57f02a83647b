//! Which of a terminating pod's connections count as failed requests.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use drain_tests::{
    agent::{self, Agent},
    exchanges::DECOY,
    filters, gate, http,
    lab::{self, FAMILIES, Family, Lab, Pod},
    shell::{eventually, succeed},
};
use serde_json::{Value, json};

use crate::on_node;

const GET: &str = "GET / HTTP/1.1\r\n\r\n";

/// Observed pods that are being deleted, and their agent.
fn terminating<const N: usize>(lab: &Lab, names: [&str; N], more: Value) -> ([Pod; N], Agent) {
    let pods = names.map(|name| {
        let pod = lab.pod_with(name, json!({"mode": "observe"}));
        let mut facts = json!({"addresses": FAMILIES.map(|family| pod.ip(family)), "kind": "Deployment", "workload": "web", "deletedAtMs": 1});
        facts.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        gate::declare_with(name, "", facts);
        pod
    });
    let agent = Agent::start();
    for pod in &pods {
        let cookie = agent::sandbox(&pod.name).unwrap()["netnsCookie"].clone();
        eventually("the program that counts refusals", || {
            let pins = drain_tests::shell::sh(format!("ls {}", agent::PIN_DIR));
            pins.contains(&format!("shield_link_{cookie}_"))
                || pod.netns.sh("tc filter show dev eth0 ingress").contains("drain_shield")
        });
    }
    (pods, agent)
}

/// The client speaks first, and then they take turns. Each turn is read and acknowledged.
fn converse(pod: &Pod, family: Family, turns: &[&str]) -> (TcpStream, TcpStream) {
    let (server, download) = pod.connect(family);
    let mut ends = [download.stream, server];
    for (turn, text) in turns.iter().enumerate() {
        ends[turn % 2].write_all(text.as_bytes()).unwrap();
        ends[1 - turn % 2].read_exact(&mut vec![0; text.len()]).unwrap();
    }
    eventually("acknowledgements", || {
        !pod.netns.sh("ss -tniH state established").contains("unacked")
    });
    let [client, server] = ends;
    (server, client)
}

fn failures(pod: &Pod) -> [u64; 2] {
    pod.del().finish();
    let drain = agent::drain(&pod.name);
    ["requestsCut", "connectionsRefused"].map(|key| drain[key].as_u64().unwrap())
}

#[test]
fn only_what_the_pod_leaves_unanswered_or_refuses_is_counted() {
    on_node(|lab| {
        let ([failing, clean], agent) =
            terminating(lab, ["failing", "clean"], json!({"hooks": [], "sidePorts": [9090]}));
        for family in FAMILIES {
            converse(&failing, family, &[GET]);
            converse(&failing, family, &[GET, DECOY, GET]);
            let (listener, address) = failing.listen(family);
            let mut never_accepted = lab::dial(&lab.client, address);
            http::send(&mut never_accepted, "/").unwrap();
            eventually("the request", || {
                failing.netns.sh("ss -tnH state established").starts_with(|c| c != '0')
            });
            drop(listener);
            lab.client.enter(|| TcpStream::connect(address)).unwrap_err();

            converse(&clean, family, &[]);
            converse(&clean, family, &[GET, DECOY]);
            let (mut server, _client) = converse(&clean, family, &[GET]);
            server.write_all(DECOY.as_bytes()).map(|()| drop(server)).unwrap();
            let (mut server, impatient) = converse(&clean, family, &[GET]);
            socket2::SockRef::from(&impatient)
                .set_linger(Some(std::time::Duration::ZERO))
                .map(|()| drop(impatient))
                .unwrap();
            server.read(&mut [0]).unwrap_err();
            // A scrape, and a probe from the node.
            lab.client.enter(|| TcpStream::connect((clean.ip(family), 9090))).unwrap_err();
            TcpStream::connect((clean.ip(family), 80)).unwrap_err();
        }
        let far = lab.client.enter(|| std::net::TcpListener::bind("192.0.2.2:0")).unwrap();
        let mut outbound = lab::dial(&clean.netns, far.local_addr().unwrap());
        let mut backend = far.accept().unwrap().0;
        backend
            .write_all(b"the last word")
            .and_then(|()| outbound.read_exact(&mut [0; 13]))
            .unwrap();
        drop(outbound);

        assert_eq!((failures(&failing), failures(&clean)), ([6, 2], [0, 0]));
        assert_eq!(agent::list(&["history", "default/failing"], "drains").len(), 1);
        assert!(succeed(&mut agent::command(&["history", "failing"])).contains("WORKLOAD"));
        let served = agent::get("/v1/terminations?pod=failing").unwrap().body;
        assert!(
            served.contains(r#""requestsCut":6"#)
                && !served.contains("clean")
                && !served.contains("192.0.2")
        );

        drop(agent);
        let _next = Agent::start();
        let labels = r#"{namespace="default",kind="Deployment",workload="web"}"#;
        let totals = ["terminations", "requests_cut"]
            .map(|name| agent::metric(&format!("workload_{name}_total{labels}")));
        assert_eq!(totals, [Some(2.0), Some(6.0)]);
    });
}

#[test]
fn with_the_gates_filters_an_unfinished_response_is_counted_too() {
    on_node(|lab| {
        let ([pod], _agent) = terminating(lab, ["web"], json!({}));
        filters::await_on(&pod.netns, "eth0");
        converse(&pod, Family::V4, &[GET, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"]);
        converse(&pod, Family::V4, &[GET, "HTTP/1.1 200 OK\r\n\r\nto the close"]);
        converse(&pod, Family::V4, &[GET, DECOY]);
        assert_eq!(failures(&pod), [1, 0]);
    });
}

#[test]
fn on_a_port_that_is_named_for_metrics_clients_are_counted_and_scrapers_are_not() {
    on_node(|lab| {
        let facts = json!({"sidePorts": [9090], "hasOtherPort": true});
        let (pods, _agent) = terminating(lab, ["pushed-to", "scraped"], facts);
        let requests =
            ["PUT /metrics/job/backup HTTP/1.1\r\n\r\n", "GET /metrics HTTP/1.1\r\n\r\n"];
        for ((pod, request), expected) in pods.iter().zip(requests).zip([[1, 1], [0, 0]]) {
            filters::await_on(&pod.netns, "eth0");
            let listener = pod.netns.enter(|| std::net::TcpListener::bind("0.0.0.0:9090")).unwrap();
            let address = (pod.ip(Family::V4), 9090).into();
            let mut client = lab::dial(&lab.client, address);
            crate::connections::say(&mut client, &mut listener.accept().unwrap().0, request);
            drop(listener);
            lab.client.enter(|| TcpStream::connect(address)).unwrap_err();
            assert_eq!(failures(pod), expected);
        }
    });
}
