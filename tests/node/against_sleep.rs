//! Workloads on a Node server that exits at SIGTERM, most of which a `sleep 15` saves. Each runs on
//! three pods at once: with no hook, with the sleep and with the gate.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket},
    process::{Child, Stdio},
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread::{self, sleep},
    time::{Duration, Instant},
};

use drain_tests::{
    agent::{self, Agent},
    debian,
    filters::{self, DIRECTIONS},
    gate::{self, Hook},
    http,
    lab::{Family, Pod},
    shell::{self, eventually},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::on_node;

/// How late the balancers hear of a deletion.
const LAG: Duration = Duration::from_secs(7);

/// The client also has this network of 16 bits.
const MORE_SOURCES: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

/// A client's view of one pod.
struct Target<'a> {
    pod: &'a Pod,
    stop: mpsc::Sender<()>,
}

impl Target<'_> {
    fn address(&self, port: u16) -> SocketAddr {
        (self.pod.ip(Family::V4), port).into()
    }

    fn delete(&self) {
        self.stop.send(()).unwrap();
    }

    /// Deletes the pod after the second request, and goes on for as long as `LAG`.
    fn lagging(&self, interval: Duration, mut request: impl FnMut() -> bool) -> bool {
        assert!(request());
        sleep(interval);
        assert!(request());
        self.delete();
        let (deleted, mut all_passed) = (Instant::now(), true);
        while deleted.elapsed() + interval < LAG {
            sleep(interval);
            all_passed &= request();
        }
        all_passed
    }

    /// Sends the start of a request, deletes the pod, sends the rest slowly, and reads to the end.
    fn one_request(&self, first_line: &str, body_pieces: usize) -> bool {
        let mut stream = http::connect(self.address(8080)).unwrap();
        stream.set_read_timeout(Some(2 * shell::PATIENCE)).unwrap();
        let head = format!(
            "{first_line} HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: {body_pieces}\r\n\r\n"
        );
        stream.write_all(head.as_bytes()).unwrap();
        if !first_line.contains("think") {
            http::read_head(&mut stream).unwrap();
        }
        self.delete();
        for _ in 0..body_pieces {
            sleep(Duration::from_secs(3));
            let _ = stream.write_all(b"x");
        }
        let mut response = String::new();
        stream.read_to_string(&mut response).is_ok() && response.contains("ok\n")
    }
}

/// How the three pods are set up, and what must become of their clients.
struct Rivals {
    query: &'static str,
    /// What else the agent knows of the pod with the gate.
    facts: Value,
    /// It is done to that pod once its gate is ready.
    prepare: fn(&Pod),
    does_the_sleep_save: bool,
    server: &'static str,
}

impl Default for Rivals {
    fn default() -> Self {
        Self {
            query: "",
            facts: json!({}),
            prepare: |_| {},
            does_the_sleep_save: true,
            server: "node /tmp/fixtures/server.js",
        }
    }
}

impl Rivals {
    /// `client` says whether all its requests were answered. `check` gets the gate's record.
    fn compare(self, client: impl Fn(&Target<'_>) -> bool + Sync, check: impl FnOnce(Value)) {
        on_node(|lab| {
            gate::declare_with("gate", self.query, self.facts);
            let _agent = Agent::start();
            lab.client.sh(format!("ip route add local {MORE_SOURCES}/16 dev lo"));
            shell::sh(format!("ip route add {MORE_SOURCES}/16 via 192.0.2.2"));
            let pods = [lab.pod("no-hook"), lab.pod("sleep"), lab.gated_pod("gate")];
            let passed = thread::scope(|scope| {
                let clients = pods.each_ref().map(|pod| {
                    let server = pod.netns.enter(|| debian::start(self.server));
                    let (stop, stopped) = mpsc::channel();
                    scope.spawn(move || stop_when_told(pod, server, &stopped));
                    (pod.name == "gate").then(|| (self.prepare)(pod));
                    let client = &client;
                    scope.spawn(move || lab.client.enter(|| client(&Target { pod, stop })))
                });
                clients.map(|client| client.join().unwrap())
            });
            let gate = agent::gate("gate");
            assert_eq!(passed, [false, self.does_the_sleep_save, true], "{gate}");
            check(gate);
        });
    }
}

fn stop_when_told(pod: &Pod, mut server: Child, stopped: &mpsc::Receiver<()>) {
    stopped.recv().unwrap();
    match pod.name.as_str() {
        "gate" => drop(Hook::call(pod).join()),
        // It ends sooner only if its client has finished.
        "sleep" => drop(stopped.recv_timeout(Duration::from_secs(15))),
        _ => {}
    }
    shell::signal(&server, Signal::SIGTERM);
    server.wait().unwrap();
}

fn compare(
    query: &'static str,
    client: impl Fn(&Target<'_>) -> bool + Sync,
    check: impl FnOnce(Value),
) {
    Rivals { query, ..Rivals::default() }.compare(client, check);
}

fn is_drained(gate: Value) {
    assert_eq!(gate["outcome"], "drained", "{gate}");
}

/// A balancer's pool of one connection.
fn pooled(target: &Target<'_>, interval: Duration) -> bool {
    let mut kept: Option<TcpStream> = None;
    target.lagging(interval, || {
        let stream = kept.take().map_or_else(|| http::connect(target.address(8080)), Ok);
        let response =
            stream.and_then(|mut stream| Ok((http::exchange(&mut stream, "/")?, stream)));
        response.map(|(response, stream)| kept = (!response.closes).then_some(stream)).is_ok()
    })
}

#[test]
fn a_pooling_balancer_that_hears_late() {
    compare("", |target| pooled(target, Duration::from_millis(100)), is_drained);
}

#[test]
fn the_same_if_it_is_left_on_its_connection() {
    compare("keepAlive=leave", |target| pooled(target, Duration::from_millis(100)), is_drained);
}

#[test]
fn a_pooled_request_every_three_seconds() {
    compare("keepAlive=leave", |target| pooled(target, Duration::from_secs(3)), drop);
}

#[test]
fn a_new_connection_every_three_seconds() {
    let client = |target: &Target<'_>| {
        target.lagging(Duration::from_secs(3), || http::get(target.address(8080), "/").is_ok())
    };
    compare("", client, drop);
}

#[test]
fn a_slow_first_request_over_tls() {
    let client = |target: &Target<'_>| {
        let url = format!("https://{}/think/6", target.address(8443));
        let mut curl = debian::command(&format!("curl --silent --insecure {url}"))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        eventually("the handshake", || target.pod.netns.sh("ss -tniH").contains("bytes_sent"));
        target.delete();
        curl.wait().unwrap().success()
    };
    compare("", client, is_drained);
}

fn http2_call(target: &Target<'_>, beside: &str) -> bool {
    let mut client = debian::start(&format!(
        "node /tmp/fixtures/http2-client.js {} {beside}",
        target.pod.ip(Family::V4)
    ));
    target.delete();
    client.wait().unwrap().success()
}

#[test]
fn a_long_http2_call_beside_a_ping() {
    compare("", |target| http2_call(target, "ping"), is_drained);
}

#[test]
fn a_long_http2_call_beside_a_quick_one() {
    compare("", |target| http2_call(target, "call"), is_drained);
}

#[test]
fn a_long_call_from_a_client_that_would_fail_it_at_a_goaway() {
    let client = |target: &Target<'_>| {
        let address = target.pod.ip(Family::V4);
        let mut client = debian::start(&format!("python3 /tmp/fixtures/grpclib_call.py {address}"));
        target.delete();
        client.wait().unwrap().success()
    };
    Rivals { server: "node /tmp/fixtures/grpc.js", ..Rivals::default() }
        .compare(client, is_drained);
}

#[test]
fn a_long_http1_request() {
    compare("", |target| target.one_request("GET /think/14", 0), is_drained);
}

#[test]
fn a_chunked_stream_that_pauses() {
    compare("", |target| target.one_request("GET /pause/6", 0), is_drained);
}

#[test]
fn an_upload_during_which_the_server_speaks() {
    compare("", |target| target.one_request("POST /chatty", 2), is_drained);
}

#[test]
fn a_download_from_a_server_that_has_closed_its_listener() {
    compare("", |target| target.one_request("GET /last/6", 0), is_drained);
}

#[test]
fn the_same_until_quiet() {
    compare("until=quiet", |target| target.one_request("GET /last/6", 0), is_drained);
}

fn udp_queries(target: &Target<'_>) -> bool {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.connect(target.address(5353)).and(socket.set_read_timeout(Some(LAG))).unwrap();
    target.lagging(Duration::from_millis(200), || {
        socket.send(b"query").and_then(|_| socket.recv(&mut [0; 8])).is_ok()
    })
}

#[test]
fn udp_queries_that_go_on() {
    compare("", udp_queries, is_drained);
}

fn is_unwatched(gate: Value) {
    assert_eq!(gate["unproved"], json!(["unwatched"]), "{gate}");
}

#[test]
fn the_same_after_the_filters_were_removed() {
    let prepare =
        |pod: &Pod| DIRECTIONS.into_iter().for_each(|one| filters::remove(&pod.netns, one));
    Rivals { prepare, ..Rivals::default() }.compare(udp_queries, is_unwatched);
}

#[test]
fn the_same_while_they_are_bypassed() {
    Rivals { prepare: |pod| filters::bypass(&pod.netns), ..Rivals::default() }
        .compare(udp_queries, is_unwatched);
}

#[test]
fn clients_of_a_port_that_is_named_for_metrics() {
    let client = |target: &Target<'_>| {
        target.lagging(Duration::from_millis(200), || {
            http::get(target.address(8080), "/push").is_ok()
        })
    };
    Rivals { facts: json!({"sidePorts": [8080]}), ..Rivals::default() }.compare(client, is_drained);
}

fn get_from(source: Ipv4Addr, address: SocketAddr) -> bool {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from((source, 0)).into()).unwrap();
    socket.connect(&address.into()).and_then(|()| http::exchange(&mut socket.into(), "/")).is_ok()
}

/// One of the client's further addresses.
fn source(number: u32) -> Ipv4Addr {
    (MORE_SOURCES.to_bits() + number).into()
}

/// A client that hears late, beside a busy one that hears at once. `source` has each call's address.
fn sparse_beside_busy(target: &Target<'_>, seconds: u64, source: fn(u32) -> Ipv4Addr) -> bool {
    let is_deleted = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_deleted.load(Ordering::Relaxed) {
                let _ = http::get(target.address(8080), "/");
                sleep(Duration::from_millis(50));
            }
        });
        let mut calls = 0;
        target.lagging(Duration::from_secs(seconds), || {
            calls += 1;
            is_deleted.store(calls > 1, Ordering::Relaxed);
            get_from(source(calls), target.address(8080))
        })
    })
}

#[test]
fn a_sparse_client_that_hears_late_beside_a_busy_one_that_hears_at_once() {
    compare("", |target| sparse_beside_busy(target, 5, |_| source(1)), drop);
}

#[test]
fn the_same_if_it_has_a_new_address_for_each_request() {
    compare("sleep=15&replaces=sleep", |target| sparse_beside_busy(target, 6, source), drop);
}

fn five_thousand_clients(target: &Target<'_>) -> bool {
    (10..5010).all(|number| get_from(source(number), target.address(8080)))
}

#[test]
fn five_thousand_clients_that_stop() {
    let client = |target: &Target<'_>| {
        five_thousand_clients(target) && pooled(target, Duration::from_millis(100))
    };
    compare("sleep=50m", client, is_drained);
}

#[test]
fn a_sparse_client_that_comes_after_them() {
    let client = |target: &Target<'_>| {
        five_thousand_clients(target) && sparse_beside_busy(target, 5, |_| source(1))
    };
    compare("", client, |gate| {
        assert!(!gate["unproved"].to_string().contains("too-many"), "{gate}")
    });
}

#[test]
fn a_request_of_70_seconds() {
    let facts = json!({"graceSeconds": 120});
    Rivals { query: "timeout=90", facts, does_the_sleep_save: false, ..Rivals::default() }
        .compare(|target| target.one_request("GET /think/70", 0), is_drained);
}

#[test]
fn a_download_of_announced_length_that_the_server_paces() {
    Rivals { query: "timeout=90", does_the_sleep_save: false, ..Rivals::default() }
        .compare(|target| target.one_request("GET /paced/25", 0), is_drained);
}

#[test]
fn a_hook_with_timeouts_of_zero() {
    let client = |target: &Target<'_>| target.one_request("GET /think/6", 0);
    compare("timeout=0&requestTimeout=0", client, is_drained);
}
