//! Connections that begin with a header of the PROXY protocol.

use std::io::Write;

use drain_tests::{
    exchanges::DECOY,
    gate::{ENDLESS, Hook},
    http,
    http2::{Connection, PREFACE, SETTINGS, frame, read_frame},
    lab::{Family, Pod},
    shell::{PATIENCE, eventually},
};

use crate::{shifter::assert_whole, with_gates};

const HEADERS: [&[u8]; 2] = [
    b"PROXY TCP4 192.0.2.9 10.0.0.2 40000 80\r\n",
    b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x10\xc0\0\x02\x09\n\0\0\x02\x9c\x40\0\x50\x04\0\x01\n",
];

/// Also gives what is still to be sent of the header, with the client's first bytes.
fn connect(pod: &Pod, header: &'static [u8], is_alone: bool) -> (Connection, &'static [u8]) {
    let (server, client) = pod.connect(Family::V4);
    client.stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut connection = Connection { server, client };
    is_alone.then(|| connection.say(header));
    (connection, if is_alone { &[] } else { header })
}

fn cases() -> impl Iterator<Item = (&'static [u8], bool)> {
    HEADERS.into_iter().flat_map(|header| [(header, true), (header, false)])
}

#[test]
fn http1_clients_are_told_to_close() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let _hook = Hook::start(&pod);
        for (header, is_alone) in cases() {
            let (mut connection, mut rest) = connect(&pod, header, is_alone);
            eventually("the line", || {
                connection.say(&[std::mem::take(&mut rest), b"GET / HTTP/1.1\r\n\r\n"].concat());
                connection.server.write_all(DECOY.as_bytes()).unwrap();
                http::receive(&mut connection.client.stream).unwrap().closes
            });
        }
    });
}

#[test]
fn http2_clients_get_their_goaway_whoever_speaks_first() {
    with_gates(&[("web", "sleep=50m&quiet=200ms&requestTimeout=50m")], |lab, _agent| {
        let (pod, settings) = (lab.gated_pod("web"), frame(SETTINGS, 0, 0, &[]));
        let open = |((header, is_alone), is_server_first)| {
            let (mut connection, rest) = connect(&pod, header, is_alone);
            let greet = |connection: &mut Connection| {
                connection.server.write_all(&settings).unwrap();
                assert_eq!(read_frame(&mut connection.client.stream).unwrap(), settings);
            };
            if is_server_first {
                greet(&mut connection);
            }
            connection.say(&[rest, PREFACE, &settings].concat());
            if !is_server_first {
                greet(&mut connection);
            }
            connection
        };
        let connections =
            Vec::from_iter(cases().flat_map(|case| [(case, true), (case, false)]).map(open));
        // It ends only if each connection is known to be settled.
        let gate = Hook::call(&pod).gate();
        assert!(gate["outcome"] == "drained" && gate["connectionsMoved"] == 8, "{gate}");
        for mut connection in connections {
            connection.await_goaway();
            assert_whole(connection);
        }
    });
}
