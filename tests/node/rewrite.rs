//! What a running gate changes on the wire: one header line, and nothing else.

use std::{
    fs::File,
    io::{Read, Seek, Write},
    net::{TcpListener, TcpStream},
    thread,
};

use drain_tests::{
    agent,
    exchanges::{DECOY, Exchange},
    gate::{ENDLESS, Hook},
    http,
    lab::{self, FAMILIES, Family, Pod},
    shell::{PATIENCE, eventually, sh},
};
use fastrand::Rng;
use nix::sys::sendfile::sendfile;
use serde_json::json;

use crate::with_gates;

const CONNECTIONS: u64 = 20;
const EXCHANGES_EACH: usize = 15;

pub fn connect(pod: &Pod, family: Family) -> (TcpStream, TcpStream) {
    let (server, download) = pod.connect(family);
    (server, download.stream)
}

/// Sends a request and this response, and gives what arrived of the latter.
fn exchange(
    (server, client): &mut (TcpStream, TcpStream),
    request: &str,
    response: &str,
) -> String {
    let pass = |from: &mut TcpStream, to: &mut TcpStream, text: &str| {
        let mut received = vec![0; text.len()];
        from.write_all(text.as_bytes()).and_then(|()| to.read_exact(&mut received)).unwrap();
        String::from_utf8(received).unwrap()
    };
    assert_eq!(pass(client, server, request), request);
    pass(server, client, response)
}

const GET: &str = "GET / HTTP/1.1\r\n\r\n";

pub fn is_told(pair: &mut (TcpStream, TcpStream)) -> bool {
    let received = exchange(pair, GET, DECOY);
    assert!(received == DECOY || received == DECOY.replace(": keep-alive", ":      close"));
    received != DECOY
}

/// Returns once responses from the port of `pair` are being changed.
pub fn start_hook(pod: &Pod, pair: &mut (TcpStream, TcpStream)) -> Hook {
    let hook = Hook::start(pod);
    eventually("a response that says close", || is_told(pair));
    hook
}

fn serve(mut stream: TcpStream, exchanges: &[Exchange], from_file: bool) {
    let mut file = tempfile::tempfile_in("/run").unwrap();
    let mut send = |stream: &mut TcpStream, bytes: &[u8]| {
        if !from_file {
            return stream.write_all(bytes).unwrap();
        }
        let mut offset = file.stream_position().unwrap().cast_signed();
        file.write_all(bytes).unwrap();
        assert_eq!(sendfile(&*stream, &file, Some(&mut offset), bytes.len()), Ok(bytes.len()));
    };
    for Exchange { request, interim, response, cuts, .. } in exchanges {
        let mut received = vec![0; request.len()];
        stream.read_exact(&mut received[..interim.0]).unwrap();
        send(&mut stream, &response[..interim.1]);
        stream.read_exact(&mut received[interim.0..]).unwrap();
        assert!(received == *request);
        cuts.windows(2).for_each(|ends| send(&mut stream, &response[ends[0]..ends[1]]));
    }
    // By then the client has all, so every page has been through the filter.
    stream.read_exact(&mut [0]).unwrap_err();
    if from_file {
        assert!(
            read_all(&mut file)
                == Vec::from_iter(exchanges.iter().flat_map(|one| one.response.clone()))
        );
    }
}

fn read_all(file: &mut File) -> Vec<u8> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    bytes
}

/// It takes no notice of `close`. Gives the number of responses that said so.
fn ask(mut stream: TcpStream, exchanges: &[Exchange]) -> usize {
    let batches = exchanges.split_inclusive(|exchange| !exchange.is_pipelined);
    let rewritten = batches.map(|batch| {
        batch.iter().for_each(|exchange| stream.write_all(&exchange.request).unwrap());
        let rewritten = batch.iter().filter(|exchange| {
            let mut received = vec![0; exchange.response.len()];
            stream.read_exact(&mut received).unwrap();
            exchange.was_rewritten(&received)
        });
        rewritten.count()
    });
    rewritten.sum()
}

#[test]
fn generated_exchanges_arrive_as_they_were_sent_but_for_one_line() {
    // `insertions` has the responses that get a line which they did not have.
    with_gates(&[("web", &format!("{ENDLESS}&keepAlive=http1"))], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let mut seed = 0;
        for (offload, segment_size) in [("on", 1400), ("on", 88), ("off", 1400), ("off", 88)] {
            // With no offload the pod splits and sums each segment after the filter, and the node checks it.
            pod.netns
                .sh(format!("ethtool --offload eth0 tx {offload} tso {offload} gso {offload}"));
            sh(format!("ethtool --offload {} rx {offload}", pod.host_interface()));
            for family in FAMILIES {
                let (listener, address) = pod.listen(family);
                socket2::SockRef::from(&listener).set_tcp_mss(segment_size).unwrap();
                let pair = |window| {
                    let client = lab::dial_with_buffer(&lab.client, address, window);
                    let (server, _) = listener.accept().unwrap();
                    for stream in [&server, &client] {
                        stream
                            .set_nodelay(true)
                            .and(stream.set_read_timeout(Some(3 * PATIENCE)))
                            .unwrap();
                    }
                    (server, client)
                };
                let hook = start_hook(&pod, &mut pair(1 << 16));
                let pairs = Vec::from_iter(
                    (0..CONNECTIONS).map(|number| pair(if number % 4 == 0 { 1 } else { 1 << 16 })),
                );
                lab::drop_forwarded("numgen random mod 100 < 3");
                let told: Vec<usize> = thread::scope(|scope| {
                    let clients = pairs.into_iter().map(|(server, client)| {
                        seed += 1;
                        let mut rng = Rng::with_seed(seed);
                        let exchanges = Vec::from_iter(
                            (0..EXCHANGES_EACH).map(|_| Exchange::generate(&mut rng)),
                        );
                        scope.spawn(move || {
                            thread::scope(|scope| {
                                scope.spawn(|| serve(server, &exchanges, rng.bool()));
                                ask(client, &exchanges)
                            })
                        })
                    });
                    Vec::from_iter(clients)
                        .into_iter()
                        .map(|client| client.join().unwrap())
                        .collect()
                });
                assert!(lab::stop_dropping() > 0);
                println!(
                    "offload {offload}, segments of {segment_size}, {family:?}: rewritten {told:?}"
                );
                assert!(told.iter().sum::<usize>() >= 10);
                // A line that was changed only in a segment that got lost would be missing here.
                let closed = 1 + told.iter().filter(|&&count| count > 0).count();
                eventually("the connections to end", || pod.flows_by_ss() == 1);
                let gate = hook.release();
                assert_eq!(gate["connectionsMoved"], closed, "{gate}");
            }
        }
    });
}

#[test]
fn a_retransmission_says_what_the_first_copy_said_whatever_the_gate_has_done_since() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        for was_running in [true, false] {
            let (listener, address) = pod.listen(Family::V4);
            let pair = || {
                let client = lab::dial(&lab.client, address);
                (listener.accept().unwrap().0, client)
            };
            let (mut server, mut client) = pair();
            let hook = was_running.then(|| start_hook(&pod, &mut pair()));
            http::send(&mut client, "/").and_then(|()| http::read_head(&mut server)).unwrap();
            lab::drop_forwarded(&format!("tcp dport {}", client.local_addr().unwrap().port()));
            server.write_all(DECOY.as_bytes()).unwrap();
            match hook {
                Some(hook) => drop(hook.release()),
                None => drop(start_hook(&pod, &mut pair())),
            }
            assert!(lab::stop_dropping() > 0);
            assert_eq!(http::receive(&mut client).unwrap().closes, was_running);
        }
    });
}

#[test]
fn nothing_changes_but_on_a_covered_port_of_a_running_gate_that_asks_for_it() {
    let queries = [
        ("web", ENDLESS),
        ("leaves", "min=50m&keepAlive=Leave"),
        ("other-port", "min=50m&ports=1"),
    ];
    with_gates(&queries, |lab, agent| {
        let pods = queries.map(|(name, _)| lab.gated_pod(name));
        let mut pairs = pods.each_ref().map(|pod| connect(pod, Family::V4));
        assert!(!is_told(&mut pairs[0]));
        let _others = [Hook::start(&pods[1]), Hook::start(&pods[2])];
        let hook = start_hook(&pods[0], &mut pairs[0]);
        assert_eq!(pairs.each_mut().map(is_told), [true, false, false]);
        hook.release();
        assert!(!is_told(&mut pairs[0]));

        let _hook = start_hook(&pods[0], &mut pairs[0]);
        drop(agent);
        eventually("the dead agent's wish to lapse", || !is_told(&mut pairs[0]));
    });
}

#[test]
fn tunnels_upgrades_and_outbound_flows_pass_unchanged_and_those_that_stay_are_counted() {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let (listener, address) = pod.listen(Family::V6);
        let pair = || {
            let client = lab::dial(&lab.client, address);
            (listener.accept().unwrap().0, client)
        };
        let mut ignores = pair();
        let hook = start_hook(&pod, &mut ignores);
        assert!(is_told(&mut ignores) && is_told(&mut pair()));
        let openings = [
            ("CONNECT shop:80 HTTP/1.1\r\n\r\n", DECOY.to_owned()),
            (GET, DECOY.replace("200", "101")),
            ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", DECOY.to_owned()),
            ("\x16\x03\x01", DECOY.to_owned()),
        ];
        let _open = openings.map(|(request, response)| {
            let mut pair = pair();
            assert_eq!(exchange(&mut pair, request, &response), response);
            assert!(!is_told(&mut pair));
            pair
        });
        let (mut bare, response) =
            (pair(), "HTTP/1.1 204 No Content\r\nConnection: Upgrade\r\n\r\n");
        assert_eq!(exchange(&mut bare, GET, response), response);

        // The pod dials out, from the very port that the gate covers.
        let far = lab.client.enter(|| TcpListener::bind("192.0.2.2:0")).unwrap();
        let (near, served) = pod.listen(Family::V4);
        let mut witness = (lab::dial(&lab.client, served), near.accept().unwrap().0);
        witness = (witness.1, witness.0);
        eventually("the new port to be covered", || is_told(&mut witness));
        socket2::SockRef::from(&witness.0).set_linger(Some(std::time::Duration::ZERO)).unwrap();
        drop((near, witness));
        let socket = pod
            .netns
            .enter(|| socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None))
            .unwrap();
        eventually("the port to be free", || {
            pod.netns.sh(format!("ss -taH sport {}", served.port())).is_empty()
        });
        socket
            .bind(&served.into())
            .and_then(|()| socket.connect(&far.local_addr()?.into()))
            .unwrap();
        assert!(!is_told(&mut (socket.into(), far.accept().unwrap().0)));

        eventually("the closed ones to go", || pod.flows_by_ss() == 7);
        let gate = hook.release();
        let not_moved = json!({"unknownProtocol": 3, "noHeader": 1, "ignored": 1, "inDoubt": 1, "noGoaway": 0, "openStreams": 0, "harmfulGoaway": 0, "noDestination": 0});
        assert_eq!((&gate["connectionsMoved"], &gate["notMoved"]), (&json!(2), &not_moved));
        assert_eq!(agent::metric("gate_connections_moved_total"), Some(2.0));
        assert_eq!(agent::metric("gate_connections_not_moved_total"), Some(6.0));
    });
}
