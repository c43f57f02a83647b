//! What counting costs a running pod.
//!
//! Each rival's programs are attached to a cgroup of their own, and this process moves between
//! those. The kernel's own `bpf_stats` would be a machine-wide switch, so two small programs read
//! the clock before and after the one that is timed.

use std::{
    fs,
    path::{Path, PathBuf},
};

use aya::maps::{Array, HashMap, PerCpuArray};
use drain_ebpf::Stopwatch;
use drain_tests::{agent::Agent, cgroup, instruments::Instruments, lab::Lab, netns::Netns};

use crate::{
    baseline,
    load::{BULK_BYTES, CONNECTIONS, bulk, connections},
    stats::{Comparison, Rounds, ratio_at_most},
};

fn child_cgroup(name: &str) -> PathBuf {
    let path = cgroup().join(name);
    fs::create_dir(&path).unwrap();
    path
}

fn join(cgroup: &Path) {
    fs::write(cgroup.join("cgroup.procs"), "0").unwrap();
}

fn start_agent(cgroup: &Path) -> Agent {
    Agent::start_with(&["--cgroup", cgroup.to_str().unwrap()])
}

struct Timed {
    cgroup: PathBuf,
    instruments: Instruments,
}

impl Timed {
    fn new(name: &str, attach_subject: impl FnOnce(&mut Instruments, &Path)) -> Self {
        let (cgroup, mut instruments) = (child_cgroup(name), Instruments::load());
        instruments.attach("stopwatch_start", &cgroup);
        attach_subject(&mut instruments, &cgroup);
        instruments.attach("stopwatch_stop", &cgroup);
        Self { cgroup, instruments }
    }

    /// The nanoseconds that the subject spends on one netns's callbacks during `work`.
    fn measure(&mut self, netns: &Netns, work: impl FnOnce()) -> u64 {
        let cookie = netns.enter(drain_core::netns::current_cookie).unwrap();
        Array::try_from(self.instruments.0.map_mut("timed_netns").unwrap())
            .unwrap()
            .set(0, cookie, 0)
            .unwrap();
        let watches: PerCpuArray<_, Stopwatch> =
            self.instruments.0.map("stopwatch").unwrap().try_into().unwrap();
        let total = || watches.get(&0, 0).unwrap().iter().map(|watch| watch.total_ns).sum::<u64>();
        join(&self.cgroup);
        let before = total();
        work();
        total() - before
    }
}

pub fn time() {
    let (lab, mut agents) = (Lab::start(), Vec::new());
    let instrument =
        |name| Timed::new(name, |instruments, cgroup| instruments.attach(name, cgroup));
    let mut subjects = [
        Timed::new("ours", |_, cgroup| agents.push(start_agent(cgroup))),
        Timed::new("old", |_, cgroup| agents.push(baseline::start_agent(cgroup))),
        instrument("floor_with_set"),
        instrument("floor"),
        instrument("empty"),
    ];
    let (pod, old) = (lab.pod("web"), baseline::pod(&lab, "old"));
    let counts = subjects[2].instruments.0.map_mut("flow_counts").unwrap();
    let cookie = pod.netns.enter(drain_core::netns::current_cookie).unwrap();
    HashMap::try_from(counts).unwrap().insert(cookie, 0_i64, 0).unwrap();
    let cases = [
        (0, &pod, &pod.netns),
        (1, &old, &old.netns),
        (2, &pod, &pod.netns),
        (3, &pod, &pod.netns),
        (0, &pod, &lab.client),
        (4, &pod, &lab.client),
    ];
    let rounds = Rounds::<6>::take(40, |case| {
        let (subject, pod, timed) = cases[case];
        subjects[subject].measure(timed, || connections(&lab, pod)) as f64 / CONNECTIONS as f64
    });
    let [ours, old, with_set, floor, unwatched, empty] =
        &std::array::from_fn(|case| rounds.of(case, |nanos| nanos));
    println!(
        "ns for a pod's socket: cni-drain {ours:.0}, the last release {old:.0}, exact counts alone {with_set:.0}, empty {floor:.0}"
    );
    println!("ns for any other socket: cni-drain {unwatched:.0}, empty {empty:.0}");
    let (ratio, _) = rounds.ratio(0, 1);
    rounds.judge(
        format_args!("a pod's socket, over the last release's: {ratio:.3}, at most 0.75"),
        ratio <= 0.75,
        [0, 1],
    );
    ratio_at_most("the same, over exact counts alone", ours, with_set, 1.5);
    ratio_at_most("any other, over an empty program's", unwatched, empty, 2.5);
}

/// A pod with no hook, with the agent's programs and without.
pub fn traffic() {
    let lab = Lab::start();
    let cgroups = ["with-agent", "without", "released"].map(child_cgroup);
    let _agents = [start_agent(&cgroups[0]), baseline::start_agent(&cgroups[2])];
    let pods = [lab.pod("web"), lab.pod("plain"), baseline::pod(&lab, "old")];
    // Exact counts take a set of flows, and its upkeep is what an empty connection pays for.
    let loads = [
        ("connections", CONNECTIONS, 0.94, connections as fn(_, _)),
        ("MiB", BULK_BYTES >> 20, 0.97, bulk),
    ];
    for (unit, amount, least, load) in loads {
        Comparison { has_release: true }.run::<3>(unit, 60, amount, least, |side| {
            join(&cgroups[side]);
            load(&lab, &pods[side]);
        });
    }
}
