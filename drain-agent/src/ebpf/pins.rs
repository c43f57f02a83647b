//! The pin directory. Every pin's name starts with `drain_`, and no other file is ever touched.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use aya::{
    maps::{Array, Map, MapData, MapInfo},
    programs::ProgramInfo,
};
use drain_ebpf::{
    Address, Arrivals, Call, Counts, CutSecond, Dial, Faults, Flow, LAYOUT_VERSION, Layout, Notes,
    Origin, PodPort, Ports, Tail, Tuple, Watch,
};

use super::link::PinnedLink;

const PREFIX: &str = "drain_";

pub const COUNT_PROGRAM: &str = "drain_count";
pub const COUNT_LINK: &str = "drain_count_link";
pub const SHIELD_PROGRAM: &str = "drain_shield";

/// The pinned maps, with the sizes of their keys and values.
pub const MAPS: [(&str, usize, usize); 17] = [
    ("drain_arrivals", 8, size_of::<Arrivals>()),
    ("drain_calls", size_of::<Tuple>(), size_of::<Call>()),
    ("drain_closing", size_of::<PodPort>(), 8),
    ("drain_counts", 8, size_of::<Counts>()),
    ("drain_cuts", size_of::<CutSecond>(), 8),
    ("drain_early", size_of::<Tuple>(), size_of::<Notes>()),
    ("drain_events", 0, 0),
    ("drain_faults", 4, size_of::<Faults>()),
    ("drain_flows", 8, size_of::<Flow>()),
    ("drain_gated", size_of::<Address>(), 8),
    ("drain_layout", 4, size_of::<Layout>()),
    ("drain_notes", 4, size_of::<Notes>()),
    ("drain_origins", size_of::<Dial>(), size_of::<Origin>()),
    ("drain_ports", size_of::<Address>(), size_of::<Ports>()),
    ("drain_stand_ins", 8, 8),
    ("drain_tails", 8, size_of::<Tail>()),
    ("drain_watches", 8, size_of::<Watch>()),
];

/// Those that layout 1 did not have at first. They start empty, so pins that lack them still fit.
const LATER_MAPS: [&str; 9] = [
    "drain_arrivals",
    "drain_calls",
    "drain_closing",
    "drain_cuts",
    "drain_early",
    "drain_notes",
    "drain_ports",
    "drain_stand_ins",
    "drain_tails",
];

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

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| name.starts_with(PREFIX))
            .collect()
    }

    /// Whether the maps that are pinned here can go on being used.
    pub fn fit(&self, cgroup_id: u64, max_flows: u32) -> bool {
        let fits = |&(name, key, value): &(&str, usize, usize)| {
            let is_yet_to_come = LATER_MAPS.contains(&name) && !self.path(name).exists();
            is_yet_to_come
                || MapInfo::from_pin(self.path(name)).is_ok_and(|map| {
                    (map.key_size() as usize, map.value_size() as usize) == (key, value)
                        && (name != "drain_flows" || map.max_entries() == max_flows)
                })
        };
        let wanted = Layout { version: LAYOUT_VERSION, cgroup_id };
        MAPS.iter().all(fits) && self.layout().is_ok_and(|layout| layout == wanted)
    }

    /// For `doctor`: that the counter is attached, and whether the shield is loaded.
    pub fn check(&self) -> anyhow::Result<bool> {
        let remedy =
            || format!("no program is pinned in {}: start `drain-agent run`", self.0.display());
        ProgramInfo::from_pin(self.path(COUNT_PROGRAM)).with_context(remedy)?;
        PinnedLink::open(&self.path(COUNT_LINK)).with_context(remedy)?;
        let version = self.layout()?.version;
        ensure!(
            version == LAYOUT_VERSION,
            "the pins have layout {version}: restart the agent to replace them"
        );
        Ok(self.path(SHIELD_PROGRAM).exists())
    }

    fn layout(&self) -> anyhow::Result<Layout> {
        let map = Map::from_map_data(MapData::from_pin(self.path("drain_layout"))?)?;
        Ok(Array::try_from(map)?.get(&0, 0)?)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        if let Ok(link) = PinnedLink::open(&self.path(name)) {
            // This fails for a map or a program, which need no detaching.
            let _ = link.detach();
        }
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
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
