//! A rolling update under load, with no hook, a sleep and the gate.

use std::{
    net::{SocketAddr, TcpStream},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use drain_tests::{
    cluster::{self, Cluster, PodSpec, kubectl},
    http,
    shell::sh,
};

use crate::stats::{Samples, in_turn, ratio_at_most, target};

const CLIENTS: u32 = 10;
const REQUESTS_A_SECOND: u32 = 190;

struct Case {
    name: &'static str,
    keeps_alive: bool,
    hook: fn(PodSpec) -> PodSpec,
    rollouts: usize,
}

const CASES: [Case; 7] = [
    Case { name: "keep-alive-gate", keeps_alive: true, hook: |pod| pod.gate(""), rollouts: 20 },
    Case { name: "keep-alive-sleep-15", keeps_alive: true, hook: |pod| pod.sleep(15), rollouts: 3 },
    Case { name: "keep-alive-no-hook", keeps_alive: true, hook: |pod| pod, rollouts: 3 },
    Case {
        name: "keep-alive-leave",
        keeps_alive: true,
        hook: |pod| pod.gate("?keepAlive=leave"),
        rollouts: 3,
    },
    Case { name: "gate", keeps_alive: false, hook: |pod| pod.gate(""), rollouts: 3 },
    Case { name: "sleep-15", keeps_alive: false, hook: |pod| pod.sleep(15), rollouts: 3 },
    Case { name: "no-hook", keeps_alive: false, hook: |pod| pod, rollouts: 3 },
];

pub fn run() {
    let cluster = Cluster::with_chart(&[]);
    let mut seconds: [Samples; 7] = Default::default();
    let mut failures: [Vec<usize>; 7] = Default::default();
    let mut requests = [0; 7];
    for (turn, index) in in_turn::<7>(CASES[0].rollouts).enumerate() {
        let case = &CASES[index];
        if failures[index].len() == case.rollouts {
            continue;
        }
        // New pods each time, because a gate would take the time between rollouts for sparse traffic.
        let (name, port) = (format!("{}-{turn}", case.name), 30080 + turn as u16);
        let address = cluster::deploy((case.hook)(PodSpec::new(&name, "workload")), 2, port);
        let (is_over, sent, failed) =
            (AtomicBool::new(false), AtomicUsize::new(0), AtomicUsize::new(0));
        thread::scope(|scope| {
            for _ in 0..CLIENTS {
                scope.spawn(|| {
                    cluster
                        .client
                        .enter(|| client(address, case.keeps_alive, &is_over, &sent, &failed))
                });
            }
            seconds[index].push(cluster::roll(&name));
            sleep(Duration::from_secs(2));
            is_over.store(true, Ordering::Relaxed);
        });
        kubectl(&format!("delete deployment/{name} service/{name} --wait=false"));
        failures[index].push(failed.into_inner());
        requests[index] += sent.into_inner();
    }

    println!("| case | requests | failed in each rollout | old pods gone after, s |");
    for (index, case) in CASES.iter().enumerate() {
        println!(
            "| {} | {} | {:?} | {:.1} |",
            case.name, requests[index], failures[index], seconds[index]
        );
    }
    for gate in [0, 4] {
        let name = CASES[gate].name;
        target(
            format_args!("{name} fails no request"),
            failures[gate].iter().all(|&failed| failed == 0),
        );
        ratio_at_most(
            &format!("{name}'s time to the sleep's"),
            &seconds[gate],
            &seconds[gate + 1],
            0.333,
        );
    }
    print!(
        "the agent in its pod: {}",
        sh("grep -h VmHWM $(grep -l '^Name:.drain-agent' /proc/[0-9]*/status 2>/dev/null)")
    );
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
