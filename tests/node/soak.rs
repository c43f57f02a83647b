//! Many sandboxes live and die while the agent and the plugin are killed at random.
//!
//! `CNI_DRAIN_SOAK=5000` makes it the full soak.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use drain_tests::{
    agent::{self, Agent, PIN_DIR, RUN_DIR},
    lab::{FAMILIES, Lab},
    shell::{eventually, kill, sh},
    traffic::{End, Received, end_of},
};
use serde_json::json;

use crate::{count::map_entries, on_node};

const DEADLINE: Duration = Duration::from_millis(300);
const WORKERS: usize = 3;

#[test]
fn random_kills_leave_no_peer_hanging_and_nothing_behind() {
    on_node(|lab| {
        let lifecycles =
            std::env::var("CNI_DRAIN_SOAK").map_or(150, |count| count.parse().unwrap());
        let mut running = Some(Agent::start());
        let descriptors = running.as_ref().unwrap().descriptors();
        let (mut kills, mut random) = (0, fastrand::Rng::with_seed(0));

        // The last agent lives through the last fifth, so that a leak of its own would show.
        let calm_from = lifecycles * 4 / 5;
        run(lab, 0..calm_from, || {
            sleep(Duration::from_millis(random.u64(200..1500)));
            running = None;
            sleep(Duration::from_millis(random.u64(..300)));
            running = Some(Agent::start());
            kills += 1;
        });
        let running = running.unwrap();
        let memory = running.memory("RssAnon");
        run(lab, calm_from..lifecycles, || sleep(Duration::from_millis(50)));

        eventually("everything to be tidied", || {
            let files = sh(format!(
                "cd {RUN_DIR}; find sandboxes clocks results -type f; ls {PIN_DIR} | grep shield_link || true"
            ));
            let entries: usize =
                ["drain_flows", "drain_counts", "drain_watches"].map(map_entries).iter().sum();
            files.is_empty()
                && entries == 0
                && agent::sandboxes().is_empty()
                && running.descriptors() <= descriptors
        });
        eventually("every pod's netns to be freed", || sh("ip netns list-id").lines().count() == 1);
        let grown = running.memory("RssAnon").saturating_sub(memory);
        println!(
            "{lifecycles} lifecycles, {kills} kills of the agent; its heap grew by {grown} KiB from {memory} KiB"
        );
        assert!(kills > 0 && grown < 2048);
    });
}

/// Runs the lifecycles on several threads, and `meanwhile` over and over until they are done.
fn run(lab: &Lab, seeds: std::ops::Range<usize>, mut meanwhile: impl FnMut()) {
    let next = AtomicUsize::new(seeds.start);
    thread::scope(|scope| {
        let work = || {
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
                .take_while(|&seed| seed < seeds.end)
                .for_each(|seed| lifecycle(lab, seed))
        };
        let workers: Vec<_> = (0..WORKERS).map(|_| scope.spawn(work)).collect();
        while !workers.iter().all(|worker| worker.is_finished()) {
            meanwhile();
        }
    });
}

fn lifecycle(lab: &Lab, seed: usize) {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let pod = lab.pod_with(&format!("pod-{seed}"), json!({"deadline": DEADLINE.as_secs_f64()}));
    let family = FAMILIES[random.usize(..2)];
    let idle = random.bool().then(|| pod.connect(family));
    let reader = random.bool().then(|| pod.download(family).read_in_background(20 << 20));
    let stalled = (random.u8(..5) == 0).then(|| pod.download(family));
    if idle.is_none() && reader.is_none() && stalled.is_none() && random.u8(..4) == 0 {
        return pod.del_stock();
    }

    if random.u8(..4) == 0 {
        let victim = pod.call("DEL").spawn();
        sleep(Duration::from_micros(random.u64(..100_000) >> random.u8(..6)));
        kill(victim);
    }
    let began = Instant::now();
    let log = pod.del_only();
    assert!(began.elapsed() < DEADLINE + Duration::from_secs(1), "seed {seed} overran: {log:?}");
    pod.del_stock();

    for received in reader
        .map(|reader| reader.join())
        .into_iter()
        .chain(stalled.map(|download| download.read()))
    {
        assert!(
            received == Received::WHOLE || received.end == End::Reset,
            "seed {seed}: {received:?}, {log:?}"
        );
        assert!(
            received.lost() == 0 || log.outcome() != "drained",
            "seed {seed}: {received:?}, {log:?}"
        );
    }
    if let Some((_, client)) = idle {
        assert_eq!(end_of(&client.stream), End::Reset, "seed {seed}: {log:?}");
    }
}
