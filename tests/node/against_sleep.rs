//! Workloads that a `sleep 15` saves, on a Node server that exits at SIGTERM. Each runs on three
//! pods at once: with no hook, with the sleep and with the gate.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream, UdpSocket},
    process::Stdio,
    sync::mpsc,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use drain_tests::{
    debian,
    gate::Hook,
    http,
    lab::{Family, Pod},
    shell::{self, eventually},
};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::with_gates;

/// How late the balancers hear of a deletion.
const LAG: Duration = Duration::from_secs(7);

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

/// `client` says whether all its requests were answered. `check` gets the gate's record.
fn compare(query: &str, client: impl Fn(&Target<'_>) -> bool + Sync, check: impl FnOnce(Value)) {
    with_gates(&[("gate", query)], |lab, _agent| {
        let pods = [lab.pod("no-hook"), lab.pod("sleep"), lab.gated_pod("gate")];
        let passed = thread::scope(|scope| {
            let clients = pods.each_ref().map(|pod| {
                let mut server = pod.netns.enter(|| debian::start("node /tmp/fixtures/server.js"));
                let (stop, stopped) = mpsc::channel();
                scope.spawn(move || {
                    stopped.recv().unwrap();
                    match pod.name.as_str() {
                        "gate" => drop(Hook::call(pod).join()),
                        // It ends sooner only if its client has finished.
                        "sleep" => drop(stopped.recv_timeout(Duration::from_secs(15))),
                        _ => {}
                    }
                    shell::signal(&server, Signal::SIGTERM);
                    server.wait().unwrap();
                });
                let client = &client;
                scope.spawn(move || lab.client.enter(|| client(&Target { pod, stop })))
            });
            clients.map(|client| client.join().unwrap())
        });
        let gate = drain_tests::agent::gate("gate");
        assert_eq!(passed, [false, true, true], "{gate}");
        check(gate);
    });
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

#[test]
fn udp_queries_that_go_on() {
    let client = |target: &Target<'_>| {
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.connect(target.address(5353)).and(socket.set_read_timeout(Some(LAG))).unwrap();
        target.lagging(Duration::from_millis(200), || {
            socket.send(b"query").and_then(|_| socket.recv(&mut [0; 8])).is_ok()
        })
    };
    compare("", client, is_drained);
}
