//! Finds, removes and bypasses the gate's filters, however they are attached.

use std::os::fd::{AsFd, AsRawFd};

use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType};
use nix::net::if_::if_nametoindex;

use crate::{bpf, instruments::Instruments, netns::Netns, shell::eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Ingress,
    Egress,
}

pub const DIRECTIONS: [Direction; 2] = [Direction::Ingress, Direction::Egress];

impl Direction {
    pub fn name(self) -> &'static str {
        ["ingress", "egress"][self as usize]
    }

    fn attach_type(self) -> TcAttachType {
        [TcAttachType::Ingress, TcAttachType::Egress][self as usize]
    }
}

pub fn has_tcx() -> bool {
    SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok()
}

/// How the names of the programs begin.
const FILTER: &str = "drain_gate";
const SHIFTER: &str = "drain_shift";

/// The programs' ids, those under tcx first.
pub fn ids(netns: &Netns, ifname: &str, direction: Direction) -> Vec<u32> {
    ids_of(FILTER, netns, ifname, direction)
}

/// The ids of both halves of the pod's shifter, if it has one.
pub fn shifter(netns: &Netns) -> Vec<u32> {
    DIRECTIONS.into_iter().flat_map(|direction| ids_of(SHIFTER, netns, "eth0", direction)).collect()
}

/// The names of all our programs under tcx, in the order in which they run.
pub fn order(netns: &Netns, direction: Direction) -> Vec<String> {
    let programs = under_tcx("drain", netns, "eth0", direction);
    programs.iter().map(|program| program.name().escape_ascii().to_string()).collect()
}

fn ids_of(name: &str, netns: &Netns, ifname: &str, direction: Direction) -> Vec<u32> {
    let on_qdisc = netns.sh(format!("tc filter show dev {ifname} {}", direction.name()));
    let lines = on_qdisc.lines().filter(|line| line.contains(name));
    let id = |line: &str| line.split_once(" id ")?.1.split(' ').next()?.parse().ok();
    let under_tcx =
        under_tcx(name, netns, ifname, direction).into_iter().map(|program| program.id());
    under_tcx.chain(lines.map(|line| id(line).unwrap())).collect()
}

/// The ingress filter is attached last.
pub fn await_on(netns: &Netns, ifname: &str) {
    eventually("the filters", || {
        // The first starts no process.
        !under_tcx(FILTER, netns, ifname, Direction::Ingress).is_empty()
            || !ids(netns, ifname, Direction::Ingress).is_empty()
    });
}

pub fn remove(netns: &Netns, direction: Direction) {
    detach(FILTER, netns, direction);
}

pub fn remove_shifter(netns: &Netns, direction: Direction) {
    detach(SHIFTER, netns, direction);
}

/// With no tcx, all that is on the qdisc in that direction goes.
fn detach(name: &str, netns: &Netns, direction: Direction) {
    const BPF_TCX_INGRESS: u32 = 46;

    let Some(program) = under_tcx(name, netns, "eth0", direction).pop() else {
        return drop(netns.sh(format!("tc filter delete dev eth0 {}", direction.name())));
    };
    let program = program.fd().unwrap();
    netns.enter(|| {
        let (index, fd) = (if_nametoindex("eth0").unwrap(), program.as_fd().as_raw_fd());
        let attribute = &mut [index, fd.cast_unsigned(), BPF_TCX_INGRESS + direction as u32];
        bpf::command(bpf::PROG_DETACH, attribute).unwrap();
    });
}

/// Puts a program that accepts every packet in front of them.
pub fn bypass(netns: &Netns) {
    if !has_tcx() {
        let accept_all = "bytecode '1,6 0 0 4294967295' flowid 1:1";
        return drop(
            netns.sh(format!("tc filter add dev eth0 ingress priority 1 bpf {accept_all}")),
        );
    }
    let mut instruments = Instruments::load();
    instruments.attach_to("accept_all", netns, TcAttachType::Ingress);
    std::mem::forget(instruments);
}

fn under_tcx(name: &str, netns: &Netns, ifname: &str, direction: Direction) -> Vec<ProgramInfo> {
    let found = netns.enter(|| SchedClassifier::query_tcx(ifname, direction.attach_type()));
    let mut programs = found.map(|(_, programs)| programs).unwrap_or_default();
    programs.retain(|program| program.name().starts_with(name.as_bytes()));
    programs
}

pub fn shield(netns: &Netns) -> Vec<u32> {
    ids_of("drain_shield", netns, "eth0", Direction::Ingress)
}

/// The last program that a terminating pod gets.
pub fn await_refusals(netns: &Netns, ifname: &str) {
    eventually("the program that counts refusals", || {
        !ids_of("drain_refusals", netns, ifname, Direction::Egress).is_empty()
    });
}
