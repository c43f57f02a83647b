//! Which HTTP/2 connections get a GOAWAY, and what the gate then says of them.

use std::{
    io::{Read, Write},
    net::Shutdown,
};

use drain_tests::{
    agent::{self, Agent},
    filters::{self, Direction},
    gate::{self, ENDLESS, Hook},
    http2::{
        self, CONTINUATION, Connection, DATA, END_HEADERS, END_STREAM, HEADERS, PREFACE, SETTINGS,
        frame, read_frame,
    },
    lab::{self, FAMILIES, Family, Pod},
    shell::{eventually, sh},
};
use serde_json::{Value, json};

use crate::{on_node, with_gates};

/// Returns once a connection that is opened now has been told. By then an older one could have been.
fn await_a_younger_one(pod: &Pod) {
    Connection::open(pod, Family::V4).await_goaway();
}

/// The reasons that any connection has.
fn not_moved(gate: &Value) -> Value {
    let reasons = gate["notMoved"].as_object().unwrap().clone();
    Value::Object(reasons.into_iter().filter(|(_, count)| *count != 0).collect())
}

#[test]
fn only_a_deleted_pods_gate_sends_one_and_only_if_it_is_asked_to() {
    on_node(|lab| {
        let pods = [
            ("web", ENDLESS, json!({})),
            ("lives-on", "min=50m&sleep=50m", json!({"isTerminating": false})),
            ("http1", "min=50m&keepAlive=HTTP1", json!({})),
            ("leaves", "min=50m&keepAlive=leave", json!({})),
            ("other-port", "min=50m&ports=1", json!({})),
            ("no-hook-yet", ENDLESS, json!({})),
        ];
        pods.iter().for_each(|(name, query, more)| gate::declare_with(name, query, more.clone()));
        let _agent = Agent::start();
        let [web, others @ ..] = pods.map(|(name, ..)| lab.gated_pod(name));
        let mut staying = others.each_ref().map(|pod| Connection::open(pod, Family::V4));
        let hooks = Vec::from_iter(others[..4].iter().map(Hook::start));
        let mut idle = FAMILIES.map(|family| Connection::open(&web, family));
        let hook = Hook::start(&web);
        idle.iter_mut().for_each(Connection::await_goaway);
        await_a_younger_one(&web);

        assert!(!idle.iter_mut().any(Connection::is_told));
        for (pod, connection) in others.iter().zip(&mut staying) {
            assert!(
                !connection.is_told() && filters::shifter(&pod.netns).is_empty(),
                "{}",
                pod.name
            );
            connection.ask(1);
        }
        let gate = hook.release();
        assert_eq!((&gate["connectionsMoved"], not_moved(&gate)), (&json!(3), json!({})));
        let reasons = Vec::from_iter(hooks.into_iter().map(|hook| not_moved(&hook.release())));
        assert_eq!(reasons, [json!({"noGoaway": 1}), json!({"noGoaway": 1}), json!({}), json!({})]);
    });
}

#[test]
fn none_goes_into_a_frame_a_header_block_or_a_connection_that_is_in_doubt() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let data = frame(DATA, 0, 1, b"some bytes");
        let block = [frame(HEADERS, 0, 1, b"first"), frame(CONTINUATION, END_HEADERS, 1, b"last")];
        let halves = [data.split_at(4), data.split_at(12), (&block[0][..], &block[1][..])];
        let mut unfinished = halves.map(|(first, _)| {
            let mut connection = Connection::open(&pod, Family::V4);
            connection.server.write_all(first).map(|()| connection).unwrap()
        });
        let settings = frame(SETTINGS, 0, 0, &[]);
        let upgrade = b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n".to_vec();
        let opening = [PREFACE, &settings].concat();
        let mut doubtful = [
            (upgrade, [b"HTTP/1.1 101 Switching Protocols\r\n\r\n", &settings[..]].concat()),
            (b"PRI is no preface, though it is as long".to_vec(), settings.clone()),
            (opening.clone(), data.clone()),
            (opening, [settings, http2::goaway_after(1)].concat()),
        ]
        .map(|(request, response)| {
            let (server, client) = pod.connect(Family::V6);
            let mut connection = Connection { server, client };
            connection.say(&request);
            connection.server.write_all(&response).unwrap();
            connection.client.stream.read_exact(&mut response.clone()).unwrap();
            connection
        });
        let _hook = Hook::start(&pod);
        await_a_younger_one(&pod);

        assert!(!doubtful.iter_mut().any(Connection::is_told));
        for (connection, (first, second)) in unfinished.iter_mut().zip(halves) {
            let whole = [first, second].concat();
            let mut received = vec![0; whole.len()];
            connection.server.write_all(second).unwrap();
            connection.client.stream.read_exact(&mut received).unwrap();
            assert_eq!(received, whole);
            connection.await_goaway();
        }
    });
}

#[test]
fn one_that_is_lost_is_sent_again_and_counts_only_once_the_client_has_it() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let mut connection = Connection::open(&pod, Family::V4);
        // An acknowledgement has 52 bytes.
        lab::drop_forwarded("ip daddr 192.0.2.2 ip length 69");
        let hook = Hook::start(&pod);
        Connection::open(&pod, Family::V6).await_goaway();
        eventually("a GOAWAY", || !sh("nft list table inet loss").contains("packets 0 "));
        assert_eq!(hook.release()["connectionsMoved"], 1);
        lab::stop_dropping();
        // The bytes after it have been renumbered, so it comes with them whatever the gate does.
        assert!(connection.is_told() && !connection.is_told());
    });
}

#[test]
fn a_retransmission_that_spans_its_place_is_split() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        for family in FAMILIES {
            let mut connection = Connection::open(&pod, family);
            let port = connection.client.stream.local_addr().unwrap().port();
            lab::drop_forwarded(&format!("tcp dport {port}"));
            let frames = [b"before", b"after!"].map(|text| frame(DATA, 0, 1, text));
            connection.server.write_all(&frames[0]).unwrap();
            let hook = Hook::start(&pod);
            // The first may be told in the same look as this one, and before it.
            (0..2).for_each(|_| await_a_younger_one(&pod));
            // TCP joins both frames and the FIN when it sends them again.
            connection.server.write_all(&frames[1]).unwrap();
            drop(connection.server);
            hook.release();
            lab::stop_dropping();
            let mut read = || read_frame(&mut connection.client.stream).ok();
            let [before, after] = frames.map(Some);
            assert_eq!(
                [read(), read(), read(), read()],
                [before, Some(http2::goaway()), after, None]
            );
        }
    });
}

#[test]
fn a_client_that_goes_on_calling_or_is_still_being_served_has_not_moved() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let mut connections = [(); 3].map(|()| Connection::open(&pod, Family::V4));
        connections[0].ask(1);
        connections[0].answer(1, 0);
        let hook = Hook::start(&pod);
        connections.iter_mut().for_each(Connection::await_goaway);
        // Each of these takes a second.
        (0..2).for_each(|_| await_a_younger_one(&pod));
        connections[1].ask(1);
        connections[1].answer(1, END_STREAM);
        let gate = hook.release();
        assert_eq!(not_moved(&gate), json!({"openStreams": 1, "ignored": 1}));
        assert_eq!(gate["connectionsMoved"], 3);
    });
}

#[test]
fn a_pod_whose_segments_could_miss_the_shifter_gets_none() {
    on_node(|lab| {
        gate::declare_with("ambient", ENDLESS, json!({"isAmbient": true}));
        ["web", "halved"].into_iter().for_each(|name| gate::declare(name, ENDLESS));
        let agent = Agent::start();
        let [ambient, halved, web] = ["ambient", "halved", "web"].map(|name| lab.gated_pod(name));
        filters::await_on(&ambient.netns, "lo");
        drop(Connection::shifted(&halved, Family::V4));
        filters::remove_shifter(&halved.netns, Direction::Egress);
        agent::finding(&["halved"], "filters");

        let _witness = Hook::start(&web);
        for (pod, why) in [(ambient, "more than one way"), (halved, "a part of its shifter")] {
            let (mut connection, hook) = (Connection::open(&pod, Family::V4), Hook::start(&pod));
            await_a_younger_one(&web);
            eventually(why, || agent.log().contains(why));
            connection.ask(1);
            assert!(!connection.is_told());
            assert_eq!(not_moved(&hook.release()), json!({"noGoaway": 1}), "{}", pod.name);
        }
    });
}

#[test]
fn the_server_hears_a_clients_goaway_unless_that_answers_ours() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let mut untold = Connection::open(&pod, Family::V4);
        untold.say(&http2::answer());
        let [mut answering, mut failing] = FAMILIES.map(|family| Connection::shifted(&pod, family));
        failing.say(&frame(7, 0, 0, &[0, 0, 0, 0, 0, 0, 0, 1]));
        answering.client.stream.write_all(&http2::answer()).unwrap();
        assert_eq!(read_frame(&mut answering.server).unwrap(), http2::hidden_answer());
    });
}

#[test]
fn calls_that_are_dropped_at_it_are_counted_and_that_address_is_told_no_more() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        // Each address is known by itself, at each port.
        let mut unused = FAMILIES.map(|family| pod.connect_many(family, 2));
        let mut begin = || unused.each_mut().map(|pairs| Connection::begin(pairs.remove(0)));
        let [mut dropping, mut idle] = begin();
        [1, 3].into_iter().for_each(|stream| dropping.ask(stream));
        let hook = Hook::start(&pod);
        for connection in [&mut idle, &mut dropping] {
            connection.await_goaway();
            connection.client.stream.shutdown(Shutdown::Both).unwrap();
            assert_eq!(connection.server.read(&mut [0]).unwrap(), 0);
        }
        let [mut again, mut other] = begin();
        [&mut again, &mut other].into_iter().for_each(|connection| connection.ask(1));
        other.await_goaway();
        Connection::open(&pod, Family::V6).await_goaway();
        assert!(!again.is_told());
        [&mut again, &mut other].into_iter().for_each(|it| it.answer(1, END_STREAM));

        let gate = hook.release();
        assert!(gate["unproved"].as_array().unwrap().contains(&json!("dropped-calls")), "{gate}");
        assert_eq!(not_moved(&gate), json!({"harmfulGoaway": 1}));
        drop((dropping, idle, again, other));
        pod.del().finish();
        let drain = agent::drain("web");
        assert_eq!([&drain["requestsCut"], &drain["requestsDropped"]], [2, 2]);
    });
}

#[test]
fn fifty_pods_that_go_at_once_each_tell_their_idle_client() {
    let names = Vec::from_iter((0..50).map(|number| format!("web{number}")));
    with_gates(
        &Vec::from_iter(names.iter().map(|name| (name.as_str(), "sleep=50m"))),
        |lab, _agent| {
            let pods = Vec::from_iter(names.iter().map(|name| lab.gated_pod(name)));
            let connections =
                Vec::from_iter(pods.iter().map(|pod| Connection::open(pod, Family::V4)));
            let hooks = Vec::from_iter(pods.iter().map(Hook::call));
            for (hook, mut connection) in hooks.into_iter().zip(connections) {
                let gate = hook.gate();
                assert_eq!(
                    (&gate["outcome"], &gate["connectionsMoved"]),
                    (&json!("drained"), &json!(1)),
                    "{gate}"
                );
                connection.await_goaway();
            }
        },
    );
}
