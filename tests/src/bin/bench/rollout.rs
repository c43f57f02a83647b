//! A rolling update under load, with no hook, a sleep and the gate.

use std::{net::SocketAddr, thread::sleep, time::Duration};

use drain_tests::{
    clients::Client,
    cluster::{self, Cluster, PodSpec, kubectl},
    debian,
    load::{Load, Tally},
    posts::{Rollout, Server},
    shell::sh,
};
use serde_json::json;

use crate::stats::{Samples, in_turn, ratio_at_most, target};

#[derive(Clone, Copy)]
enum Clients {
    NewConnections,
    KeepAlive,
    Grpc,
}

/// Its name, its clients, its pod and how many rollouts it gets.
type Case = (&'static str, Clients, fn(PodSpec) -> PodSpec, usize);

const MOST_ROLLOUTS: usize = 20;
const GRPC_SERVER: &str = "python3 /tmp/fixtures/grpc_server.py";

pub fn http1() {
    use Clients::{KeepAlive, NewConnections};

    let cases: [Case; 8] = [
        ("keep-alive-gate", KeepAlive, |pod| pod.gate(""), MOST_ROLLOUTS),
        ("keep-alive-sleep-15", KeepAlive, |pod| pod.sleep(15), 3),
        ("keep-alive-no-hook", KeepAlive, |pod| pod, 3),
        ("keep-alive-leave", KeepAlive, |pod| pod.gate("?keepAlive=leave"), 3),
        ("gate", NewConnections, |pod| pod.gate(""), 3),
        ("sleep-15", NewConnections, |pod| pod.sleep(15), 3),
        ("no-hook", NewConnections, |pod| pod, 3),
        ("sleep-15-labelled", NewConnections, labelled, 3),
    ];
    run(&Cluster::with_chart(&["gate.inject=true"]), cases, &[(0, 1), (4, 5), (7, 5)]);
}

pub fn grpc() {
    let cases: [Case; 4] = [
        ("gate", Clients::Grpc, |pod| pod.grpc(GRPC_SERVER).gate(""), MOST_ROLLOUTS),
        ("sleep-15", Clients::Grpc, |pod| pod.grpc(GRPC_SERVER).sleep(15), 3),
        ("no-hook", Clients::Grpc, |pod| pod.grpc(GRPC_SERVER), 3),
        ("graceful", Clients::Grpc, |pod| pod.grpc(&format!("{GRPC_SERVER} graceful")), 3),
    ];
    debian::mount();
    let cluster = Cluster::with_chart(&[]);
    cluster::allow_privileged_pods();
    run(&cluster, cases, &[(0, 1)]);
}

pub fn servers() {
    let cluster = Cluster::with_chart(&[]);
    cluster::allow_privileged_pods();
    let mut ports = 30080..;
    println!(
        "| server | failed in each rollout: the gate, sleep 15 | old pod gone after, s: the same |"
    );
    for server in [Server::Puma, Server::Netty, Server::NginxBehindHaproxy] {
        let (mut failed, mut times): ([Vec<_>; 2], [Samples; 2]) = Default::default();
        for (which, port) in in_turn::<2>(2).zip(&mut ports) {
            let name = format!("server-{port}");
            let pod =
                if which == 0 { server.pod(&name).gate("") } else { server.pod(&name).sleep(15) };
            let Rollout { failures, seconds } = server.roll(&cluster, pod, port);
            failed[which].push(failures.len());
            times[which].push(seconds);
            kubectl(&format!("delete deployment/{name} service/{name} --wait=false"));
        }
        println!("| {server:?} | {failed:?} | {:.1}, {:.1} |", times[0], times[1]);
        target("the gate fails no request", failed[0].iter().all(|&count| count == 0));
        ratio_at_most("its time to the sleep's", &times[0], &times[1], 0.333);
    }
}

fn labelled(pod: PodSpec) -> PodSpec {
    let pod = pod.sleep(15).container("ports", json!([{"containerPort": cluster::HTTP_PORT}]));
    pod.labelled("replace-sleep")
}

impl Clients {
    fn during(self, cluster: &Cluster, address: SocketAddr, work: impl FnOnce()) -> Tally {
        if !matches!(self, Self::Grpc) {
            let (interval, keeps_alive) =
                (Duration::from_millis(50), matches!(self, Self::KeepAlive));
            let load = Load { clients: 10, interval, path: "/", keeps_alive };
            return load.during(&cluster.client, address, work).1;
        }
        let words = format!("python3 /tmp/fixtures/grpc_client.py ipv4:{address}");
        let clients = cluster.client.enter(|| [(); 4].map(|()| Client::start("grpcio", &words)));
        clients.iter().for_each(Client::await_more_requests);
        work();
        clients.map(|client| client.stop().0).into_iter().sum()
    }
}

/// `rivals` pairs each gate with the sleep that it must beat, by their places in `cases`.
fn run<const N: usize>(cluster: &Cluster, cases: [Case; N], rivals: &[(usize, usize)]) {
    let mut seconds = cases.map(|_| Samples::default());
    let mut tallies = cases.map(|_| Vec::new());
    for (turn, index) in in_turn::<N>(MOST_ROLLOUTS).enumerate() {
        let (name, clients, pod, rollouts) = cases[index];
        if tallies[index].len() == rollouts {
            continue;
        }
        // New pods each time, because a gate would take the time between rollouts for sparse traffic.
        let (name, port) = (format!("{name}-{turn}"), 30080 + turn as u16);
        let address = cluster::deploy(pod(PodSpec::new(&name, "workload")), 2, port);
        tallies[index].push(clients.during(cluster, address, || {
            seconds[index].push(cluster::roll(&name));
            // A request that is lost with its pod shows only later.
            sleep(Duration::from_secs(2));
        }));
        kubectl(&format!("delete deployment/{name} service/{name} --wait=false"));
    }

    println!("| case | requests | failed in each rollout | old pods gone after, s |");
    for (((name, ..), tallies), seconds) in cases.iter().zip(&tallies).zip(&seconds) {
        let requests = tallies.iter().copied().sum::<Tally>().sent;
        let failures = Vec::from_iter(tallies.iter().map(|tally| tally.failed));
        println!("| {name} | {requests} | {failures:?} | {seconds:.1} |");
    }
    for &(gate, sleep) in rivals {
        let name = cases[gate].0;
        target(
            format_args!("{name} fails no request"),
            tallies[gate].iter().all(|tally| tally.failed == 0),
        );
        ratio_at_most(
            &format!("{name}'s time to the sleep's"),
            &seconds[gate],
            &seconds[sleep],
            0.333,
        );
    }
    print!(
        "the agent in its pod: {}",
        sh("grep -h VmHWM $(grep -l '^Name:.drain-agent' /proc/[0-9]*/status 2>/dev/null)")
    );
}
