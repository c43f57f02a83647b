//! Typed access to the maps that count flows.

use std::time::Duration;

use anyhow::Context;
use aya::maps::{Array, HashMap, Map, MapData, MapError};
use drain_api::time::Uptime;
use drain_core::protocol;
use drain_ebpf::{Allowance, Counts, CutSecond, Faults, Flow, Layout, Tail, TailSlot, Watch};
use nix::time::ClockId;

pub(super) const BPF_ANY: u64 = 0;
pub(super) const BPF_NOEXIST: u64 = 1;
pub(super) const BPF_EXIST: u64 = 2;

/// Gives the map that has a name.
pub(super) type Find<'a> = dyn Fn(&str) -> anyhow::Result<MapData> + 'a;

pub struct Maps {
    allowance: Array<MapData, Allowance>,
    counts: HashMap<MapData, u64, Counts>,
    cuts: HashMap<MapData, CutSecond, u64>,
    faults: Array<MapData, Faults>,
    flows: HashMap<MapData, u64, Flow>,
    layout: Array<MapData, Layout>,
    tails: Array<MapData, TailSlot>,
    watches: HashMap<MapData, u64, Watch>,
}

impl Maps {
    pub fn open(find: &Find<'_>) -> anyhow::Result<Self> {
        Ok(Self {
            allowance: open(find, "drain_allowance")?,
            counts: open(find, "drain_counts")?,
            cuts: open(find, "drain_cuts")?,
            faults: open(find, "drain_faults")?,
            flows: open(find, "drain_flows")?,
            layout: open(find, "drain_layout")?,
            tails: open(find, "drain_tails")?,
            watches: open(find, "drain_watches")?,
        })
    }

    pub fn set_layout(&mut self, layout: Layout) -> Result<(), MapError> {
        self.layout.set(0, layout, BPF_ANY)
    }

    /// What is left of it.
    pub fn allowance(&self) -> Allowance {
        self.allowance.get(&0, 0).unwrap_or_default()
    }

    pub fn set_allowance(&mut self, allowance: Allowance) -> Result<(), MapError> {
        self.allowance.set(0, allowance, BPF_ANY)
    }

    pub fn faults(&self) -> Faults {
        self.faults.get(&0, 0).unwrap_or_default()
    }

    /// Starts counting a netns. Counts that an earlier agent left are kept.
    pub fn register(&mut self, netns: u64) -> Result<(), MapError> {
        if self.is_registered(netns) {
            return Ok(());
        }
        self.counts.insert(netns, Counts::default(), BPF_NOEXIST)
    }

    pub fn unregister(&mut self, netns: u64) {
        let _ = self.counts.remove(&netns);
        let _ = self.watches.remove(&netns);
    }

    pub fn registered(&self) -> Vec<u64> {
        self.counts.keys().flatten().collect()
    }

    pub fn counts(&self, netns: u64) -> Counts {
        self.counts.get(&netns, 0).unwrap_or_default()
    }

    /// The bytes that closed sockets dropped in these seconds of uptime.
    pub fn bytes_cut(&self, netns_cookie: u64, seconds: impl Iterator<Item = u64>) -> u64 {
        seconds.flat_map(|second| self.cuts.get(&CutSecond { netns_cookie, second }, 0)).sum()
    }

    pub fn is_registered(&self, netns: u64) -> bool {
        self.counts.get(&netns, 0).is_ok()
    }

    pub fn tail(&self, socket: u64) -> Option<protocol::Tail> {
        const _: () = assert!(drain_ebpf::LARGE_TAIL == drain_core::verdict::LARGE_TAIL);

        let tail = self.tails.get(&TailSlot::index(socket), 0).ok()?.tail_of(socket)?;
        let last_sent =
            Uptime::from_nanos(tail.closed_ns) - jiffy().saturating_mul(tail.idle_jiffies as u32);
        Some(protocol::Tail { socket, bytes: tail.bytes_acked, last_sent })
    }

    /// Takes over version 1 of `drain_tails`, which had an entry for each socket.
    pub fn migrate_tails(&mut self, old: &HashMap<MapData, u64, Tail>) -> Result<(), MapError> {
        let mut tails = Vec::from_iter(old.iter().flatten());
        tails.sort_by_key(|(_, tail)| tail.closed_ns);
        tails.into_iter().try_for_each(|(socket, tail)| {
            let index = TailSlot::index(socket);
            self.tails.set(index, self.tails.get(&index, 0)?.with(socket, tail), BPF_ANY)
        })
    }

    pub fn watch(&self, netns: u64) -> Watch {
        self.watches.get(&netns, 0).unwrap_or_default()
    }

    pub fn set_watch(&mut self, netns: u64, watch: Watch) -> Result<(), MapError> {
        self.watches.insert(netns, watch, BPF_ANY)
    }

    pub fn flow(&self, socket: u64) -> Option<Flow> {
        self.flows.get(&socket, 0).ok()
    }

    /// The socket and netns cookies of the flows whose netns is `wanted`. This reads the whole map.
    pub fn flows_where(&self, wanted: impl Fn(u64) -> bool) -> Vec<(u64, u64)> {
        let all = self.flows.iter().flatten();
        all.map(|(socket, flow)| (socket, flow.netns_cookie))
            .filter(|&(_, netns)| wanted(netns))
            .collect()
    }

    /// How many of these flows were still in the set.
    pub fn evict(&mut self, sockets: impl IntoIterator<Item = u64>) -> usize {
        sockets.into_iter().filter(|socket| self.flows.remove(socket).is_ok()).count()
    }
}

/// The coarse clock moves once a jiffy.
pub(super) fn jiffy() -> Duration {
    ClockId::CLOCK_MONOTONIC_COARSE.res().map(Duration::from).unwrap_or_default()
}

pub(super) fn open<T: TryFrom<Map, Error = MapError>>(
    find: &Find<'_>,
    name: &str,
) -> anyhow::Result<T> {
    let map = find(name).and_then(|data| Ok(Map::from_map_data(data)?.try_into()?));
    map.with_context(|| format!("cannot open the map {name}"))
}
