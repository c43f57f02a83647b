//! The eBPF programs and maps that are loaded. Their ids are the whole machine's, and are not used again.

use std::{
    collections::BTreeSet,
    fs, io,
    os::fd::{AsRawFd, BorrowedFd},
};

use aya::{maps::MapInfo, programs::loaded_programs};
use nix::{errno::Errno, libc};
use serde_json::Value;

use crate::{agent::Agent, shell::sh};

pub const PROG_DETACH: i32 = 9;
const PROG_QUERY: i32 = 16;
pub const LINK_CREATE: i32 = 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    Program(u32),
    Map(u32),
}

/// Those for which the agent has a descriptor.
pub fn held_by(agent: &Agent) -> BTreeSet<Object> {
    let descriptors = fs::read_dir(agent.proc().join("fdinfo")).unwrap();
    let text = String::from_iter(
        descriptors.filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok()),
    );
    let object = |line: &str| match line.split_once(":\t")? {
        ("prog_id", id) => id.parse().ok().map(Object::Program),
        ("map_id", id) => id.parse().ok().map(Object::Map),
        _ => None,
    };
    text.lines().filter_map(object).collect()
}

/// These programs, and their maps.
pub fn with_maps(programs: &[u32]) -> BTreeSet<Object> {
    let chosen = loaded_programs().flatten().filter(|program| programs.contains(&program.id()));
    let maps = chosen.flat_map(|program| program.map_ids().unwrap().unwrap());
    maps.map(Object::Map).chain(programs.iter().copied().map(Object::Program)).collect()
}

pub fn still_loaded(objects: &BTreeSet<Object>) -> BTreeSet<Object> {
    let programs = BTreeSet::from_iter(loaded_programs().flatten().map(|program| program.id()));
    let is_loaded = |object: &Object| match *object {
        Object::Program(id) => programs.contains(&id),
        Object::Map(id) => MapInfo::from_id(id).is_ok(),
    };
    objects.iter().copied().filter(is_loaded).collect()
}

pub fn entries(map: &MapInfo) -> Vec<Value> {
    serde_json::from_str(&sh(format!("bpftool --json map dump id {}", map.id()))).unwrap()
}

/// The ids of the programs on one hook of this very cgroup.
pub fn attached(cgroup: BorrowedFd<'_>, hook: u32) -> io::Result<Vec<u32>> {
    let mut ids = [0; 64];
    let at = ids.as_mut_ptr().expose_provenance() as u64;
    // Newer kernels write a revision further on.
    let mut query = [0; 16];
    query[..7].copy_from_slice(&[
        cgroup.as_raw_fd().cast_unsigned(),
        hook,
        0,
        0,
        at as u32,
        (at >> 32) as u32,
        64,
    ]);
    command(PROG_QUERY, &mut query)?;
    Ok(ids[..query[6] as usize].to_vec())
}

/// One of the commands above. A descriptor that it makes stays open.
pub fn command(command: i32, attribute: &mut [u32]) -> io::Result<()> {
    // SAFETY: the attribute is the start of `bpf_attr`. Only `attached` puts a pointer in it.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, attribute.as_mut_ptr(), size_of_val(attribute))
    };
    Ok(Errno::result(result).map(drop)?)
}
