//! What the gate's filters make of each kind of connection, and so what a gate can prove.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream, UdpSocket},
    os::fd::AsRawFd,
};

use drain_tests::{
    agent::{self, Agent},
    exchanges::DECOY,
    filters::{self, Direction},
    gate::{self, ENDLESS, Hook},
    http,
    lab::{self, FAMILIES, Family, Pod},
    shell::eventually,
    traffic::BODY,
};
use nix::libc;
use serde_json::{Value, json};

use crate::{on_node, with_gates};

pub const GET: &str = "GET / HTTP/1.1\r\n\r\n";

/// Nothing is left to prove but the connections.
pub const AT_ONCE: &str = "sleep=0&quiet=0&timeout=0&keepAlive=leave";

/// What a gate finds unproved at this moment. The pauses between a test's steps do not count.
pub fn unproved(pod: &Pod) -> Vec<Value> {
    let mut all = Hook::call(pod).gate()["unproved"].as_array().unwrap().clone();
    all.retain(|why| !why.as_str().unwrap().ends_with("arrivals"));
    all
}

pub fn say(from: &mut TcpStream, to: &mut TcpStream, text: &str) {
    from.write_all(text.as_bytes()).and_then(|()| to.read_exact(&mut vec![0; text.len()])).unwrap();
}

pub fn await_acknowledgements(pod: &Pod) {
    eventually("acknowledgements", || {
        !pod.netns.sh("ss -tniH state established").contains("unacked")
    });
}

#[test]
fn each_kind_of_connection_is_told_apart() {
    let chunk = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n";
    let upload = "PUT / HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf";
    let cases = [
        (&[][..], Some("unused-connection")),
        (&[GET], Some("request")),
        (&[GET, DECOY], None),
        (&[GET, DECOY, GET], Some("request")),
        (&[GET, chunk], Some("stream")),
        (&[GET, chunk, "", "0\r\n\r\n"], None),
        (&[upload, DECOY], Some("request")),
        (&[GET, "HTTP/1.1 101 Switching Protocols\r\n\r\n"], Some("unknown-protocol")),
        (&["\x16\x03\x01", "\x16\x03\x03"], Some("unknown-protocol")),
        (&["", "220 ready\r\n", GET, DECOY], Some("unknown-protocol")),
    ];
    with_gates(&[("web", AT_ONCE)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        for ((turns, expected), family) in cases.into_iter().zip(FAMILIES.into_iter().cycle()) {
            // The listener is closed at once, and the connection still counts.
            let (mut server, mut client) = pod.connect(family);
            for (turn, text) in turns.iter().enumerate() {
                let (server, client) = (&mut server, &mut client.stream);
                if turn % 2 == 0 { say(client, server, text) } else { say(server, client, text) }
            }
            await_acknowledgements(&pod);
            assert_eq!(unproved(&pod), Vec::from_iter(expected), "{turns:?}");
        }
    });
}

#[test]
fn a_request_that_comes_before_its_socket_is_followed() {
    with_gates(&[("web", AT_ONCE)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let (listener, address) = pod.listen(Family::V4);
        let (option, seconds) = (libc::TCP_DEFER_ACCEPT, 60);
        // SAFETY: the option takes an `int`, and `seconds` outlives the call.
        let result = unsafe {
            libc::setsockopt(
                listener.as_raw_fd(),
                libc::SOL_TCP,
                option,
                (&raw const seconds).cast(),
                4,
            )
        };
        assert_eq!(result, 0);
        let mut client = lab::dial(&lab.client, address);
        http::send(&mut client, "/").unwrap();
        let (mut server, _) = listener.accept().unwrap();
        say(&mut server, &mut client, DECOY);
        await_acknowledgements(&pod);
        assert_eq!(unproved(&pod), [""; 0]);
        say(&mut client, &mut server, GET);
        client.shutdown(Shutdown::Write).unwrap();
        eventually("the FIN", || pod.netns.sh("ss -tnH").contains("CLOSE-WAIT"));
        assert_eq!(unproved(&pod), ["half-closed"]);
    });
}

#[test]
fn the_state_outlives_an_agent_and_a_connection_older_than_the_filters_is_unknown() {
    on_node(|lab| {
        let pod = lab.pod("web");
        let answered = || {
            let (mut server, mut client) = pod.connect(Family::V4);
            say(&mut client.stream, &mut server, GET);
            say(&mut server, &mut client.stream, DECOY);
            (server, client.stream)
        };
        let mut old = answered();
        gate::declare("web", AT_ONCE);
        let first = Agent::start();
        filters::await_on(&pod.netns, "eth0");
        say(&mut old.1, &mut old.0, GET);
        say(&mut old.0, &mut old.1, DECOY);
        let _new = answered();
        drop(first);
        let _while_away = answered();
        let _second = Agent::start();
        agent::await_status("web", "gate", "listening");
        await_acknowledgements(&pod);
        let gate = Hook::call(&pod).gate();
        assert_eq!(
            (&gate["busyConnections"], &gate["heldByFlow"]["peer"]),
            (&json!(1), &json!(old.1.local_addr().unwrap()))
        );
        assert_eq!(filters::ids(&pod.netns, "eth0", Direction::Egress).len(), 1);
    });
}

#[test]
fn datagrams_are_arrivals_unless_they_answer_the_pod() {
    with_gates(&[("v4", "quiet=1h&sleep=0"), ("v6", "quiet=1h&sleep=0")], |lab, _agent| {
        for (name, family, any) in [("v4", Family::V4, "0.0.0.0"), ("v6", Family::V6, "::")] {
            let pod = lab.gated_pod(name);
            let outside = lab.client.enter(|| UdpSocket::bind((any, 0))).unwrap();
            let deliver = |inside: UdpSocket| {
                outside
                    .send_to(b"datagram", (pod.ip(family), inside.local_addr().unwrap().port()))
                    .unwrap();
                inside.recv(&mut [0; 16]).unwrap();
            };
            let asker = pod.netns.enter(|| UdpSocket::bind((any, 0))).unwrap();
            let far = if family == Family::V4 { "192.0.2.2" } else { "fd00:c::2" };
            asker.connect((far, outside.local_addr().unwrap().port())).unwrap();
            deliver(asker);
            assert_eq!(Hook::call(&pod).gate()["outcome"], "drained");
            deliver(pod.netns.enter(|| UdpSocket::bind((any, 5353))).unwrap());
            assert_eq!(Hook::call(&pod).gate()["unproved"], json!(["arrivals"]));
        }
    });
}

#[test]
fn a_stalled_reader_and_an_endless_stream_hold_only_for_the_sleep() {
    with_gates(&[("web", "sleep=3")], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let open = |head: &str, body: &[u8]| {
            let (mut server, mut client) = pod.connect(Family::V4);
            say(&mut client.stream, &mut server, GET);
            server.write_all(&[head.as_bytes(), body].concat()).unwrap();
            (server, client)
        };
        let _stalled = open("HTTP/1.1 200 OK\r\nContent-Length: 999999999\r\n\r\n", &BODY);
        let (mut events, mut reader) = open("HTTP/1.1 200 OK\r\n\r\n", b"");
        let hook = Hook::call(&pod);
        eventually("the answer", || {
            say(&mut events, &mut reader.stream, "data: tick\n\n");
            hook.is_over()
        });
        let gate = hook.gate();
        assert_eq!(
            (&gate["outcome"], &gate["unproved"]),
            (&json!("slept"), &json!(["stream", "stalled-reader"]))
        );
    });
}

#[test]
fn a_pod_with_no_hook_has_no_filter_and_ports_that_nothing_serves_are_named() {
    with_gates(&[("mistaken", &format!("{ENDLESS}&ports=80"))], |lab, _agent| {
        let (plain, mistaken) = (lab.pod("plain"), lab.gated_pod("mistaken"));
        assert!(filters::ids(&plain.netns, "eth0", Direction::Ingress).is_empty());
        let gate = Hook::start(&mistaken).release();
        assert_eq!(
            (&gate["unproved"], &gate["unservedPorts"]),
            (&json!(["unserved-ports"]), &json!([80]))
        );
    });
}
