//! Attaches the programs that notice an app which wants the gate's port.
//!
//! They go on each child of the root cgroup, and never on the root. Cilium takes the root's `bind`
//! hooks for its own, and does not start while a program there is one that it cannot detach.

use std::{
    collections::BTreeMap,
    fs::{self, DirEntry, File},
    io,
    os::{fd::AsFd, unix::fs::DirEntryExt},
    path::{Path, PathBuf},
};

use aya::{
    Ebpf,
    programs::{CgroupSockAddr, ProgramFd},
};

use super::{link::Link, object::program};

/// Each program, with its `BPF_CGROUP_INET*_BIND`.
const PROGRAMS: [(&str, u32); 2] = [("drain_bind4", 8), ("drain_bind6", 9)];

pub struct BindWatch {
    root: PathBuf,
    programs: Vec<(ProgramFd, u32)>,
    /// By cgroup id. They are never pinned: with no agent, nothing of ours has the port.
    links: BTreeMap<u64, io::Result<Vec<Link>>>,
}

impl BindWatch {
    pub fn load(ebpf: &mut Ebpf, root: &Path) -> anyhow::Result<Self> {
        let mut programs = Vec::new();
        for (name, attach_type) in PROGRAMS {
            let watcher: &mut CgroupSockAddr = program(ebpf, name)?;
            watcher.load()?;
            programs.push((watcher.fd()?.try_clone()?, attach_type));
        }
        Ok(Self { root: root.to_owned(), programs, links: BTreeMap::new() })
    }

    /// Covers the children that the root has now. Each is tried once.
    pub fn renew(&mut self) {
        let is_cgroup = |entry: &DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
        let children = fs::read_dir(&self.root).into_iter().flatten().flatten().filter(is_cgroup);
        let mut known = std::mem::take(&mut self.links);
        for child in children {
            let links = known.remove(&child.ino()).unwrap_or_else(|| self.attach(&child.path()));
            self.links.insert(child.ino(), links);
        }
    }

    fn attach(&self, path: &Path) -> io::Result<Vec<Link>> {
        let attach = |cgroup: File| {
            let one = |(program, kind): &(ProgramFd, u32)| {
                Link::create(program.as_fd(), cgroup.as_fd(), *kind)
            };
            self.programs.iter().map(one).collect()
        };
        File::open(path).and_then(attach).inspect_err(|error| {
            let path = path.display();
            tracing::warn!(
                "an app in {path} that wants the gate's port will get no Event: {error}"
            );
        })
    }
}
