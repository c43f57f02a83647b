//! The pin directory. Every pin's name starts with `drain_`, and no other file is ever touched.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use aya::{
    maps::{Array, HashMap, Map, MapData, MapInfo},
    programs::ProgramInfo,
};
use drain_ebpf::{
    COUNTING_MAPS, HTTP2_V1, LAYOUT_VERSION, Layout, PINNED_MAPS, PinnedMap, RENAMED_MAPS, Tail,
};
use tracing::info;

use super::{gate_maps::FirstClients, link::Link, maps::open, tc::slot::SHIELD};

const PREFIX: &str = "drain_";

pub const COUNT_PROGRAM: &str = "drain_count";
pub const COUNT_LINK: &str = "drain_count_link";

#[derive(Clone)]
pub struct Pins(PathBuf);

impl Pins {
    pub fn new(dir: &Path) -> Self {
        Self(dir.to_owned())
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| name.starts_with(PREFIX))
            .collect()
    }

    /// A later version has its number in its name, so no release mistakes another's map for its own.
    pub fn path_of(&self, map: &PinnedMap) -> PathBuf {
        match map.version {
            1 => self.path(map.name),
            version => self.path(&format!("{}_v{version}", map.name)),
        }
    }

    /// Leaves only the maps that can go on being used. The loader makes the others anew.
    pub fn prepare(&self, cgroup_id: u64, max_flows: u32) -> anyhow::Result<()> {
        let wanted = Layout { version: LAYOUT_VERSION, cgroup_id };
        if !self.names().is_empty() && self.layout().ok() != Some(wanted) {
            info!("replacing pins of another layout; counts will be rebuilt from sock_diag");
            self.remove_all()?;
        }
        fs::create_dir_all(&self.0)?;
        for (old, new) in RENAMED_MAPS.into_iter().filter(|(old, _)| self.path(old).exists()) {
            fs::rename(self.path(old), self.path(new))?;
            // Version 0.2.0 ran last, and it does not keep this map up to date.
            ["drain_clients", "drain_clients_v2"]
                .into_iter()
                .try_for_each(|name| self.remove(name))?;
        }
        let fits = |map: &PinnedMap| {
            MapInfo::from_pin(self.path_of(map)).is_ok_and(|pinned| {
                pinned.key_size() as usize == map.key_size
                    && pinned.value_size() as usize == map.value_size
                    && (map.name != "drain_flows" || pinned.max_entries() == max_flows)
            })
        };
        let is_counting = |map: &&PinnedMap| COUNTING_MAPS.contains(&map.name);
        let counts_fit = PINNED_MAPS.iter().filter(is_counting).all(fits);
        let kept = PINNED_MAPS
            .iter()
            .chain([&HTTP2_V1])
            .filter(|map| fits(map) && (counts_fit || !is_counting(map)));
        let kept = Vec::from_iter(kept.map(|map| self.path_of(map)));
        for name in self.names() {
            let path = self.path(&name);
            if is_map(&name) && !kept.contains(&path) {
                info!("replacing the map {name}, which has another version or size");
                self.remove(&name)?;
            }
        }
        Ok(())
    }

    /// Version 1 of `drain_tails`, if that is what is pinned.
    pub fn first_tails(&self) -> Option<HashMap<MapData, u64, Tail>> {
        open(&|name| Ok(MapData::from_pin(self.path(name))?), "drain_tails").ok()
    }

    /// The same for `drain_clients`, unless version 0.2.0 has run since.
    pub fn first_clients(&self) -> Option<FirstClients> {
        let is_stale = RENAMED_MAPS.iter().any(|(old, _)| self.path(old).exists());
        open(&|name| Ok(MapData::from_pin(self.path(name))?), "drain_clients")
            .ok()
            .filter(|_| !is_stale)
    }

    /// For `doctor`: that the counter is attached, and whether the shield is loaded.
    pub fn check(&self) -> anyhow::Result<bool> {
        let remedy =
            || format!("no program is pinned in {}: start `drain-agent run`", self.0.display());
        ProgramInfo::from_pin(self.path(COUNT_PROGRAM)).with_context(remedy)?;
        Link::open(&self.path(COUNT_LINK)).with_context(remedy)?;
        let version = self.layout()?.version;
        ensure!(
            version == LAYOUT_VERSION,
            "the pins have layout {version}: restart the agent to replace them"
        );
        Ok(self.path(SHIELD.name).exists())
    }

    fn layout(&self) -> anyhow::Result<Layout> {
        let map = Map::from_map_data(MapData::from_pin(self.path("drain_layout"))?)?;
        Ok(Array::try_from(map)?.get(&0, 0)?)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        if let Ok(link) = Link::open(&self.path(name)) {
            // This fails for a map or a program, which need no detaching.
            let _ = link.detach();
        }
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    /// Version 0.3.0 attached each shield by a pinned link, which outlives its pod.
    pub fn remove_shield_links(&self, has_gone: impl Fn(u64) -> bool) {
        let netns_of = |name: &str| {
            let rest = name.strip_prefix("drain_shield_link_")?.trim_start_matches("out_");
            rest.split_once('_')?.0.parse().ok()
        };
        for name in self.names().iter().filter(|name| netns_of(name).is_some_and(&has_gone)) {
            let _ = self.remove(name);
        }
    }

    pub fn remove_all(&self) -> anyhow::Result<()> {
        for name in self.names() {
            self.remove(&name)
                .with_context(|| format!("cannot remove {}", self.path(&name).display()))?;
        }
        // This fails, as it should, for a directory that others use too.
        let _ = fs::remove_dir(&self.0);
        Ok(())
    }
}

/// Whether the pin is that of one of our maps, in any version.
fn is_map(pin: &str) -> bool {
    let name = pin.rsplit_once("_v").map_or(pin, |(name, _)| name);
    PINNED_MAPS.iter().any(|map| map.name == name)
}
