//! A stream that has had its GOAWAY or header arrives whole, whatever happens to the agent or the server.

use std::{io::Write, net::Shutdown};

use drain_tests::{
    agent::{self, Agent, PIN_DIR},
    filters::{self, DIRECTIONS, Direction},
    gate::{ENDLESS, Hook},
    http2::{Connection, DATA, frame, read_frame},
    lab::{self, FAMILIES, Family},
    shell::{eventually, succeed},
    traffic::{BODY, BODY_BYTES, End, Received, was_reset},
};
use serde_json::json;

use crate::{shield::ping, with_gates};

#[track_caller]
pub fn assert_whole(Connection { mut server, client }: Connection) {
    server.write_all(&BODY).unwrap();
    drop(server);
    assert_eq!(client.read(), Received::WHOLE);
}

#[test]
fn through_the_agents_death_its_successor_and_an_uninstall() {
    with_gates(&[("web", ENDLESS)], |lab, first| {
        let pod = lab.gated_pod("web");
        let mut with_headers = [Family::V4, Family::V6, Family::V4]
            .map(|family| Connection::with_header(&pod, family))
            .into_iter();
        let mut with_header = || with_headers.next().unwrap();
        let mut connections = [Family::V4, Family::V6, Family::V4, Family::V6, Family::V4]
            .map(|family| Connection::open(&pod, family));
        let _hook = Hook::start(&pod);
        connections.iter_mut().for_each(Connection::await_goaway);
        let [killed, succeeded, told_again, uninstalled, mut control] = connections;
        let (shifter, filter) =
            (filters::shifter(&pod.netns), || filters::ids(&pod.netns, "eth0", Direction::Ingress));
        lab::drop_forwarded("numgen random mod 100 < 2");

        drop(first);
        assert_whole(killed);
        assert_whole(with_header());

        let (before, second) = (filter(), Agent::start());
        eventually("the new filters", || filter() != before);
        assert_whole(succeeded);
        assert_whole(with_header());
        agent::await_status("web", "gate", "listening");
        assert_whole(Connection::shifted(&pod, Family::V6));
        assert_whole(told_again);

        second.stop();
        succeed(&mut agent::command(&["uninstall", "--pin-dir", PIN_DIR]));
        assert_whole(uninstalled);
        assert_whole(with_header());
        assert!(shifter.len() == 2 && filters::shifter(&pod.netns) == shifter);

        DIRECTIONS.into_iter().for_each(|direction| filters::remove_shifter(&pod.netns, direction));
        let frames = [frame(DATA, 0, 1, &[1; 8]), frame(DATA, 0, 1, &[2; 8])];
        control.server.write_all(&frames.concat()).unwrap();
        assert_eq!(read_frame(&mut control.client.stream).unwrap(), frames[1]);
    });
}

#[test]
fn through_the_servers_exit_the_hold_and_the_shield() {
    let cases =
        [("control", Family::V4), ("v4", Family::V4), ("v6", Family::V6), ("header", Family::V4)];
    with_gates(&cases.map(|(name, _)| (name, ENDLESS)), |lab, _agent| {
        for (name, family) in cases {
            let shift =
                if name == "header" { Connection::with_header } else { Connection::shifted };
            let shield = name != "control";
            let mut pod = lab.gated_pod_with(name, json!({"deadline": 45, "shield": shield}));
            pod.put_behind_nat();
            let Connection { mut server, client } = shift(&pod, family);
            server.write_all(&BODY).unwrap();
            drop(server);
            let (witness, del) = (client.stream.try_clone().unwrap(), pod.del_and_hold());
            agent::await_status(name, "shielded", shield);
            if shield && filters::has_tcx() {
                assert_eq!(filters::order(&pod.netns, Direction::Ingress)[0], "drain_shift_in");
            }
            ping(&client);
            let (received, log) = (client.read_in_background(4 << 20).join(), del.finish());
            assert_eq!(received.bytes == BODY_BYTES, shield, "{received:?}");
            assert_eq!(log.outcome(), if shield { "drained" } else { "peer-reset" });
            eventually("the client's reset", || was_reset(&witness));
        }
    });
}

#[test]
fn its_peer_is_reset_at_the_deadline() {
    with_gates(&[("control", ENDLESS), ("v4", ENDLESS), ("v6", ENDLESS)], |lab, _agent| {
        for (name, family) in [("control", Family::V4), ("v4", Family::V4), ("v6", Family::V6)] {
            let reset = name != "control";
            let mut pod = lab.gated_pod_with(name, json!({"deadline": 1, "reset": reset}));
            pod.put_behind_nat();
            let mut idle = Connection::open(&pod, family);
            let Connection { mut server, client } = Connection::shifted(&pod, family);
            idle.await_goaway();
            server.write_all(&BODY).unwrap();
            drop(server);
            pod.await_zero_window();
            let (log, received) = (pod.del().finish(), client.read());
            received.assert_cut(if reset { End::Reset } else { End::Hung });
            assert_eq!((log.outcome(), log.number("bytesLost")), ("deadline", received.lost()));
            assert_eq!(was_reset(&idle.client.stream), reset);
        }
    });
}

#[test]
fn the_kernels_own_segments_are_shifted_after_the_socket_has_gone() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        for family in FAMILIES {
            let [mut writes, closes] = [(); 2].map(|()| Connection::shifted(&pod, family));
            for connection in [&writes, &closes] {
                connection.server.shutdown(Shutdown::Write).unwrap();
            }
            drop((writes.server, closes.server));
            eventually("FIN_WAIT2", || pod.netns.sh("ss -tanH").matches("FIN-WAIT-2").count() == 2);
            // A client takes a reset at no other number than the exact one.
            writes.client.stream.write_all(b"too late").unwrap();
            eventually("the reset", || was_reset(&writes.client.stream));
            drop(closes.client);
            eventually("the last acknowledgement", || lab.client.sh("ss -tanH").is_empty());
        }
    });
}

#[test]
fn filters_that_are_put_back_go_behind_it() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        if !filters::has_tcx() {
            return println!("on a qdisc each has a priority of its own");
        }
        let pod = lab.gated_pod("web");
        let connection = Connection::shifted(&pod, Family::V4);
        DIRECTIONS.into_iter().for_each(|direction| filters::remove(&pod.netns, direction));
        agent::finding(&["web"], "filters");
        filters::await_refusals(&pod.netns, "eth0");
        let order = DIRECTIONS.map(|direction| filters::order(&pod.netns, direction));
        assert_eq!(order[0][0], "drain_shift_in", "{order:?}");
        assert_eq!(order[1], ["drain_gate_out", "drain_shift_out", "drain_refusals"]);
        assert_whole(connection);
    });
}
