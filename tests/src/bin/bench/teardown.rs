//! What each way of tearing down does to idle, busy, slow and dead peers.

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use drain_tests::{
    agent::Agent,
    lab::{Family, Lab, Spec},
    shell::project,
    traffic::{BODY_BYTES, End},
};
use serde_json::json;

use crate::{
    chart,
    stats::{Samples, in_turn, target},
};

pub const METHODS: [&str; 4] = ["stock", "sleep 30 s", "poller", "cni-drain"];
pub const PODS: [&str; 5] = ["idle", "busy", "slow", "too slow", "dead peer"];
const ROUNDS: usize = 3;
const IDLE_ROUNDS: usize = 60;

#[derive(Default)]
pub struct Row {
    pub delivered: usize,
    pub written: usize,
    pub hanging: usize,
    pub peers: usize,
    /// For each of `PODS`.
    pub seconds: [Samples; 5],
}

#[derive(Default)]
struct Sample {
    seconds: f64,
    delivered: usize,
    written: usize,
    ends: Vec<End>,
}

pub fn run() {
    let (lab, _agent) = (&Lab::start(), Agent::start());
    let mut rows: [Row; 4] = Default::default();
    thread::scope(|scope| {
        let mut running = Vec::new();
        for (serial, method) in in_turn::<4>(ROUNDS).enumerate() {
            for kind in 0..PODS.len() {
                running.push((
                    method,
                    kind,
                    scope.spawn(move || tear_down(lab, serial, method, kind)),
                ));
                sleep(Duration::from_millis(400));
            }
        }
        for (method, kind, thread) in running {
            let (sample, row) = (thread.join().unwrap(), &mut rows[method]);
            row.seconds[kind].push(sample.seconds);
            (row.delivered, row.written) =
                (row.delivered + sample.delivered, row.written + sample.written);
            row.peers += sample.ends.len();
            row.hanging += sample.ends.iter().filter(|&&end| end == End::Hung).count();
        }
    });
    // These take milliseconds, so they need a quiet machine and more samples.
    for (serial, method) in in_turn::<3>(IDLE_ROUNDS).map(|index| [0, 2, 3][index]).enumerate() {
        rows[method].seconds[0].push(tear_down(lab, 100 + serial, method, 0).seconds);
    }

    println!(
        "| teardown | delivered | left hanging | {} |",
        PODS.map(|kind| format!("{kind}, s")).join(" | ")
    );
    for (name, row) in METHODS.iter().zip(&rows) {
        let times = row.seconds.each_ref().map(|seconds| format!("{seconds:.3}")).join(" | ");
        println!("| {name} | {:.1}% | {} of {} | {times} |", row.percent(), row.hanging, row.peers);
    }
    let [stock, sleeper, _, ours] = &rows;
    target("all that the sleep delivers", ours.delivered >= sleeper.delivered);
    target("none hanging", ours.hanging == 0);
    let (usual, idle) = (&stock.seconds[0], ours.seconds[0].median());
    target(
        format_args!(
            "idle pods within stock's spread, at {:.2} of its median",
            idle / usual.median()
        ),
        idle <= usual.percentile(90),
    );
    std::fs::write(project("docs").join("teardown.svg"), chart::draw(&rows)).unwrap();
}

impl Row {
    pub fn percent(&self) -> f64 {
        100.0 * self.delivered as f64 / self.written as f64
    }
}

fn tear_down(lab: &Lab, serial: usize, method: usize, kind: usize) -> Sample {
    let pod = lab.pod_from(
        &format!("pod-{serial}-{kind}"),
        Spec { keys: json!({}), gets_add: method == 3, ..Spec::default() },
    );
    let (mut readers, mut vanished) = (Vec::new(), None);
    match PODS[kind] {
        "idle" => {}
        "busy" => {
            readers.extend([0, 1].map(|_| pod.download(Family::V4).read_in_background(2_000_000)));
        }
        "slow" => readers.push(pod.download(Family::V4).read_in_background(400_000)),
        // This client would need 42 s.
        "too slow" => readers.push(pod.download(Family::V4).read_in_background(50_000)),
        _ => {
            vanished = Some(pod.download(Family::V4));
            lab.client.sh(format!("ip route add blackhole {}", pod.ip(Family::V4)));
        }
    }

    let began = Instant::now();
    match METHODS[method] {
        "stock" => {}
        "sleep 30 s" => sleep(Duration::from_secs(30)),
        "poller" => drop(pod.call("DEL").through(crate::poller()).result()),
        _ => drop(pod.del_only()),
    }
    pod.del_stock();
    let mut sample = Sample { seconds: began.elapsed().as_secs_f64(), ..Sample::default() };
    drop(vanished);

    // Bytes count for the clients that can finish within the deadline. Every live client can hang.
    let beyond_the_deadline = readers.pop_if(|_| PODS[kind] == "too slow");
    sample.ends.extend(beyond_the_deadline.map(|reader| reader.hurry().end));
    for received in readers.into_iter().map(|reader| reader.hurry()) {
        (sample.delivered, sample.written) =
            (sample.delivered + received.bytes, sample.written + BODY_BYTES);
        sample.ends.push(received.end);
    }
    sample
}
