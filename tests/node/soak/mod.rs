//! Many sandboxes live and die while the agent and the plugin are killed at random.
//!
//! `CNI_DRAIN_SOAK=100000` makes it the full soak.

mod gated;
mod plain;

use std::{
    collections::BTreeSet,
    fmt::Debug,
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    thread::{self, sleep},
    time::{Duration, Instant},
};

use aya::maps::{MapInfo, MapType};
use drain_tests::{
    agent::{self, Agent, PIN_DIR, RUN_DIR},
    bpf::{self, Object},
    lab::{self, Lab},
    shell::{PATIENCE, eventually, sh},
    traffic::{Download, End},
};

use crate::on_node;

const DEADLINE: Duration = Duration::from_millis(300);

/// More lifecycles than begin between two kills.
const PER_AGENT: usize = 400;

#[derive(Default)]
struct Soak {
    workers: usize,
    next_seed: AtomicUsize,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// Flows over the lossy path, and those of them that were told nothing.
    lossy: usize,
    lossy_and_hung: usize,
    half_closed_reset: usize,
    /// Connections that a gate told to leave.
    told_http1: usize,
    told_http2: usize,
    /// All that any agent has loaded.
    objects: BTreeSet<Object>,
}

#[test]
fn random_kills_leave_no_peer_hanging_and_nothing_behind() {
    on_node(|lab| {
        let lifecycles =
            std::env::var("CNI_DRAIN_SOAK").map_or(150, |count| count.parse().unwrap());
        // One connection in four loses a tenth of what the pod sends.
        lab::drop_forwarded(
            "oifname uplink tcp sport & 3 == 0 tcp flags & syn == 0 numgen random mod 10 == 0",
        );
        // A short soak shares the machine with other tests.
        let soak = Soak { workers: (lifecycles / 20).clamp(8, 32), ..Soak::default() };
        let mut running = Some(soak.start_agent(PER_AGENT));
        let descriptors = running.as_ref().unwrap().descriptors();
        let (mut kills, mut random) = (0, fastrand::Rng::with_seed(0));

        // The last agent lives through the last fifth, so that a leak of its own would show.
        let calm_from = lifecycles * 4 / 5;
        soak.run(lab, 0..calm_from, || {
            sleep(Duration::from_millis(random.u64(500..3000)));
            running = None;
            sleep(Duration::from_millis(random.u64(..300)));
            running = Some(soak.start_agent(PER_AGENT));
            kills += 1;
        });
        drop(running);
        gated::declare_witness();
        let running = soak.start_agent(lifecycles - calm_from);
        // Its history and its threads are there by half time.
        let (half_time, idle) =
            (calm_from.midpoint(lifecycles), || sleep(Duration::from_millis(50)));
        soak.run(lab, calm_from..half_time, idle);
        let memory = running.memory("RssAnon");
        soak.run(lab, half_time..lifecycles, idle);
        // Before the checks: to answer for a full history, the agent takes megabytes for a while.
        let grown = running.memory("RssAnon").saturating_sub(memory);

        let own = bpf::held_by(&running);
        let growing = maps_that_can_grow(&own);
        // The control: one pod puts something into each of them.
        gated::with_witness(lab, || {
            for map in &growing {
                eventually(&format!("an entry in {:?}", map.name_as_str()), || {
                    !bpf::entries(map).is_empty()
                });
            }
        });
        for map in &growing {
            await_none(&format!("entries in {:?}", map.name_as_str()), || bpf::entries(map));
        }
        await_none("files and pins", || {
            let listing = sh(format!(
                "cd {RUN_DIR}; find sandboxes clocks results pods -type f; ls {PIN_DIR} | grep _link_ || true"
            ));
            listing.lines().map(str::to_owned).collect()
        });
        await_none("sandboxes", agent::sandboxes);
        eventually("the agent's descriptors to close", || running.descriptors() <= descriptors);
        eventually("every pod's netns to be freed", || sh("ip netns list-id").lines().count() == 1);
        let seen = soak.seen.into_inner().unwrap();
        assert!(seen.objects.len() > own.len());
        await_none("programs and maps of pods and earlier agents", || {
            bpf::still_loaded(&seen.objects).difference(&own).copied().collect()
        });

        let Seen { lossy, lossy_and_hung, half_closed_reset, told_http1, told_http2, objects } =
            seen;
        println!(
            "{lifecycles} lifecycles, {kills} kills of the agent; its heap grew by {grown} KiB from {memory} KiB\n\
             {lossy_and_hung} of {lossy} peers on the lossy path hung; {half_closed_reset} were reset from FIN_WAIT2\n\
             gates told {told_http1} clients of HTTP/1 and {told_http2} of HTTP/2; {} of {} programs and maps are left",
            own.len(),
            objects.len(),
        );
        assert_eq!(running.log().lines().find(|line| line.contains("bypassed")), None);
        assert!(kills > 0 && grown < 1024 && told_http1 > 0 && told_http2 > 0);
        assert!(
            lab::stop_dropping() > 0 && lossy_and_hung <= 1 + lossy / 200 && half_closed_reset > 0
        );
    });
}

/// A failure says what is left, as a long soak is not soon repeated.
#[track_caller]
fn await_none<T: Debug>(what: &str, mut list: impl FnMut() -> Vec<T>) {
    let began = Instant::now();
    eventually(what, || {
        let left = list();
        assert!(left.is_empty() || began.elapsed() < PATIENCE, "{what} are left: {left:?}");
        left.is_empty()
    });
}

fn maps_that_can_grow(objects: &BTreeSet<Object>) -> Vec<MapInfo> {
    let maps = objects.iter().filter_map(|object| match *object {
        Object::Map(id) => Some(MapInfo::from_id(id).unwrap()),
        Object::Program(_) => None,
    });
    let can_grow = |map: &MapInfo| match map.map_type().unwrap() {
        MapType::Hash => true,
        // These have all their memory from the start, and never refuse an entry for long.
        MapType::Array | MapType::PerCpuArray | MapType::LruHash | MapType::RingBuf => false,
        // A netns is not freed while it has a socket.
        MapType::SkStorage => false,
        other => panic!("the soak has no check for a map of type {other:?}"),
    };
    maps.filter(can_grow).collect()
}

impl Soak {
    /// It knows the hooks of the pods that are starting, and of those in the next `lifecycles`.
    fn start_agent(&self, lifecycles: usize) -> Agent {
        let next = self.next_seed.load(Ordering::Relaxed);
        (next.saturating_sub(PER_AGENT)..next + lifecycles)
            .filter(|&seed| has_gate(seed))
            .for_each(gated::declare);
        let agent = Agent::start();
        self.note(|seen| seen.objects.extend(bpf::held_by(&agent)));
        agent
    }

    /// Runs the lifecycles on several threads, and `meanwhile` over and over until they are done.
    fn run(&self, lab: &Lab, seeds: Range<usize>, mut meanwhile: impl FnMut()) {
        self.next_seed.store(seeds.start, Ordering::Relaxed);
        let work = || {
            std::iter::repeat_with(|| self.next_seed.fetch_add(1, Ordering::Relaxed))
                .take_while(|&seed| seed < seeds.end)
                .for_each(|seed| {
                    if has_gate(seed) {
                        gated::lifecycle(self, lab, seed)
                    } else {
                        plain::lifecycle(self, lab, seed)
                    }
                })
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..self.workers).map(|_| scope.spawn(work)).collect();
            while !workers.iter().all(|worker| worker.is_finished()) {
                meanwhile();
            }
        });
    }

    fn note(&self, change: impl FnOnce(&mut Seen)) {
        change(&mut self.seen.lock().unwrap());
    }

    /// Only a peer on the lossy path may be left with no word.
    #[track_caller]
    fn note_end(&self, is_lossy: bool, end: End, story: &str) {
        assert!(is_lossy || end != End::Hung, "{story}");
        self.note(|seen| {
            seen.lossy += usize::from(is_lossy);
            seen.lossy_and_hung += usize::from(end == End::Hung);
        });
    }
}

fn has_gate(seed: usize) -> bool {
    seed.is_multiple_of(5)
}

fn is_lossy(client: &Download) -> bool {
    client.stream.peer_addr().unwrap().port().is_multiple_of(4)
}
