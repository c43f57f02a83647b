//! Loads the programs of `drain-ebpf/src/instruments.rs`.

use std::{fs::File, path::Path};

use aya::{
    Ebpf,
    programs::{
        CgroupAttachMode, LinkOrder, SchedClassifier, SockOps, TcAttachType, tc::TcAttachOptions,
    },
};

use crate::netns::Netns;

/// Dropping this detaches them.
pub struct Instruments(pub Ebpf);

impl Instruments {
    pub fn load() -> Self {
        Self(Ebpf::load(drain_ebpf::INSTRUMENTS).unwrap())
    }

    /// The programs of one cgroup run in the order in which they were attached.
    pub fn attach(&mut self, name: &str, cgroup: &Path) {
        let program: &mut SockOps = self.0.program_mut(name).unwrap().try_into().unwrap();
        program.load().unwrap();
        program.attach(File::open(cgroup).unwrap(), CgroupAttachMode::Single).unwrap();
    }

    /// First in line on a pod's `eth0`. It takes tcx.
    pub fn attach_to(&mut self, name: &str, netns: &Netns, side: TcAttachType) {
        let program: &mut SchedClassifier = self.0.program_mut(name).unwrap().try_into().unwrap();
        program.load().unwrap();
        let first = TcAttachOptions::TcxOrder(LinkOrder::first());
        netns.enter(|| program.attach_with_options("eth0", side, first)).unwrap();
    }
}
