//! Typed access to the maps.

use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use aya::maps::{Array, HashMap, Map, MapData, MapError};
use drain_ebpf::{Address, Counts, Dial, Faults, Flow, Layout, Origin, Watch};

use super::Pins;

const BPF_ANY: u64 = 0;
const BPF_NOEXIST: u64 = 1;

type Find<'a> = dyn Fn(&str) -> anyhow::Result<MapData> + 'a;

pub struct Maps {
    counts: HashMap<MapData, u64, Counts>,
    faults: Array<MapData, Faults>,
    flows: HashMap<MapData, u64, Flow>,
    gated: HashMap<MapData, Address, u64>,
    layout: Array<MapData, Layout>,
    origins: HashMap<MapData, Dial, Origin>,
    watches: HashMap<MapData, u64, Watch>,
}

impl Maps {
    pub fn pinned(pins: &Pins) -> anyhow::Result<Self> {
        Self::open(&|name| Ok(MapData::from_pin(pins.path(name))?))
    }

    /// `find` gives the map that has a name.
    pub fn open(find: &Find<'_>) -> anyhow::Result<Self> {
        fn open<T: TryFrom<Map, Error = MapError>>(
            find: &Find<'_>,
            name: &str,
        ) -> anyhow::Result<T> {
            let map = find(name).and_then(|data| Ok(Map::from_map_data(data)?.try_into()?));
            map.with_context(|| format!("cannot open the map {name}"))
        }
        Ok(Self {
            counts: open(find, "drain_counts")?,
            faults: open(find, "drain_faults")?,
            flows: open(find, "drain_flows")?,
            gated: open(find, "drain_gated")?,
            layout: open(find, "drain_layout")?,
            origins: open(find, "drain_origins")?,
            watches: open(find, "drain_watches")?,
        })
    }

    pub fn layout(&self) -> Layout {
        self.layout.get(&0, 0).unwrap_or_default()
    }

    pub fn set_layout(&mut self, layout: Layout) -> Result<(), MapError> {
        self.layout.set(0, layout, BPF_ANY)
    }

    pub fn faults(&self) -> Faults {
        self.faults.get(&0, 0).unwrap_or_default()
    }

    /// Starts counting a netns. Counts that an earlier agent left are kept.
    pub fn register(&mut self, netns: u64) -> Result<(), MapError> {
        if self.counts.get(&netns, 0).is_ok() {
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

    pub fn watch(&self, netns: u64) -> Watch {
        self.watches.get(&netns, 0).unwrap_or_default()
    }

    pub fn set_watch(&mut self, netns: u64, watch: Watch) -> Result<(), MapError> {
        self.watches.insert(netns, watch, BPF_ANY)
    }

    pub fn flow(&self, socket: u64) -> Option<Flow> {
        self.flows.get(&socket, 0).ok()
    }

    /// The socket cookies of the flows whose netns is `wanted`. This reads the whole map.
    pub fn flows_where(&self, wanted: impl Fn(u64) -> bool) -> Vec<u64> {
        let all = self.flows.iter().flatten();
        all.filter(|(_, flow)| wanted(flow.netns_cookie)).map(|(socket, _)| socket).collect()
    }

    /// How many of these flows were still in the set.
    pub fn evict(&mut self, sockets: impl IntoIterator<Item = u64>) -> usize {
        sockets.into_iter().filter(|socket| self.flows.remove(socket).is_ok()).count()
    }

    pub fn add_gated(&mut self, ip: IpAddr, netns: u64) -> Result<(), MapError> {
        self.gated.insert(address(ip), netns, BPF_ANY)
    }

    /// Goes by netns and not by address, which another pod may have by now.
    pub fn remove_gated_where(&mut self, unwanted: impl Fn(u64) -> bool) {
        for (address, _) in
            self.gated.iter().flatten().filter(|&(_, netns)| unwanted(netns)).collect::<Vec<_>>()
        {
            let _ = self.gated.remove(&address);
        }
    }

    /// Who on this node last dialled `local` from `peer`'s port.
    pub fn origin(&self, local: SocketAddr, peer: SocketAddr) -> Option<Origin> {
        self.origins
            .get(
                &Dial {
                    address: address(local.ip()),
                    port: local.port(),
                    source_port: peer.port(),
                },
                0,
            )
            .ok()
    }
}

fn address(ip: IpAddr) -> Address {
    let octets = match ip {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    };
    std::array::from_fn(|word| u32::from_ne_bytes(octets.as_chunks().0[word]))
}
