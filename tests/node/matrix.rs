//! Real HTTP/2 clients, crossed with real servers, under a gate.

use std::{
    io::{self, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use drain_tests::{
    debian,
    gate::{ENDLESS, Hook},
    http2::{self, Connection},
    lab::Family,
    peers::{Client, Server, call_all},
    shell::kill,
};

use crate::{on_node, with_gates};

const CLIENTS: [Client; 6] =
    [Client::Node, Client::GrpcJs, Client::Grpcio, Client::Go, Client::Httpx, Client::Undici];

/// A new connection is told after one second of it.
const LONG_CALL_SECONDS: u32 = 4;

/// Under a sleep nothing happens to a connection, so it serves each of these calls.
fn cross(server: Server, clients_told: u64) {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        let process = pod.netns.enter(|| debian::start(&server.words()));
        let address = SocketAddr::new(pod.ip(Family::V4), 8080);
        let clients = CLIENTS.into_iter().filter(|&client| server.can_serve(client));
        let mut callers = lab.client.enter(|| Vec::from_iter(clients.map(|it| it.start(address))));
        assert_eq!(call_all(&mut callers, 0), [""; 0], "before the gate");

        let hook = Hook::start(&pod);
        let mut younger = Connection::open(&pod, Family::V4);
        younger.await_goaway();
        assert_eq!(call_all(&mut callers, 0), [""; 0], "after a GOAWAY with no call running");
        assert_eq!(call_all(&mut callers, LONG_CALL_SECONDS), [""; 0], "with a call running");
        assert_eq!(call_all(&mut callers, 0), [""; 0], "after that");

        let gate = hook.release();
        assert!(gate["connectionsMoved"].as_u64() > Some(2 * clients_told), "{gate}");
        assert_eq!(
            gate["notMoved"]["harmfulGoaway"],
            callers.len() as u64 - clients_told,
            "{gate}"
        );
        kill(process);
    });
}

#[test]
fn no_call_to_node_fails() {
    cross(Server::Node, 4);
}

#[test]
fn no_call_to_grpcio_fails() {
    cross(Server::Grpcio, 4);
}

#[test]
fn no_call_to_go_fails() {
    cross(Server::Go, 4);
}

#[test]
fn no_call_to_tomcat_fails() {
    cross(Server::Tomcat, 4);
}

#[test]
fn no_call_to_hypercorn_fails() {
    cross(Server::Hypercorn, 0);
}

#[test]
fn no_call_to_grpclib_fails() {
    cross(Server::Grpclib, 0);
}

/// Passes one connection on. Gives its client's end, into which whole frames can be written.
fn relay(listener: &TcpListener, to: SocketAddr) -> Arc<Mutex<TcpStream>> {
    let (mut client, mut server) = (listener.accept().unwrap().0, TcpStream::connect(to).unwrap());
    let (to_client, mut to_server) =
        (Arc::new(Mutex::new(client.try_clone().unwrap())), server.try_clone().unwrap());
    let shared = to_client.clone();
    thread::spawn(move || io::copy(&mut client, &mut to_server));
    thread::spawn(move || {
        while let Ok(frame) = http2::read_frame(&mut server) {
            let _ = shared.lock().unwrap().write_all(&frame);
        }
        shared.lock().unwrap().shutdown(Shutdown::Both)
    });
    to_client
}

/// The control: the same GOAWAY with none of the remedies.
#[test]
fn a_plain_goaway_fails_these_pairs() {
    on_node(|lab| {
        let pairs = [
            (Server::Tomcat, Client::Node),
            (Server::Hypercorn, Client::Node),
            (Server::Grpclib, Client::GrpcJs),
            (Server::Go, Client::Httpx),
            (Server::Go, Client::Undici),
        ];
        for (number, (server, client)) in pairs.into_iter().enumerate() {
            let pod = lab.pod(&format!("web{number}"));
            let process = pod.netns.enter(|| debian::start(&server.words()));
            lab.client.enter(|| {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                let mut caller = client.start(listener.local_addr().unwrap());
                caller.begin(0);
                let to_client = relay(&listener, (pod.ip(Family::V4), 8080).into());
                assert_eq!(caller.finish(), [""; 0]);
                drop(listener);
                caller.begin(LONG_CALL_SECONDS);
                thread::sleep(Duration::from_secs(1));
                to_client.lock().unwrap().write_all(&http2::goaway()).unwrap();
                assert_eq!(caller.finish().len(), 1, "{server:?} and {client:?}");
            });
            kill(process);
        }
    });
}
