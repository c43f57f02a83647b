//! A listener outside the containers goes on accepting while DEL runs.

use std::{
    net::TcpStream,
    thread::{self, sleep},
    time::Duration,
};

use drain_tests::{
    lab::Family,
    shell::eventually,
    traffic::{End, end_of},
};
use serde_json::json;

use crate::on_node;

#[test]
fn connections_that_are_accepted_during_the_reset_are_reset_too() {
    on_node(|lab| {
        for (family, reset) in [(Family::V4, false), (Family::V4, true), (Family::V6, true)] {
            let pod = lab.pod_with("web", json!({"reset": reset}));
            // The kernel accepts for it, up to its backlog.
            let (_listener, address) = pod.listen(family);
            let dial = || {
                sleep(Duration::from_micros(500));
                TcpStream::connect_timeout(&address, Duration::from_secs(2)).ok()
            };
            let (clients, log) = thread::scope(|scope| {
                let dialler = scope.spawn(|| {
                    lab.client.enter(|| std::iter::from_fn(dial).take(4000).collect::<Vec<_>>())
                });
                eventually("connections", || pod.flows_by_ss() >= 50);
                let log = pod.del().finish();
                (dialler.join().unwrap(), log)
            });
            let hung = clients.iter().filter(|client| end_of(client) == End::Hung).count();
            if reset {
                assert_eq!((hung, log.number("flowsReset")), (0, clients.len()), "{log:?}");
            } else {
                assert_eq!(hung, clients.len());
            }
        }
    });
}
