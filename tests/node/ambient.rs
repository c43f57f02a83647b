//! Pods in Istio's ambient mode, whose proxy outlives the app and passes bytes on as they are.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use drain_tests::{
    agent::{self, Agent},
    filters,
    gate::{self, Hook},
    http,
    lab::{self, Family, Lab, Pod},
    mesh::{Mesh, Proxy, TUNNEL_PORT},
    shell::eventually,
    traffic::{BODY, Download, End, Received},
};
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::{Value, json};

use crate::{
    connections::{GET, say},
    on_node, rewrite, shield,
};

struct Enrolled {
    pod: Pod,
    app: TcpListener,
    _proxy: Proxy,
}

impl Enrolled {
    fn new(pod: Pod) -> Self {
        let _proxy = Mesh::IstioAmbient.enrol(&pod.netns, pod.ip(Family::V4), &[]);
        let app = pod.netns.enter(|| TcpListener::bind("0.0.0.0:8080")).unwrap();
        setsockopt(&app, sockopt::SndBufForce, &(8 << 20)).unwrap();
        Self { pod, app, _proxy }
    }

    fn at(&self, port: u16) -> SocketAddr {
        (self.pod.ip(Family::V4), port).into()
    }

    /// The app's end of a new connection, and the client's.
    fn connect(&self) -> (TcpStream, TcpStream) {
        let client = lab::dial(self.pod.client(), self.at(8080));
        (self.app.accept().unwrap().0, client)
    }

    /// The app writes the body and exits, and containerd sets `lo` down.
    fn download(&self) -> Download {
        // The body must not fit into the proxy's own sockets.
        self.pod.netns.sh("echo 4096 65536 65536 | tee /proc/sys/net/ipv4/tcp_[rw]mem");
        let (mut server, client) = self.connect();
        server.write_all(&BODY).unwrap();
        drop(server);
        self.pod.await_zero_window();
        self.pod.download_on(client)
    }

    /// HTTP/2 connections that carry nothing but pings, each at a time of its own.
    fn open_tunnels(&self, count: u32, interval: Duration) {
        const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
        const PING: &[u8] = b"\0\0\x08\x06\0\0\0\0\0pingpong";

        for index in 0..count {
            let mut tunnel = lab::dial(self.pod.client(), self.at(TUNNEL_PORT));
            tunnel.write_all(PREFACE).and_then(|()| tunnel.read_exact(&mut [0; 9])).unwrap();
            thread::spawn(move || {
                thread::sleep(interval * index / count);
                while tunnel.write_all(PING).is_ok() {
                    thread::sleep(interval);
                }
            });
        }
        eventually("acknowledgements", || !self.pod.netns.sh("ss -tniH").contains("unacked"));
    }

    fn set_loopback_down(&self) {
        self.pod.netns.sh("ip link set lo down");
    }
}

#[test]
fn tunnels_that_only_ping_do_not_hold() {
    on_node(|lab| {
        // With `never`, every open connection holds.
        for (idle_after, outcomes) in [("never", &["deadline"][..]), ("2s", &["idle", "drained"])] {
            let web = Enrolled::new(
                lab.pod_with("web", json!({"deadline": 1.5, "idleAfter": idle_after})),
            );
            web.open_tunnels(30, Duration::from_secs(10));
            web.set_loopback_down();
            let log = web.pod.del().finish();
            // A ping's answer may be on its way.
            assert!(outcomes.contains(&log.outcome()), "{log:?}");
            assert_eq!(["flowsReset", "flowsNotReset"].map(|key| log.number(key)), [30, 0]);
        }
    });
}

#[test]
fn what_waits_in_the_hop_is_delivered() {
    on_node(|lab| {
        let control = Enrolled::new(lab.pod("control"));
        let download = control.download();
        control.pod.del_stock();
        download.read().assert_cut(End::Hung);

        let web = Enrolled::new(lab.pod("web"));
        web.open_tunnels(30, Duration::from_secs(10));
        let download = web.download();
        web.set_loopback_down();
        let del = web.pod.del_and_hold();
        assert_eq!(download.read_in_background(1 << 20).join(), Received::WHOLE);
        let log = del.finish();
        assert!(
            log.outcome() == "drained" && log.number("bytesQueued") > BODY.len() / 2,
            "{log:?}"
        );
        assert_eq!(log.number("flowsNotReset"), 0);
    });
}

#[test]
fn what_is_still_in_the_hop_at_the_deadline_counts_as_lost() {
    on_node(|lab| {
        let web = Enrolled::new(lab.pod_with("web", json!({"deadline": 1})));
        let download = web.download();
        web.set_loopback_down();
        let (log, received) = (web.pod.del().finish(), download.read());
        received.assert_cut(End::Reset);
        // What is in the proxy's own memory cannot be seen.
        let unseen = received.lost().checked_sub(log.number("bytesLost"));
        assert!(
            log.outcome() == "deadline" && unseen.is_some_and(|bytes| bytes <= 64 << 10),
            "{log:?}"
        );
        assert_eq!(["flowsReset", "flowsNotReset"].map(|key| log.number(key)), [1, 0]);
    });
}

fn declare(name: &str, query: &str, is_known: bool) {
    gate::declare_with(name, query, json!({"isAmbient": is_known}));
}

fn gated(lab: &Lab, name: &str, is_known: bool) -> Enrolled {
    let pod = lab.gated_pod(name);
    is_known.then(|| filters::await_on(&pod.netns, "lo"));
    Enrolled::new(pod)
}

#[test]
fn a_client_that_writes_is_shielded_in_the_hop() {
    on_node(|lab| {
        let names = [("control", false), ("web", true)];
        names.iter().for_each(|&(name, is_known)| declare(name, "", is_known));
        let _agent = Agent::start();
        let is_whole = names.map(|(name, is_known)| {
            let web = gated(lab, name, is_known);
            let download = web.download();
            let del = web.pod.del_and_hold();
            agent::await_status(name, "shielded", true);
            shield::ping(&download);
            let received = download.read_in_background(4 << 20).join();
            del.finish();
            received.lost() == 0
        });
        assert_eq!(is_whole, [false, true]);
    });
}

#[test]
fn keep_alive_clients_are_moved_and_counted_once() {
    on_node(|lab| {
        declare("control", "sleep=3", false);
        declare("web", "sleep=50m", true);
        let _agent = Agent::start();
        let control = gated(lab, "control", false);
        let (mut pair, hook) = (control.connect(), Hook::start(&control.pod));
        assert!(!rewrite::is_told(&mut pair));
        assert_ne!(hook.gate()["outcome"], "drained");

        let web = gated(lab, "web", true);
        web.open_tunnels(30, Duration::from_secs(10));
        assert!(agent::finding(&["web"], "mesh").contains("ambient"));
        for check in ["path", "filters"] {
            let finding = agent::finding(&["web"], check);
            assert!(finding.starts_with("ok"), "{finding}");
        }
        let mut pairs = [(); 3].map(|()| web.connect());
        let hook = rewrite::start_hook(&web.pod, &mut pairs[0]);
        assert!(pairs[1..].iter_mut().all(rewrite::is_told));
        drop(pairs);
        let gate = hook.gate();
        let counts = ["connectionsServed", "connectionsMoved", "connectionsNotMoved"];
        assert_eq!(
            (&gate["outcome"], counts.map(|key| &gate[key])),
            (&json!("drained"), [3, 3, 0].map(Value::from).each_ref())
        );
    });
}

/// With no original source, ztunnel's hop looks like the pod's own business.
#[test]
fn tunnels_count_if_the_hop_does_not_show_its_client() {
    on_node(|lab| {
        declare("web", "sleep=0&timeout=0&quiet=0", true);
        let _agent = Agent::start();
        let web = gated(lab, "web", true);
        // A real tunnel is encrypted. Half a preface cannot be read either.
        let mut tunnel = lab::dial(web.pod.client(), web.at(TUNNEL_PORT));
        tunnel.write_all(b"PRI * HTTP/2.0").unwrap();
        assert_eq!(Hook::call(&web.pod).gate()["outcome"], "drained");
        drop(web.pod.netns.enter(|| TcpStream::connect(web.at(8080))).unwrap());
        assert_eq!(Hook::call(&web.pod).gate()["unproved"], json!(["unknown-protocol"]));
    });
}

#[test]
fn the_report_counts_each_failure_once() {
    on_node(|lab| {
        let web = Enrolled::new(lab.pod("web"));
        let addresses = [web.pod.ip(Family::V4)];
        gate::declare_with(
            "web",
            "",
            json!({"isAmbient": true, "hooks": [], "addresses": addresses}),
        );
        let _agent = Agent::start();
        filters::await_refusals(&web.pod.netns, "lo");
        let mut pairs = [(); 3].map(|()| web.connect());
        pairs.iter_mut().for_each(|(server, client)| say(client, server, GET));
        let (address, Enrolled { pod, app, _proxy }) = (web.at(8080), web);
        let clients = pairs.map(|(_, client)| client);
        drop(app);
        assert!(clients.into_iter().all(|mut client| http::receive(&mut client).is_err()));
        assert!((0..2).all(|_| lab.client.enter(|| http::get(address, "/")).is_err()));
        pod.del().finish();
        let drain = agent::drain("web");
        assert_eq!([&drain["requestsCut"], &drain["refusalsInDoubt"]], [3, 2], "{drain}");
    });
}
