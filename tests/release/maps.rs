//! The maps and the pods' filters that version 0.3.0 left, through an upgrade and a rollback.

use std::{
    io::Write,
    net::{Shutdown, TcpStream},
    time::Duration,
};

use drain_tests::{
    agent::{self, Agent},
    exchanges::DECOY,
    filters::{self, DIRECTIONS, Direction},
    gate::{self, ENDLESS, Hook},
    http,
    http2::{Connection, DATA, END_STREAM, frame},
    isolated,
    lab::{FAMILIES, Family, Lab, Pod},
    shell::{eventually, sh},
    traffic::{BODY, Received},
};
use serde_json::{Value, json};

use crate::release;

pub fn is_told(server: &mut TcpStream, client: &mut TcpStream) -> bool {
    http::send(client, "/").and_then(|()| http::read_head(server)).unwrap();
    server.write_all(DECOY.as_bytes()).and_then(|()| http::receive(client)).unwrap().closes
}

/// Stops one agent and starts another, and waits until that has swapped its own filters in.
pub fn replace(old: Agent, pod: &Pod, start: fn() -> Agent) -> Agent {
    let filter = || filters::ids(&pod.netns, "eth0", Direction::Ingress);
    let before = filter();
    old.stop();
    let new = start();
    eventually("the new filters", || filter() != before);
    agent::await_status(&pod.name, "gate", "listening");
    new
}

/// With two filters in one direction, each packet would be seen twice.
pub fn counts_of_filters(pod: &Pod) -> [usize; 2] {
    DIRECTIONS.map(|direction| filters::ids(&pod.netns, "eth0", direction).len())
}

#[test]
fn connections_stay_known() {
    isolated(|| {
        let lab = Lab::start();
        gate::declare("web", ENDLESS);
        let old = release::agent();
        let pod = lab.gated_pod("web");
        let (mut server, mut client) = pod.connect(Family::V4);
        assert!(!is_told(&mut server, &mut client.stream));

        let new = replace(old, &pod, Agent::start);
        assert_eq!(counts_of_filters(&pod), [1, 1]);
        assert_eq!(agent::sandbox("web").unwrap()["correction"], 0);
        let hook = Hook::start(&pod);
        eventually("the old connection to be told", || is_told(&mut server, &mut client.stream));
        assert_eq!(hook.release()["notMoved"]["openStreams"], 1);
        assert!(!new.log().contains("WARN"), "{}", new.log());

        let mut running = new;
        for start in [release::agent, Agent::start] {
            running = replace(running, &pod, start);
            assert_eq!(agent::sandbox("web").unwrap()["correction"], 0);
            let (mut server, mut client) = pod.connect(Family::V4);
            let hook = Hook::start(&pod);
            eventually("a new connection to be told", || is_told(&mut server, &mut client.stream));
            hook.release();
        }
    });
}

#[test]
fn what_was_known_of_a_pods_clients_is_the_first_part_of_the_new_value() {
    isolated(|| {
        let value = |map: &str| {
            let dump = sh(format!("bpftool --json map dump pinned {}/{map}", agent::PIN_DIR));
            serde_json::from_str::<Value>(&dump).unwrap()[0]["value"].as_array().unwrap().clone()
        };
        let lab = Lab::start();
        gate::declare("web", ENDLESS);
        let old = release::agent();
        let pod = lab.gated_pod("web");
        let (mut server, mut client) = pod.connect(Family::V4);
        assert!(!is_told(&mut server, &mut client.stream));
        let before = value("drain_clients");
        assert!(before.iter().any(|byte| byte != "0x00"));

        let _new = replace(old, &pod, Agent::start);
        assert_eq!(value("drain_clients_v2")[..before.len()], before);
    });
}

#[test]
fn http2_connections_keep_their_streams_through_the_conversion_of_their_state() {
    isolated(|| {
        let lab = Lab::start();
        gate::declare("web", "sleep=50m&quiet=200ms&requestTimeout=50m");
        let old = release::agent();
        let pod = lab.gated_pod("web");
        let [mut idle, mut busy] = FAMILIES.map(|family| Connection::open(&pod, family));
        (1..200).step_by(2).for_each(|stream| busy.ask(stream));
        [1, 3].into_iter().for_each(|stream| busy.answer(stream, END_STREAM));
        busy.answer(5, 0);

        let _new = replace(old, &pod, Agent::start);
        let control = Hook::start(&pod).release();
        assert!(control["busyConnections"] == 1 && control["heldBy"] == "request", "{control}");
        let hook = Hook::start(&pod);
        [&mut idle, &mut busy].into_iter().for_each(Connection::await_goaway);
        (7..200).step_by(2).for_each(|stream| busy.answer(stream, END_STREAM));
        assert_eq!(hook.release()["unproved"], json!(["stream"]));
        busy.write(&frame(DATA, END_STREAM, 5, b"last"));
        assert_eq!(Hook::call(&pod).gate()["outcome"], "drained");
    });
}

#[test]
fn a_pod_that_started_after_the_upgrade_keeps_its_gate_through_a_rollback() {
    isolated(|| {
        let lab = Lab::start();
        gate::declare("web", ENDLESS);
        let mut running = Agent::start();
        let pod = lab.gated_pod("web");
        for start in [release::agent, Agent::start] {
            running = replace(running, &pod, start);
            eventually("the filters", || counts_of_filters(&pod) == [1, 1]);
            let (mut server, mut client) = pod.connect(Family::V4);
            let hook = Hook::start(&pod);
            eventually("a connection to be told", || is_told(&mut server, &mut client.stream));
            hook.release();
        }
    });
}

fn assert_whole(Connection { mut server, client }: Connection) {
    server.write_all(&BODY).and_then(|()| server.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(client.read(), Received::WHOLE);
}

#[test]
fn a_pod_keeps_the_releases_shifter_which_inserts_no_header_and_harms_no_response() {
    isolated(|| {
        let lab = Lab::start();
        gate::declare("web", ENDLESS);
        let old = release::agent();
        let pod = lab.gated_pod("web");
        let (shifted, shifter) =
            (Connection::shifted(&pod, Family::V4), filters::shifter(&pod.netns));

        let _new = replace(old, &pod, Agent::start);
        let (server, client) = pod.connect(Family::V4);
        let mut bare = Connection { server, client };
        assert!(!bare.is_bare_response_told());
        let (mut witness, hook) = (Connection::open(&pod, Family::V6), Hook::start(&pod));
        // From the witness's GOAWAY on, the filters also ask for headers.
        witness.await_goaway();
        assert!(!(0..20).any(|_| bare.is_bare_response_told()));
        assert_eq!(hook.release()["connectionsMoved"], 1);
        assert_eq!(filters::shifter(&pod.netns), shifter);
        [shifted, bare].into_iter().for_each(assert_whole);
    });
}

#[test]
fn an_upgrade_during_a_hold_a_gate_and_a_shifted_stream_loses_nothing() {
    isolated(|| {
        let lab = Lab::start();
        gate::declare("web", ENDLESS);
        gate::declare("gated", "min=4s");
        let old = release::agent();
        let [web, gated] = ["web", "gated"].map(|name| lab.gated_pod(name));
        let held = lab.pod_with("held", json!({"deadline": 45, "silentAfter": 45}));
        let (shifted, download) =
            (Connection::shifted(&web, Family::V4), held.download(Family::V4));
        let (del, hook) = (held.del_and_hold(), Hook::call(&gated));
        agent::await_status("gated", "gate", "holding");

        let _new = replace(old, &web, Agent::start);
        assert!(hook.join().0);
        assert_eq!(agent::gate("gated")["outcome"], "drained");
        assert_whole(shifted);
        assert_eq!(download.read(), Received::WHOLE);
        assert_eq!(del.finish().outcome(), "drained");
    });
}

#[test]
fn a_shifted_stream_arrives_whole_after_a_rollback_and_after_the_next_upgrade() {
    isolated(|| {
        let lab = Lab::start();
        gate::declare("web", ENDLESS);
        let mut running = Agent::start();
        let pod = lab.gated_pod("web");
        let connections = FAMILIES.map(|family| Connection::shifted(&pod, family));
        let with_headers = FAMILIES.map(|family| Connection::with_header(&pod, family));
        let last = Connection::shifted(&pod, Family::V4);
        let shifter = filters::shifter(&pod.netns);
        let pairs = connections.into_iter().zip(with_headers);
        for (start, pair) in [release::agent, Agent::start].into_iter().zip(pairs) {
            running = replace(running, &pod, start);
            <[_; 2]>::from(pair).into_iter().for_each(assert_whole);
        }
        let _old = replace(running, &pod, release::agent);
        assert!(shifter.len() == 2 && filters::shifter(&pod.netns) == shifter);
        // The client talks, so this takes the release's shield too.
        let Connection { mut server, client } = last;
        server.write_all(&BODY).unwrap();
        drop(server);
        let del = pod.del_and_hold();
        agent::await_status("web", "shielded", true);
        client.chatter(b"ping".to_vec(), Duration::from_millis(30));
        assert_eq!(client.read_in_background(4 << 20).join().bytes, BODY.len());
        assert_eq!(del.finish().outcome(), "drained");
    });
}
