//! A listener outside the containers goes on accepting while DEL runs.

use std::{
    net::TcpStream,
    thread::{self, sleep},
    time::Duration,
};

use drain_tests::{
    lab::{self, FAMILIES, Family},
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
                // The last attempt is reset too, if the pod had answered it and the answer was lost.
                let unheard = log.number("flowsReset").checked_sub(clients.len());
                assert!(hung == 0 && matches!(unheard, Some(0 | 1)), "{hung} hung, {log:?}");
            } else {
                assert_eq!(hung, clients.len());
            }
        }
    });
}

#[test]
fn a_client_whose_handshake_is_not_complete_in_the_pod_is_reset() {
    on_node(|lab| {
        for lab in [lab, &lab.with_mesh()] {
            for (family, reset) in FAMILIES.into_iter().flat_map(|one| [(one, false), (one, true)])
            {
                let pod = lab.pod_with("web", json!({"reset": reset}));
                let (_listener, address) = pod.listen(family);
                // As if its last ACK were still on its way.
                lab::drop_forwarded("iifname uplink tcp flags == ack");
                let client = lab::dial(&lab.client, address);
                assert!(pod.netns.sh("ss -tnH state syn-recv").contains(':'));

                let log = pod.del().finish();
                assert!(lab::stop_dropping() > 0);
                assert_eq!(
                    (end_of(&client), log.number("flowsReset"), log.number("flowsNotReset")),
                    (if reset { End::Reset } else { End::Hung }, reset.into(), 0),
                    "{log:?}"
                );
            }
        }
    });
}
