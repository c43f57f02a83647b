//! What counting costs a running pod.
//!
//! Each rival's programs are attached to a cgroup of their own, and this process moves between
//! those. The kernel's own `bpf_stats` would be a machine-wide switch, so two small programs read
//! the clock before and after the one that is timed.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use aya::maps::{Array, HashMap, PerCpuArray};
use drain_ebpf::Stopwatch;
use drain_tests::{
    agent::Agent,
    cgroup,
    instruments::Instruments,
    lab::Lab,
    netns::Netns,
    shell::{eventually, provided},
};
use serde_json::json;

use crate::{
    load::{BULK_BYTES, CONNECTIONS, bulk, connections},
    stats::{Samples, compare, in_turn, ratio_at_most},
};

const OLD_RUN_DIR: &str = "/run/old";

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

/// Beside today's, with a run dir, pins and a port of its own.
fn start_agent_0_2(cgroup: &Path) -> Agent {
    let mut command = Command::new(provided("CNI_DRAIN_RELEASE").join("bin/drain-agent"));
    command.args([
        "run",
        "--run-dir",
        OLD_RUN_DIR,
        "--pin-dir=/sys/fs/bpf/old",
        "--listen=127.0.0.1:9753",
        "--cgroup",
    ]);
    let agent = Agent::spawn(command.arg(cgroup));
    eventually("the old agent", || Path::new(OLD_RUN_DIR).join("agent.sock").exists());
    agent
}

pub fn time() {
    let (lab, mut agents) = (Lab::start(), Vec::new());
    let instrument =
        |name| Timed::new(name, |instruments, cgroup| instruments.attach(name, cgroup));
    let mut subjects = [
        Timed::new("ours", |_, cgroup| agents.push(start_agent(cgroup))),
        Timed::new("old", |_, cgroup| agents.push(start_agent_0_2(cgroup))),
        instrument("floor_with_set"),
        instrument("floor"),
        instrument("empty"),
    ];
    let (pod, old) = (lab.pod("web"), lab.pod_with("old", json!({"runDir": OLD_RUN_DIR})));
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
    let mut nanos: [Samples; 6] = Default::default();
    for case in in_turn::<6>(40) {
        let (subject, pod, timed) = cases[case];
        nanos[case].push(
            subjects[subject].measure(timed, || connections(&lab, pod)) as f64 / CONNECTIONS as f64,
        );
    }
    let [ours, old, with_set, floor, unwatched, empty] = &nanos;
    println!(
        "ns for a pod's socket: cni-drain {ours:.0}, 0.2.0 {old:.0}, exact counts alone {with_set:.0}, empty {floor:.0}"
    );
    println!("ns for any other socket: cni-drain {unwatched:.0}, empty {empty:.0}");
    // Exact counts alone take over three quarters of 0.2.0's time.
    ratio_at_most("a pod's socket, over 0.2.0's", ours, old, 1.1);
    ratio_at_most("the same, over exact counts alone", ours, with_set, 1.5);
    ratio_at_most("any other, over an empty program's", unwatched, empty, 2.5);
}

/// A pod with no hook, with the agent's programs and without.
pub fn traffic() {
    let lab = Lab::start();
    let cgroups = ["with-agent", "without"].map(child_cgroup);
    let _agent = start_agent(&cgroups[0]);
    let pod = lab.pod("web");
    // Exact counts take a set of flows, and its upkeep is what an empty connection pays for.
    let loads = [
        ("connections", CONNECTIONS, 0.94, connections as fn(_, _)),
        ("MiB", BULK_BYTES >> 20, 0.97, bulk),
    ];
    for (unit, amount, least, load) in loads {
        compare::<2>(unit, 100, amount, least, |rival| {
            join(&cgroups[rival]);
            load(&lab, &pod);
        });
    }
}
