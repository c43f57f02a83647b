//! Real gRPC and HTTP/2 clients call through each kind of balancer while real servers are replaced.

use std::{
    net::SocketAddr, process::Child, sync::atomic::AtomicBool, thread::sleep, time::Duration,
};

use drain_tests::{
    agent,
    clients::{Client, failures_during},
    cluster::{self, Balancer, Cluster, HTTP_PORT, PodSpec, kubectl},
    debian, isolated,
    load::beside,
    nginx,
    shell::{eventually, kill, wait_for},
};

use crate::side_by_side;

/// How late one of the balancers hears of a deletion.
const LAG: Duration = Duration::from_secs(5);

/// It keeps its connections to the Service, and repeats no call.
fn start_nginx(service: SocketAddr) -> (SocketAddr, Child) {
    let address = SocketAddr::from(([127, 0, 0, 1], service.port() - 1000));
    let http = format!(
        "upstream pool {{ server {service}; keepalive 4; }}
        server {{ listen {address} http2; location / {{ grpc_pass pool; grpc_next_upstream off; }} }}"
    );
    (address, nginx::start(address, &http))
}

/// The address of a pod that is ready, and is not being deleted.
fn endpoint(app: &str) -> SocketAddr {
    wait_for("an endpoint", || {
        let pods = cluster::pods_of(app);
        let mut ready = pods.iter().filter(|pod| cluster::is_ready(pod));
        let pod = ready.find(|pod| pod["metadata"]["deletionTimestamp"].is_null())?;
        Some(SocketAddr::new(pod["status"]["podIP"].as_str()?.parse().ok()?, HTTP_PORT))
    })
}

/// The calls that failed during one rolling update, each with its client.
fn failures_in_a_rollout(cluster: &Cluster, pod: PodSpec, node_port: u16) -> Vec<String> {
    let app = pod.name().to_owned();
    let service = cluster::deploy(pod, 1, node_port);
    let late = Balancer::new(&cluster.client, endpoint(&app));
    let hear_late = |_: &AtomicBool| {
        eventually("the deletion", || {
            kubectl(&format!("get pods --selector=app={app}")).contains("Terminating")
        });
        sleep(LAG);
        late.route(endpoint(&app));
    };

    let grpcio = |name, target: String| {
        Client::start(name, &format!("python3 /tmp/fixtures/grpc_client.py {target}"))
    };
    let (through_nginx, nginx) = cluster.client.enter(|| start_nginx(service));
    let clients = cluster.client.enter(|| {
        [
            grpcio("grpcio", format!("ipv4:{service}")),
            grpcio("late", format!("ipv4:{}", late.address)),
            grpcio("nginx", format!("ipv4:{through_nginx}")),
            Client::start("grpc-js", &format!("node /tmp/fixtures/grpc.js {service}")),
            Client::start("node", &format!("node /tmp/fixtures/http2-calls.js {service}")),
        ]
    });
    let failures = failures_during(clients, || _ = beside(1, hear_late, || cluster::roll(&app)));
    kill(nginx);
    failures
}

fn compare(server: &str) {
    isolated(|| {
        debian::mount();
        let cluster = Cluster::with_chart(&[]);
        cluster::allow_privileged_pods();
        let pod = |name| PodSpec::new(name, "workload").grpc(server);
        side_by_side(&[
            &|| {
                let failures = failures_in_a_rollout(&cluster, pod("sleep").sleep(15), 30080);
                println!("with the sleep: {failures:#?}");
                assert!(!failures.is_empty());
            },
            &|| assert_eq!(failures_in_a_rollout(&cluster, pod("gate").gate(""), 30081), [""; 0]),
        ]);
        let gate = agent::list(&["history"], "gates").remove(0);
        println!("{gate}");
        assert!(
            gate["connectionsMoved"].as_u64() >= Some(5) && gate["connectionsNotMoved"] == 0,
            "{gate}"
        );
    });
}

#[test]
fn no_call_to_grpcio_fails() {
    compare("python3 /tmp/fixtures/grpc_server.py");
}

#[test]
fn no_call_to_grpc_js_fails() {
    compare("node /tmp/fixtures/grpc.js");
}
