//! Resets and holds at the largest sizes, and over a lossy path.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use drain_tests::{
    agent::{self, Agent},
    crowd::Crowd,
    lab::{self, Family, Lab},
    load::beside,
    shell::succeed,
    traffic::{End, end_of},
};
use nix::{
    sched::{CpuSet, sched_getcpu, sched_setaffinity},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use crate::{
    node::del_cpu_time,
    stats::{Samples, ratio_at_most, target},
};

pub fn many_peers() {
    let (lab, _agent) = (Lab::start(), Agent::start());
    let mut per_flow = Vec::new();
    println!(
        "| stalled peers | left hanging | DEL with a 10 s deadline, s | resetting, s | peak memory, MiB |"
    );
    for count in [5000, 20_000, 50_000] {
        let start = |keys| {
            let pod = lab.pod_with("web", keys);
            (Crowd::connect(&pod.netns, &lab.client, pod.ip(Family::V4), count, 4000), pod)
        };
        let (crowd, pod) = start(json!({}));
        let call = pod.call("DEL").spawn();
        let (status, del, mut peak) =
            (format!("/proc/{}/status", call.id()), pod.finish_after(call), 0.0);
        while let Some(kib) = peak_memory(&status) {
            peak = kib / 1024.0;
            sleep(Duration::from_millis(50));
        }
        let ((log, took), hung) = (del.finish_timed(), crowd.count_hung());

        // A release starts the resets at a known moment, and leaves them all the time they want.
        let (_crowd, pod) = start(json!({"deadline": 45}));
        let del = pod.del();
        agent::await_status("web", "held", true);
        let released = Instant::now();
        succeed(&mut agent::command(&["release", "web"]));
        del.finish();
        let (took, resetting) = (took.as_secs_f64(), released.elapsed().as_secs_f64());
        println!("| {count} | {hung} | {took:.2} | {resetting:.2} | {peak:.1} |");
        target(
            "all reset within the deadline plus 1 s",
            hung == 0 && log.number("flowsReset") == count && took <= 11.0,
        );
        per_flow.push([resetting, peak].map(|figure| figure / count as f64));
    }
    for (at, name) in ["time", "memory"].into_iter().enumerate() {
        let growth = per_flow[2][at] / per_flow[0][at];
        target(
            format_args!("{name} a flow at 50,000 is {growth:.2} of that at 5,000, at most 1.5"),
            growth <= 1.5,
        );
    }
}

/// 50,000 stalled peers, and a DEL with the default deadline that is short of CPU.
pub fn with_little_cpu() {
    const PEERS: usize = 50_000;

    let spin = |_: Pid, is_over: &AtomicBool| while !is_over.load(Ordering::Relaxed) {};
    // As a cgroup's quota does.
    let throttle = |del: Pid, is_over: &AtomicBool| {
        while !is_over.load(Ordering::Relaxed) {
            for (signal, millis) in [(Signal::SIGSTOP, 75), (Signal::SIGCONT, 25)] {
                let _ = kill(del, signal);
                sleep(Duration::from_millis(millis));
            }
        }
    };
    let (lab, _agent) = (Lab::start(), Agent::start());
    for (name, threads, hindrance) in [
        ("beside four busy loops", 4, spin as fn(Pid, &AtomicBool)),
        ("with a quarter of a core", 1, throttle),
    ] {
        let pod = lab.pod_with("web", json!({}));
        let crowd = Crowd::connect(&pod.netns, &lab.client, pod.ip(Family::V4), PEERS, 4000);
        let call = pod.call("DEL").spawn();
        let pid = Pid::from_raw(call.id().cast_signed());
        let (log, took) = beside(
            threads,
            |is_over| hindrance(pid, is_over),
            || pod.finish_after(call).finish_timed(),
        )
        .0;
        let hung = crowd.count_hung();
        println!(
            "{name}: held for {} ms, DEL took {took:.2?}, outcome {}, {} reset",
            log.field("waitedMs"),
            log.outcome(),
            log.field("flowsReset")
        );
        target(format_args!("{hung} of {PEERS} peers were left untold"), hung == 0);
    }
}

fn peak_memory(status: &str) -> Option<f64> {
    fs::read_to_string(status).ok()?.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()
}

/// 110 pods with one stalled peer each are held to the deadline, with one core for all of it.
pub fn crowded_node() {
    let mut one_core = CpuSet::new();
    one_core.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &one_core).unwrap();
    let (lab, agent) = (Lab::start(), Agent::start());
    let mut cpu: [Samples; 2] = Default::default();
    let mut hung = 0;
    for other_sockets in [0, 100_000, 100_000, 0] {
        let neighbour = lab.pod("neighbour");
        let crowd = Crowd::connect(
            &neighbour.netns,
            &lab.client,
            neighbour.ip(Family::V4),
            other_sockets / 2,
            0,
        );
        let pods: Vec<_> =
            (0..110).map(|index| lab.pod_with(&format!("pod-{index}"), json!({}))).collect();
        let downloads: Vec<_> = pods.iter().flat_map(|pod| pod.stalled_downloads(1)).collect();

        let before = agent.cpu_time();
        let plugins: Duration = thread::scope(|scope| {
            let dels: Vec<_> =
                pods.iter().map(|pod| scope.spawn(|| del_cpu_time(pod, false))).collect();
            dels.into_iter().map(|del| del.join().unwrap()).sum()
        });
        cpu[usize::from(other_sockets > 0)]
            .push((plugins + agent.cpu_time() - before).as_secs_f64());
        hung +=
            downloads.into_iter().filter(|download| end_of(&download.stream) == End::Hung).count();
        crowd.count_hung();
        neighbour.del().finish();
    }
    println!("CPU seconds: an empty node {}, beside 100,000 sockets {}", cpu[0], cpu[1]);
    ratio_at_most("CPU", &cpu[1], &cpu[0], 1.5);
    target(format_args!("{hung} peers hang"), hung == 0);
}

/// Each pod has one live peer, which reads nothing for 7 s.
pub fn pauses_under_loss() {
    const PODS: usize = 100;

    let lab = Lab::start();
    for (percent, rounds) in [(10, 4), (30, 1)] {
        let mut given_up = 0;
        for _ in 0..rounds {
            let pods: Vec<_> = (0..PODS).map(|index| lab.pod(&format!("pod-{index}"))).collect();
            let downloads: Vec<_> = pods.iter().flat_map(|pod| pod.stalled_downloads(1)).collect();
            lab::drop_forwarded(&format!("meta l4proto tcp numgen random mod 100 < {percent}"));
            let dels: Vec<_> = pods.iter().map(|pod| pod.del_and_hold()).collect();
            sleep(Duration::from_secs(7));
            lab::stop_dropping();
            let readers: Vec<_> =
                downloads.into_iter().map(|one| one.read_in_background(usize::MAX)).collect();
            readers.into_iter().for_each(|reader| {
                reader.join();
            });
            given_up += dels
                .into_iter()
                .map(|del| del.finish())
                .filter(|log| log.outcome() == "peer-silent")
                .count();
        }
        println!("{percent}% loss: {given_up} of {} live peers were given up", rounds * PODS);
        if percent == 10 {
            target("under 1%", given_up * 100 < rounds * PODS);
        }
    }
}
