//! What HTTP/2's streams do to a gate, and to the count of what was cut.

use std::{
    io::Write,
    net::TcpStream,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use drain_tests::{
    agent,
    gate::{ENDLESS, Hook},
    http2::{self, Connection, DATA, END_STREAM, PING, PREFACE, RST_STREAM, SETTINGS, frame},
    lab::Family,
    shell::{PATIENCE, eventually},
};
use serde_json::json;

use crate::with_gates;

/// Only what is settled lets a gate with this query end.
const PATIENT: &str = "sleep=50m&quiet=200ms&requestTimeout=50m";

#[test]
fn a_connection_is_settled_once_each_stream_is_answered_cancelled_or_refused() {
    with_gates(&[("web", PATIENT)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let ends: [fn(&mut Connection); 5] = [
            |it| it.answer(5, END_STREAM),
            |it| {
                it.answer(5, 0);
                it.write(&frame(DATA, END_STREAM, 5, b"last"));
            },
            |it| it.say(&frame(RST_STREAM, 0, 5, &[0; 4])),
            |it| it.write(&frame(RST_STREAM, 0, 5, &[0; 4])),
            |it| it.write(&http2::goaway_after(3)),
        ];
        let mut connections = ends.map(|_| Connection::open(&pod, Family::V6));
        for connection in &mut connections {
            [1, 3, 5].into_iter().for_each(|stream| connection.ask(stream));
            [3, 1].into_iter().for_each(|stream| connection.answer(stream, END_STREAM));
        }
        let control = Hook::start(&pod).release();
        assert_eq!(
            (&control["busyConnections"], &control["heldBy"]),
            (&json!(5), &json!("request"))
        );

        let hook = Hook::start(&pod);
        connections.iter_mut().zip(ends).for_each(|(connection, end)| end(connection));
        assert_eq!(hook.gate()["outcome"], "drained");
    });
}

#[test]
fn an_endless_stream_and_pings_get_the_sleep_and_an_unanswered_call_gets_the_timeout() {
    with_gates(
        &[("streams", "sleep=3"), ("pings", PATIENT), ("asks", "sleep=1&timeout=50m")],
        |lab, _agent| {
            let pods = ["streams", "pings", "asks"].map(|name| lab.gated_pod(name));
            let [mut streams, mut pings, mut asks] =
                pods.each_ref().map(|pod| Connection::open(pod, Family::V4));
            streams.ask(1);
            streams.answer(1, 0);
            asks.ask(1);
            let [of_streams, of_pings, of_asks] = pods.each_ref().map(Hook::call);
            eventually("two of the gates", || {
                streams.write(&frame(DATA, 0, 1, b"news"));
                for connection in [&mut streams, &mut pings] {
                    connection.say(&frame(PING, 0, 0, b"anybody?"));
                    connection.write(&frame(PING, 1, 0, b"anybody?"));
                }
                thread::sleep(Duration::from_millis(10));
                of_streams.is_over() && of_pings.is_over()
            });
            let gate = of_streams.gate();
            assert_eq!(
                (&gate["outcome"], &gate["unproved"]),
                (&json!("slept"), &json!(["stream"]))
            );
            assert_eq!(of_pings.gate()["outcome"], "drained");
            assert!(!of_asks.is_over());
            asks.answer(1, END_STREAM);
            assert_eq!(of_asks.gate()["outcome"], "drained");
        },
    );
}

#[test]
fn more_streams_than_are_followed_make_it_unknown_and_it_is_told_all_the_same() {
    with_gates(&[("web", PATIENT)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let mut connections = [128, 129].map(|count| {
            let (mut connection, streams) =
                (Connection::open(&pod, Family::V4), (1..2 * count).step_by(2));
            streams.clone().for_each(|stream| connection.ask(stream));
            streams.for_each(|stream| connection.answer(stream, END_STREAM));
            connection
        });
        let hook = Hook::start(&pod);
        connections.iter_mut().for_each(Connection::await_goaway);
        let gate = hook.release();
        assert_eq!(
            (&gate["busyConnections"], &gate["unproved"][0]),
            (&json!(1), &json!("unknown-protocol"))
        );
        assert_eq!([&gate["connectionsMoved"], &gate["notMoved"]["inDoubt"]], [1, 1]);
    });
}

#[test]
fn cut_calls_are_counted_by_stream() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let [mut busy, mut idle] = [(); 2].map(|()| Connection::open(&pod, Family::V4));
        [1, 3, 5, 7, 9].into_iter().for_each(|stream| busy.ask(stream));
        busy.answer(1, END_STREAM);
        busy.answer(3, 0);
        busy.say(&frame(RST_STREAM, 0, 5, &[0; 4]));
        // Its client speaks last, which on a connection of unknown kind is taken for a request.
        idle.say(&frame(PING, 0, 0, b"anybody?"));
        drop((busy.server, idle.server));
        pod.del().finish();
        assert_eq!(agent::drain("web")["requestsCut"], 3);
    });
}

/// Each direction then makes the socket's state on a CPU of its own, and one of them comes second.
#[test]
fn a_connection_is_followed_when_both_ends_begin_at_once() {
    const CONNECTIONS: usize = 1000;

    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let pairs = pod.connect_many(Family::V4, CONNECTIONS);
        let (settings, ready) = (frame(SETTINGS, 0, 0, &[]), AtomicUsize::new(0));
        let begin = |ends: Vec<&TcpStream>, first_bytes: &[u8]| {
            for (number, mut end) in ends.into_iter().enumerate() {
                // A barrier that sleeps would wake them too far apart.
                ready.fetch_add(1, Ordering::Relaxed);
                while ready.load(Ordering::Relaxed) < 2 * (number + 1) {
                    thread::yield_now();
                }
                end.write_all(first_bytes).unwrap();
            }
        };
        let (servers, clients) = pairs.iter().map(|pair| (&pair.0, &pair.1.stream)).unzip();
        thread::scope(|scope| {
            scope.spawn(|| begin(servers, &settings));
            begin(clients, &[PREFACE, &settings].concat());
        });

        let _hook = Hook::start(&pod);
        for (server, client) in pairs {
            client.stream.set_read_timeout(Some(PATIENCE)).unwrap();
            let mut connection = Connection { server, client };
            assert_eq!(http2::read_frame(&mut connection.client.stream).unwrap(), settings);
            connection.await_goaway();
        }
    });
}
