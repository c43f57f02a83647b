//! A real kubelet and containerd. Run with `cargo xtask test --layer cluster`.

mod access;
mod added;
mod against_sleep;
mod api;
mod chart;
mod destinations;
mod evacuation;
mod gate;
mod goaway;
mod grpc;
mod guest;
mod holds;
mod inject;
mod injection;
mod install;
mod keep_alive;
mod kept;
mod label;
mod meshes;
mod networks;
mod platforms;
mod policy;
mod preview;
mod report;
mod shop;
mod tutorial;
mod two_nodes;

use std::{fs, thread};

use drain_tests::{
    agent,
    cluster::{self, CONFLIST, Pod, PodSpec},
    shell::printed,
    traffic::{Download, Received},
};

/// Plays scenarios that have nothing to do with each other at the same time.
fn side_by_side(scenarios: &[&(dyn Fn() + Sync)]) {
    thread::scope(|scope| scenarios.iter().for_each(|scenario| drop(scope.spawn(scenario))));
}

/// Plays the pod with `sleep 20`, and with the gate in its place. `play` is told which has the gate.
fn against_sleep_of_20<T: Send>(pod: PodSpec, play: impl Fn(PodSpec, bool) -> T + Sync) -> [T; 2] {
    let named = |hook| pod.clone().named(&format!("{}-{hook}", pod.name()));
    thread::scope(|scope| {
        let with_sleep = scope.spawn(|| play(named("sleep").sleep(20), false));
        let with_gate = play(named("gate").gate("?sleep=20"), true);
        [with_sleep.join().unwrap(), with_gate]
    })
}

fn nginx(name: &str) -> PodSpec {
    PodSpec::new(name, "nginx-graceful")
}

fn has_entry() -> bool {
    fs::read_to_string(CONFLIST).unwrap().contains("cni-drain")
}

/// The line of one of `doctor`'s checks, from the agent's own pod.
fn finding(pod: &str, check: &str) -> String {
    let report = printed(&cluster::exec_agent(&["doctor", pod]).output().unwrap());
    let line =
        report.lines().find(|line| line.get(6..).is_some_and(|rest| rest.starts_with(check)));
    line.unwrap_or_else(|| panic!("no {check} in {report}")).to_owned()
}

fn await_hold(pod: &Pod) {
    agent::await_status(&pod.name, "held", true);
}

/// Waits for the pod's DEL to hold, and only then lets the client read.
#[track_caller]
fn assert_rescued(pod: &Pod, download: Download) {
    await_hold(pod);
    assert_eq!(download.read(), Received::WHOLE);
    assert_eq!(agent::drain(&pod.name)["outcome"], "drained");
}
