//! Our socket is in FIN_WAIT2: the peer has all our bytes and our FIN, and has not closed.

use std::{
    io::Write,
    net::{Shutdown, TcpListener},
    thread::sleep,
    time::Duration,
};

use drain_tests::{
    lab::{self, FAMILIES, Family, Pod},
    shell::eventually,
    traffic::{BODY, Download, Received, was_reset},
};
use serde_json::json;

use crate::{on_node, with_agent};

fn await_fin_wait_2(pod: &Pod, count: usize) {
    eventually("FIN_WAIT2", || pod.netns.sh("ss -tanH").matches("FIN-WAIT-2").count() == count);
}

/// The client's buffer takes all that the pod sends, and the client reads none of it.
fn unread(pod: &Pod, family: Family, bytes: usize) -> Download {
    let (listener, address) = pod.listen(family);
    let download = pod.download_on(lab::dial_with_buffer(pod.client(), address, 8 << 20));
    listener.accept().unwrap().0.write_all(&BODY[..bytes]).unwrap();
    download
}

#[test]
fn a_peer_that_only_writes_is_reset() {
    with_agent(|lab, _| {
        for reset in [false, true] {
            let pod = lab.pod_with("web", json!({"reset": reset}));
            let mut peers: Vec<_> = FAMILIES.map(|family| pod.connect(family).1.stream).into();
            // The pod as the client of a server that has yet to send.
            let server = lab.client.enter(|| TcpListener::bind("192.0.2.2:0")).unwrap();
            drop(lab::dial(&pod.netns, server.local_addr().unwrap()));
            peers.push(server.accept().unwrap().0);
            // And a socket that its process has only shut down.
            let (kept, client) = pod.connect(Family::V4);
            kept.shutdown(Shutdown::Write).unwrap();
            peers.push(client.stream);
            await_fin_wait_2(&pod, 4);

            let log = pod.del().finish();
            assert_eq!((log.outcome(), log.number("flowsReset")), ("idle", 4 * usize::from(reset)));
            for mut peer in peers {
                // In the control the write succeeds, and vanishes.
                assert_eq!(peer.write(b"a log line").is_err(), reset);
            }
        }
    });
}

#[test]
fn a_peer_that_may_still_be_reading_is_spared_and_one_that_has_had_time_is_not() {
    with_agent(|lab, _| {
        for family in FAMILIES {
            let pod = lab.pod("web");
            let (long_ago, small) = (unread(&pod, family, 20 << 10), unread(&pod, family, 1000));
            sleep(Duration::from_millis(1100));
            let large = unread(&pod, family, BODY.len());
            await_fin_wait_2(&pod, 3);
            assert_eq!(pod.del().finish().number("flowsReset"), 2);
            assert_eq!(
                [&long_ago, &small, &large].map(|peer| was_reset(&peer.stream)),
                [true, true, false]
            );
            assert_eq!(large.read(), Received::WHOLE);
        }
    });
}

#[test]
fn it_is_still_spared_after_a_neighbour_has_closed_more_sockets_than_there_is_room_to_note() {
    with_agent(|lab, _| {
        let (pod, neighbour) = (lab.pod("web"), lab.pod("neighbour"));
        let reading = unread(&pod, Family::V4, BODY.len());
        await_fin_wait_2(&pod, 1);
        let (listener, address) = neighbour.listen(Family::V4);
        for _ in 0..20_000 {
            let mut client = lab::dial(&lab.client, address);
            listener.accept().unwrap().0.write_all(&BODY[..16 << 10]).unwrap();
            std::io::copy(&mut client, &mut std::io::sink()).unwrap();
        }
        assert_eq!(pod.del().finish().number("flowsReset"), 0);
        assert_eq!(reading.read(), Received::WHOLE);
    });
}

#[test]
fn with_no_agent_only_what_the_hold_saw_close_is_reset() {
    on_node(|lab| {
        let pod = lab.pod_with("web", json!({"deadline": 45, "silentAfter": 45}));
        let unknown = pod.connect(Family::V4).1;
        await_fin_wait_2(&pod, 1);
        let (server, seen) = pod.connect(Family::V4);
        lab::drop_forwarded("oifname uplink");
        drop(server);
        let del = pod.del_and_hold();
        lab::stop_dropping();
        assert_eq!(del.finish().number("flowsReset"), 1);
        assert_eq!([&unknown, &seen].map(|peer| was_reset(&peer.stream)), [false, true]);
    });
}
