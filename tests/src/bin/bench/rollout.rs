//! A rolling update under load, with no hook, a sleep and the gate.

use std::{
    net::{SocketAddr, TcpStream},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use drain_tests::{
    cluster::{self, Cluster, NODE_IP, PodSpec, get, kubectl},
    http,
    shell::{eventually, sh, wait_for},
};
use serde_json::json;

use crate::stats::{Samples, in_turn, ratio_at_most, target};

const CLIENTS: u32 = 10;
const REQUESTS_A_SECOND: u32 = 190;
const ROUNDS: usize = 3;

struct Case {
    name: &'static str,
    keeps_alive: bool,
    hook: fn(PodSpec) -> PodSpec,
}

const CASES: [Case; 5] = [
    Case { name: "no-hook", keeps_alive: false, hook: |pod| pod },
    Case { name: "sleep-15", keeps_alive: false, hook: sleep_15 },
    Case { name: "gate", keeps_alive: false, hook: |pod| pod.gate("") },
    Case { name: "keep-alive-gate", keeps_alive: true, hook: |pod| pod.gate("") },
    Case { name: "keep-alive-until-idle", keeps_alive: true, hook: |pod| pod.gate("?until=idle") },
];

fn sleep_15(pod: PodSpec) -> PodSpec {
    pod.container("lifecycle", json!({"preStop": {"sleep": {"seconds": 15}}}))
}

pub fn run() {
    let cluster = Cluster::with_chart(&[]);
    let address = |case: usize| SocketAddr::from((NODE_IP, 30080 + case as u16));
    for (index, case) in CASES.iter().enumerate() {
        // The server asks a client to close a connection that is 8 s old.
        let pod = PodSpec::new(case.name, "workload")
            .container("command", json!(["workload", "serve", "8000"]))
            .readiness_probe();
        let strategy = json!({"replicas": 2, "strategy": {"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 0}}});
        cluster::create(&(case.hook)(pod).controlled_by("apps/v1", "Deployment", strategy));
        kubectl(&format!("rollout status deployment/{}", case.name));
        cluster::expose(case.name, address(index).port());
    }

    let mut seconds: [Samples; 5] = Default::default();
    let mut failures: [Vec<usize>; 5] = Default::default();
    let mut requests = [0; 5];
    for index in in_turn::<5>(ROUNDS) {
        let (is_over, sent, failed) =
            (AtomicBool::new(false), AtomicUsize::new(0), AtomicUsize::new(0));
        thread::scope(|scope| {
            for _ in 0..CLIENTS {
                scope.spawn(|| {
                    cluster.client.enter(|| {
                        client(address(index), CASES[index].keeps_alive, &is_over, &sent, &failed)
                    })
                });
            }
            seconds[index].push(roll(CASES[index].name));
            sleep(Duration::from_secs(2));
            is_over.store(true, Ordering::Relaxed);
        });
        failures[index].push(failed.into_inner());
        requests[index] += sent.into_inner();
    }

    println!("| case | requests | failed in each round | old pods gone after, s |");
    for (index, case) in CASES.iter().enumerate() {
        println!(
            "| {} | {} | {:?} | {:.1} |",
            case.name, requests[index], failures[index], seconds[index]
        );
    }
    target("the gate fails no request", failures[2] == [0; ROUNDS]);
    ratio_at_most("the gate's time to the sleep's", &seconds[2], &seconds[1], 0.333);
    target("until=idle fails no keep-alive request", failures[4] == [0; ROUNDS]);
    print!(
        "the agent in its pod: {}",
        sh("grep -h VmHWM $(grep -l '^Name:.drain-agent' /proc/[0-9]*/status 2>/dev/null)")
    );
}

/// The time from the first old pod's deletion until the last one has gone.
fn roll(app: &str) -> f64 {
    let pods =
        || get(&format!("pods --selector app={app}")).unwrap()["items"].as_array().unwrap().clone();
    let old: Vec<_> = pods().iter().map(|pod| pod["metadata"]["uid"].clone()).collect();
    let running = || {
        pods()
            .into_iter()
            .filter(|pod| old.contains(&pod["metadata"]["uid"]))
            .map(|pod| pod["metadata"]["deletionTimestamp"].is_null())
    };
    kubectl(&format!("rollout restart deployment/{app}"));
    let began = wait_for("a deletion", || {
        (running().filter(|&is_running| is_running).count() < old.len()).then(Instant::now)
    });
    eventually("the old pods to go", || running().count() == 0);
    began.elapsed().as_secs_f64()
}

fn client(
    address: SocketAddr,
    keeps_alive: bool,
    is_over: &AtomicBool,
    sent: &AtomicUsize,
    failed: &AtomicUsize,
) {
    let mut kept: Option<TcpStream> = None;
    while !is_over.load(Ordering::Relaxed) {
        let next = Instant::now() + Duration::from_secs(CLIENTS.into()) / REQUESTS_A_SECOND;
        let result = kept
            .take()
            .map_or_else(|| TcpStream::connect_timeout(&address, Duration::from_secs(2)), Ok)
            .and_then(|mut stream| {
                stream.set_read_timeout(Some(Duration::from_secs(2)))?;
                let response = http::exchange(&mut stream, "/")?;
                kept = (keeps_alive && !response.closes).then_some(stream);
                Ok(())
            });
        sent.fetch_add(1, Ordering::Relaxed);
        failed.fetch_add(result.is_err().into(), Ordering::Relaxed);
        sleep(next.saturating_duration_since(Instant::now()));
    }
}
