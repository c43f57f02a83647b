//! Many sandboxes live and die while the agent and the plugin are killed at random.
//!
//! `CNI_DRAIN_SOAK=20000` makes it the full soak.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use drain_tests::{
    agent::{self, Agent, PIN_DIR, RUN_DIR},
    lab::{self, FAMILIES, Lab},
    shell::{eventually, kill, sh},
    traffic::{Download, End, Received, end_of, was_reset},
};
use serde_json::json;

use crate::{count::map_entries, on_node};

const DEADLINE: Duration = Duration::from_millis(300);
const WORKERS: usize = 5;

/// Flows over the lossy path, those of them that were told nothing, and resets from FIN_WAIT2.
static LOSSY: AtomicUsize = AtomicUsize::new(0);
static LOSSY_AND_HUNG: AtomicUsize = AtomicUsize::new(0);
static HALF_CLOSED_RESET: AtomicUsize = AtomicUsize::new(0);

#[test]
fn random_kills_leave_no_peer_hanging_and_nothing_behind() {
    on_node(|lab| {
        let lifecycles =
            std::env::var("CNI_DRAIN_SOAK").map_or(150, |count| count.parse().unwrap());
        // One connection in four loses a tenth of what the pod sends.
        lab::drop_forwarded(
            "oifname uplink tcp sport & 3 == 0 tcp flags & syn == 0 numgen random mod 10 == 0",
        );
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
        let [lossy, hung, half_closed] = [&LOSSY, &LOSSY_AND_HUNG, &HALF_CLOSED_RESET]
            .map(|count| count.load(Ordering::Relaxed));
        println!(
            "{hung} of {lossy} peers on the lossy path hung; {half_closed} were reset from FIN_WAIT2"
        );
        assert!(lab::stop_dropping() > 0 && hung <= 1 + lossy / 200 && half_closed > 0);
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
    let with_mesh = lab.with_mesh();
    let lab = if random.u8(..8) == 0 { &with_mesh } else { lab };
    let pod = lab.pod_with(&format!("pod-{seed}"), json!({"deadline": DEADLINE.as_secs_f64()}));
    let family = FAMILIES[random.usize(..2)];
    let is_lossy = |client: &Download| client.stream.peer_addr().unwrap().port().is_multiple_of(4);
    let with_loss = |client| (is_lossy(&client), client);
    let idle = random
        .bool()
        .then(|| pod.connect(family))
        .map(|(server, client)| (server, with_loss(client)));
    let half_closed = (random.u8(..4) == 0).then(|| with_loss(pod.connect(family).1));
    let stalled = (random.u8(..5) == 0).then(|| with_loss(pod.download(family)));
    let reader = random.bool().then(|| with_loss(pod.download(family)));
    let reader =
        reader.map(|(is_lossy, download)| (is_lossy, download.read_in_background(20 << 20)));
    if idle.is_none()
        && half_closed.is_none()
        && reader.is_none()
        && stalled.is_none()
        && random.u8(..4) == 0
    {
        return pod.del_stock();
    }

    let is_retry = random.u8(..4) == 0;
    if is_retry {
        let victim = pod.call("DEL").spawn();
        sleep(Duration::from_micros(random.u64(..100_000) >> random.u8(..6)));
        kill(victim);
    }
    let began = Instant::now();
    let log = pod.del_only();
    assert!(began.elapsed() < DEADLINE + Duration::from_secs(1), "seed {seed} overran: {log:?}");
    pod.del_stock();

    let downloads: Vec<_> =
        (reader.map(|(is_lossy, reader)| (is_lossy, reader.join())).into_iter())
            .chain(stalled.map(|(is_lossy, download)| (is_lossy, download.read())))
            .collect();
    let story = format!("seed {seed}: {downloads:?}, {log:?}");
    let mut ends: Vec<_> =
        downloads.iter().map(|(is_lossy, received)| (*is_lossy, received.end)).collect();
    ends.extend(idle.map(|(_, (is_lossy, client))| (is_lossy, end_of(&client.stream))));
    for &(is_lossy, end) in &ends {
        assert!(is_lossy || end != End::Hung, "{story}");
        LOSSY.fetch_add(is_lossy.into(), Ordering::Relaxed);
        LOSSY_AND_HUNG.fetch_add((end == End::Hung).into(), Ordering::Relaxed);
    }
    let lost: usize = downloads.iter().map(|(_, received)| received.lost()).sum();
    assert!(
        downloads.iter().all(|(_, one)| one.end != End::Eof || *one == Received::WHOLE),
        "{story}"
    );
    assert!(lost == 0 || log.outcome() != "drained", "{story}");
    // A killed DEL takes its count of resets with it.
    if is_retry {
        return;
    }
    // This one is reset only while an agent can vouch for it, and the report must say whether it was.
    let is_half_closed_reset =
        half_closed.as_ref().is_some_and(|(_, client)| was_reset(&client.stream));
    HALF_CLOSED_RESET.fetch_add(is_half_closed_reset.into(), Ordering::Relaxed);
    let told = ends.iter().filter(|(_, end)| *end == End::Reset).count()
        + usize::from(is_half_closed_reset);
    // A reset can be lost on its way, or cross the peer's last ACK.
    let may_miss_one = ends.iter().filter(|(_, end)| *end != End::Reset).count()
        + usize::from(half_closed.is_some_and(|(is_lossy, _)| is_lossy));
    assert!((told..=told + may_miss_one).contains(&log.number("flowsReset")), "{story}");
    assert_eq!(log.number("flowsNotReset"), 0, "{story}");
    assert!(
        log.field("bytesLost").parse().ok().is_none_or(|reported: usize| reported >= lost),
        "{story}"
    );
}
