//! A namespace of real programs with no hooks, rolled with no label, with `sleep 5` and with the label.

use std::{thread, time::Duration};

use drain_tests::{
    clients::{Client, failures_during},
    cluster::{self, Cluster, HTTP_PORT, NODE_IP, PodSpec, kubectl},
    debian,
    shell::kill,
};
use serde_json::json;

use crate::stats::target;

const ROUNDS: usize = 3;
const QUEUE_PORT: u16 = 6379;

type Variant = fn(PodSpec) -> PodSpec;

/// In the order of the table's columns.
const VARIANTS: [(&str, Variant); 3] =
    [("none", |pod| pod), ("sleep", |pod| pod.sleep(5)), ("label", |pod| pod.labelled("enabled"))];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Traffic {
    Cleartext,
    Other,
    /// It has no Service, and takes its work from a queue on the node.
    Jobs,
}

struct Program {
    name: &'static str,
    traffic: Traffic,
    /// `None` for the image of nginx.
    server: Option<String>,
    /// `HOST` and `PORT` stand for the Service's.
    client: &'static str,
}

#[derive(Clone, Copy, Default)]
struct Cost {
    failures: usize,
    seconds: f64,
}

fn programs() -> [Program; 9] {
    use Traffic::{Cleartext, Jobs, Other};

    let program = |name, traffic, server: &str, client| {
        let server = Some(server.replace("./", "/tmp/fixtures/"));
        Program { name, traffic, server, client }
    };
    [
        Program { server: None, ..program("nginx", Cleartext, "", "python3 ./post.py HOST:PORT") },
        program("node", Cleartext, "node ./server.js", "python3 ./post.py HOST:PORT"),
        program("python", Cleartext, "python3 ./server.py", "node ./post.js HOST:PORT"),
        program(
            "grpcio",
            Cleartext,
            "python3 ./grpc_server.py",
            "python3 ./grpc_client.py ipv4:HOST:PORT",
        ),
        program(
            "grpc-js",
            Cleartext,
            "node ./shop-server.js grpc 8080",
            "node ./shop-client.js grpc HOST PORT",
        ),
        program(
            "tls",
            Other,
            "node ./shop-server.js tls 8080",
            "node ./shop-client.js tls HOST PORT",
        ),
        program(
            "websocket",
            Other,
            "node ./shop-server.js http 8080",
            "node ./shop-client.js websocket HOST PORT",
        ),
        program(
            "redis",
            Other,
            &debian::redis(HTTP_PORT),
            "python3 ./redis_peer.py count HOST PORT",
        ),
        program(
            "worker",
            Jobs,
            "python3 ./redis_peer.py work",
            "python3 ./redis_peer.py order HOST PORT",
        ),
    ]
}

impl Program {
    fn roll(&self, cluster: &Cluster, variant: Variant, app: &str, node_port: u16) -> Cost {
        let pod = |words: &str| PodSpec::new(app, "workload").debian(words);
        let port = match &self.server {
            Some(worker) if self.traffic == Traffic::Jobs => {
                let probe = json!({"exec": {"command": ["true"]}, "periodSeconds": 1});
                let pod = pod(&format!("{worker} {NODE_IP} {QUEUE_PORT} {app}"));
                cluster::create_deployment(variant(pod.container("readinessProbe", probe)), 1);
                format!("{QUEUE_PORT} {app}")
            }
            server => {
                let pod = server.as_deref().map_or_else(|| PodSpec::new(app, "nginx-abrupt"), pod);
                cluster::deploy(variant(pod.tcp_probe()), 1, node_port).port().to_string()
            }
        };
        let words = self.client.replace("./", "/tmp/fixtures/");
        let words = words.replace("HOST", &NODE_IP.to_string()).replace("PORT", &port);
        let mut seconds = 0.0;
        let client = cluster.client.enter(|| Client::start(self.name, &words));
        let failures = failures_during([client], || {
            seconds = cluster::roll(app);
            // A request that is lost with its pod shows only later.
            thread::sleep(Duration::from_secs(1));
        });
        kubectl(&format!("delete deployment/{app} service/{app} --wait=false --ignore-not-found"));
        Cost { failures: failures.len(), seconds }
    }
}

pub fn run() {
    let queue = debian::start(&debian::redis(QUEUE_PORT));
    let cluster = &Cluster::with_chart(&["gate.inject=true"]);
    cluster::allow_privileged_pods();
    let (programs, mut ports) = (programs(), 30080..);
    let mut costs = programs.each_ref().map(|_| [Cost::default(); 3]);
    for _ in 0..ROUNDS {
        for (program, sums) in programs.iter().zip(&mut costs) {
            // The three run at once, so that they meet the same load.
            thread::scope(|scope| {
                for (((name, variant), sum), port) in VARIANTS.into_iter().zip(sums).zip(&mut ports)
                {
                    scope.spawn(move || {
                        let app = format!("{}-{name}-{port}", program.name);
                        let Cost { failures, seconds } = program.roll(cluster, variant, &app, port);
                        sum.failures += failures;
                        sum.seconds += seconds / ROUNDS as f64;
                    });
                }
            });
        }
    }
    kill(queue);

    println!(
        "| program | failed in {ROUNDS} rollouts: no label, sleep 5, label | mean seconds until the old pod had gone |"
    );
    for (program, costs) in programs.iter().zip(costs) {
        let (failures, seconds) = (costs.map(|it| it.failures), costs.map(|it| it.seconds));
        println!("| {} | {failures:?} | {seconds:.1?} |", program.name);
    }
    for (Program { name, traffic, .. }, [_, sleep, label]) in programs.iter().zip(costs) {
        let most = if *traffic == Traffic::Cleartext { 0 } else { sleep.failures };
        target(
            format_args!("the label fails {} of {name}'s, at most {most}", label.failures),
            label.failures <= most,
        );
    }
    let added = |variant: usize| {
        costs.iter().map(|it| it[variant].seconds - it[0].seconds).sum::<f64>() / costs.len() as f64
    };
    println!("the sleep adds {:.2} s a pod", added(1));
    target(format_args!("the label adds {:.2} s a pod, at most 2.5", added(2)), added(2) <= 2.5);
}
