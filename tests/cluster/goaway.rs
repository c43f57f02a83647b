//! Real peers that a GOAWAY can harm, in rollouts through a Service, with the sleep as their control.

use std::{
    thread::{self, sleep},
    time::Duration,
};

use drain_tests::{
    agent,
    cluster::{self, Cluster, Dns, PodSpec},
    isolated,
    peers::{Caller, Client, Server, call_all},
    shell::succeed,
};

use crate::{against_sleep_of_20, side_by_side};

/// Each client begins a call once a second, until the old pod has been terminating for 5 s. Gives
/// the calls that failed, and the old pod's name.
fn roll(
    cluster: &Cluster,
    dns: &Dns,
    pod: PodSpec,
    clients: &[Client],
    node_port: u16,
) -> (Vec<String>, String) {
    let app = pod.name().to_owned();
    cluster::deploy(pod, 1, node_port);
    let (address, old) = (dns.await_name(&app), cluster.await_pod(&app).name);
    let mut callers =
        cluster.client.enter(|| Vec::from_iter(clients.iter().map(|it| it.start(&address))));
    assert_eq!(call_all(&mut callers, 0), [""; 0]);
    let is_terminating = || {
        cluster::get(&format!("pods/{old}"))
            .is_none_or(|pod| !pod["metadata"]["deletionTimestamp"].is_null())
    };
    thread::scope(|scope| {
        let rollout = scope.spawn(|| cluster::roll(&app));
        let mut seconds_left = 5;
        while seconds_left > 0 {
            for (caller, &client) in callers.iter_mut().zip(clients) {
                caller.begin(match client {
                    // It is harmed by a GOAWAY that comes while it is idle.
                    Client::Httpx => 0,
                    // It sends one POST at a time.
                    Client::Undici | Client::TunedUndici => 1,
                    _ => 3,
                });
            }
            sleep(Duration::from_secs(1));
            seconds_left -= u32::from(is_terminating() || rollout.is_finished());
        }
    });
    (callers.iter_mut().flat_map(Caller::finish).collect(), old)
}

fn with_cluster(scenario: impl FnOnce(&Cluster, &Dns)) {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        cluster::allow_privileged_pods();
        scenario(&cluster, &Dns::start());
    });
}

fn pod(server: Server) -> PodSpec {
    PodSpec::new(&format!("{server:?}").to_lowercase(), "workload").grpc(&server.words())
}

/// `moved` is how many of the clients the gate moves.
fn compare(cluster: &Cluster, dns: &Dns, server: Server, clients: &[Client], moved: u64) {
    let failures = against_sleep_of_20(pod(server), |pod, has_gate| {
        let node_port = 30080 + 2 * server as u16 + u16::from(has_gate);
        let (failures, old) = roll(cluster, dns, pod, clients, node_port);
        if has_gate {
            let gate = agent::gate(&old);
            assert!(gate["connectionsMoved"].as_u64() >= Some(moved), "{gate}");
        }
        failures
    });
    assert_eq!(failures, [[""; 0]; 2]);
}

#[test]
fn tomcat_keeps_the_calls_of_node_grpc_js_httpx_and_undici() {
    use Client::{GrpcJs, Httpx, Node, Undici};

    with_cluster(|cluster, dns| {
        compare(cluster, dns, Server::Tomcat, &[Node, GrpcJs, Httpx, Undici], 2)
    });
}

#[test]
fn so_do_hypercorn_and_grpclib() {
    with_cluster(|cluster, dns| {
        side_by_side(&[&|| compare(cluster, dns, Server::Hypercorn, &[Client::Node], 0), &|| {
            compare(cluster, dns, Server::Grpclib, &[Client::Node, Client::GrpcJs], 0)
        }]);
    });
}

#[test]
fn calls_that_an_unknown_client_drops_are_reported_and_the_advice_saves_them() {
    with_cluster(|cluster, dns| {
        let play = |name, query, node_port| {
            let pod = PodSpec::new(name, "workload").grpc(&Server::Go.words()).gate(query);
            roll(cluster, dns, pod, &[Client::TunedUndici], node_port)
        };
        side_by_side(&[
            &|| {
                let (failures, old) = play("told", "", 30080);
                let (drain, gate) = (agent::drain(&old), agent::gate(&old));
                assert!(!failures.is_empty());
                assert_eq!([&drain["requestsCut"], &drain["requestsDropped"]], [failures.len(); 2]);
                assert_eq!(gate["outcome"], "slept");
                let report = succeed(&mut cluster::plugin("report deployment/told"));
                assert!(report.contains("give its gate keepAlive=http1"), "{report}");
                crate::shop::paste(&report);
                let template =
                    cluster::kubectl("get deployment/told --output=jsonpath={.spec.template}");
                assert!(template.contains(r#""/cni-drain?keepAlive=http1""#), "{template}");
            },
            &|| assert_eq!(play("advised", "?keepAlive=http1", 30081).0, [""; 0]),
        ]);
    });
}
