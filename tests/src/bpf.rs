//! The eBPF programs and maps that are loaded. Their ids are the whole machine's, and are not used again.

use std::{collections::BTreeSet, fs};

use aya::{maps::MapInfo, programs::loaded_programs};
use serde_json::Value;

use crate::{agent::Agent, shell::sh};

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
