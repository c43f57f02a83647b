//! Which of a terminating pod's connections count as failed requests.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream, UdpSocket},
    os::fd::OwnedFd,
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use drain_api::time::unix_millis;
use drain_tests::{
    agent::{self, Agent},
    exchanges::DECOY,
    filters, gate, http,
    lab::{self, FAMILIES, Family, Lab, Pod},
    shell::{eventually, kill, succeed},
};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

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
    pods.iter().for_each(|pod| filters::await_refusals(&pod.netns, "eth0"));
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

/// Cut requests, refused connections whether in doubt or not, and cut connections.
fn failures(pod: &Pod) -> [u64; 3] {
    pod.del().finish();
    let drain = agent::drain(&pod.name);
    let count = |key: &str| drain[key].as_u64().unwrap();
    [
        count("requestsCut"),
        count("connectionsRefused") + count("refusalsInDoubt"),
        count("connectionsCut"),
    ]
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
                .set_linger(Some(Duration::ZERO))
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

        assert_eq!((failures(&failing), &failures(&clean)[..2]), ([6, 2, 0], &[0, 0][..]));
        assert_eq!(agent::drain("failing")["refusalsInDoubt"], 2);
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
        assert_eq!(failures(&pod)[..2], [1, 0]);
    });
}

#[test]
fn on_a_port_that_is_named_for_metrics_clients_are_counted_and_scrapers_are_not() {
    on_node(|lab| {
        let facts = json!({"sidePorts": [9090], "hasOtherPort": true});
        let (pods, _agent) = terminating(lab, ["pushed-to", "scraped"], facts);
        let requests =
            ["PUT /metrics/job/backup HTTP/1.1\r\n\r\n", "GET /metrics HTTP/1.1\r\n\r\n"];
        for ((pod, request), expected) in pods.iter().zip(requests).zip([[1, 1, 0], [0; 3]]) {
            filters::await_on(&pod.netns, "eth0");
            let listener = pod.netns.enter(|| std::net::TcpListener::bind("0.0.0.0:9090")).unwrap();
            let address = (pod.ip(Family::V4), 9090).into();
            let mut client = lab::dial(&lab.client, address);
            crate::connections::say(&mut client, &mut listener.accept().unwrap().0, request);
            drop(listener);
            lab.client.enter(|| TcpStream::connect(address)).unwrap_err();
            assert_eq!(failures(pod), expected);
            assert_eq!(agent::drain(&pod.name)["refusalsInDoubt"], 0);
        }
    });
}

#[test]
fn a_connection_is_refused_only_if_the_pod_says_so() {
    on_node(|lab| {
        let ([reused, redirected, closed], _agent) =
            terminating(&lab.with_mesh(), ["reused", "redirected", "closed"], json!({"hooks": []}));
        for family in FAMILIES {
            redirected.connect_many(family, 10);

            // The pod closes first, so each later SYN finds its tuple in TIME_WAIT.
            let (listener, _) = reused.listen(family);
            let address = SocketAddr::new(reused.ip(family), listener.local_addr().unwrap().port());
            for _ in 0..10 {
                let domain = Domain::for_address(address);
                let socket = lab.client.enter(|| Socket::new(domain, Type::STREAM, None)).unwrap();
                let any = if address.is_ipv4() { "0.0.0.0:4000" } else { "[::]:4000" };
                socket.set_only_v6(true).ok();
                eventually("the port", || {
                    socket.bind(&any.parse::<SocketAddr>().unwrap().into()).is_ok()
                });
                socket.connect(&address.into()).unwrap();
                drop(listener.accept().unwrap());
                assert_eq!((&socket).read(&mut [0]).unwrap(), 0);
            }

            let (_, through_redirect) = closed.listen(family);
            lab.client.enter(|| TcpStream::connect(through_redirect)).unwrap_err();
            // The second is where a late reply to the pod's own query would go.
            for port in [53, 40_000] {
                let socket = lab.client.enter(|| UdpSocket::bind("[::]:0")).unwrap();
                socket.connect((closed.ip(family), port)).and_then(|()| socket.send(b"?")).unwrap();
                socket.recv(&mut [0]).unwrap_err();
            }
        }
        assert_eq!([&reused, &redirected, &closed].map(failures), [[0; 3], [0; 3], [0, 4, 0]]);
    });
}

#[test]
fn a_connection_that_cannot_be_read_is_cut_unless_it_ends_in_a_goodbye() {
    const UPGRADE: &str = "HTTP/1.1 101 Switching Protocols\r\n\r\n";

    on_node(|lab| {
        let names = ["goodbye", "dropped", "killed"];
        let ([goodbye, dropped, killed], _agent) = terminating(lab, names, json!({"hooks": []}));
        for _ in 0..8 {
            let (mut server, mut client) = converse(&goodbye, Family::V4, &[GET, UPGRADE]);
            crate::connections::say(&mut client, &mut server, "farewell, friend");
            drop(server);

            let (mut server, mut client) = converse(&killed, Family::V4, &[GET, UPGRADE]);
            let copy = Stdio::from(OwnedFd::from(server.try_clone().unwrap()));
            let process = Command::new("sleep").arg("60").stdin(copy).spawn().unwrap();
            crate::connections::say(&mut client, &mut server, "farewell, friend");
            drop(server);
            kill(process);
        }
        let open =
            [(); 8].map(|()| converse(&dropped, Family::V4, &[GET, UPGRADE, "hello there", "hi"]));
        // For longer than any goodbye takes.
        sleep(Duration::from_millis(300));
        drop(open);

        // On a busy machine a goodbye can be too slow to pass for one.
        assert!(matches!(failures(&goodbye), [0, 0, ..4]));
        assert_eq!([&dropped, &killed].map(failures), [[0, 0, 8]; 2]);
        assert_eq!(agent::drain("killed")["cutProtocols"], json!(["other"]));
    });
}

#[test]
fn a_followed_pod_has_exact_counts_and_no_gate() {
    const HALF: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n";
    const SCRAPE: &str = "GET /metrics HTTP/1.1\r\n\r\n";

    on_node(|lab| {
        let ([pod, scraped], _agent) =
            terminating(lab, ["web", "scraped"], json!({"hooks": [], "follow": true}));
        [&pod, &scraped].iter().for_each(|pod| filters::await_on(&pod.netns, "eth0"));
        converse(&pod, Family::V4, &[GET, HALF]);
        let (mut server, mut client) = converse(&pod, Family::V4, &[GET]);
        let mut response = vec![0; DECOY.len()];
        server.write_all(DECOY.as_bytes()).and_then(|()| client.read_exact(&mut response)).unwrap();
        assert_eq!(response, DECOY.as_bytes());
        drop(server);
        assert_eq!(agent::sandbox("web").unwrap()["gate"], "none");
        assert_eq!(pod.netns.sh("ss -tlnH"), "");
        assert_eq!(failures(&pod), [1, 0, 0]);
        assert_eq!(agent::drain("web")["cutProtocols"], json!(["stream"]));

        let (listener, address) = scraped.listen(Family::V4);
        let mut scraper = lab::dial(&lab.client, address);
        crate::connections::say(&mut scraper, &mut listener.accept().unwrap().0, SCRAPE);
        drop(listener);
        lab.client.enter(|| TcpStream::connect(address)).unwrap_err();
        assert_eq!(failures(&scraped), [0; 3]);
    });
}

#[test]
fn a_followed_pod_that_stops_before_the_agent_hears_of_its_deletion_is_counted() {
    on_node(|lab| {
        let declare = |pod: &Pod, deleted_at_ms: Option<u64>| {
            let facts = json!({
                "addresses": FAMILIES.map(|family| pod.ip(family)), "hooks": [], "follow": true,
                "isTerminating": deleted_at_ms.is_some(), "deletedAtMs": deleted_at_ms,
            });
            gate::declare_with(&pod.name, "", facts);
        };
        let pods =
            ["long-before", "at-once"].map(|it| lab.pod_with(it, json!({"mode": "observe"})));
        pods.iter().for_each(|pod| declare(pod, None));
        let running = Agent::start();
        pods.iter().for_each(|pod| filters::await_on(&pod.netns, "eth0"));
        let stop = |pod: &Pod| {
            let turns = [&[GET][..], &[GET], &[GET, DECOY], &["hello\n", "hi\n", "wait\n"]];
            drop(turns.map(|turns| converse(pod, Family::V4, turns)));
        };
        stop(&pods[0]);
        sleep(Duration::from_millis(2200));
        let deleted_at_ms = unix_millis();
        stop(&pods[1]);

        running.stop();
        pods.iter().for_each(|pod| declare(pod, Some(deleted_at_ms)));
        let _next = Agent::start();
        pods.iter().for_each(|pod| filters::await_refusals(&pod.netns, "eth0"));
        assert_eq!(pods.each_ref().map(|pod| failures(pod)[0]), [0, 2]);
        let is_in_doubt =
            |pod: &Pod| agent::drain(&pod.name)["doubts"].to_string().contains("unreadable");
        assert_eq!(pods.each_ref().map(is_in_doubt), [false, true]);
    });
}

#[test]
fn every_count_of_gates_starts_at_zero() {
    on_node(|_| {
        let _agent = Agent::start();
        assert_eq!(
            agent::metric(r#"gates_total{outcome="drained",held_by="arrivals"}"#),
            Some(0.0)
        );
    });
}
