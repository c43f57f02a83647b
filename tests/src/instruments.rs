//! Loads the programs of `drain-ebpf/src/instruments.rs`.

use std::{fs::File, path::Path};

use aya::{
    Ebpf,
    programs::{CgroupAttachMode, SockOps},
};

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
}
