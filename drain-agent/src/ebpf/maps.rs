//! Typed access to the maps.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::Context;
use aya::maps::{Array, HashMap, Map, MapData, MapError};
use drain_core::{protocol, time::Uptime};
use drain_ebpf::{
    Address, ArrivalKind, Arrivals, Counts, CutSecond, Dial, Faults, Flow, Layout, Origin, Tail,
    Watch,
};
use nix::time::ClockId;

const BPF_ANY: u64 = 0;
const BPF_NOEXIST: u64 = 1;

type Find<'a> = dyn Fn(&str) -> anyhow::Result<MapData> + 'a;

pub struct Maps {
    arrivals: HashMap<MapData, ArrivalKind, Arrivals>,
    counts: HashMap<MapData, u64, Counts>,
    cuts: HashMap<MapData, CutSecond, u64>,
    faults: Array<MapData, Faults>,
    flows: HashMap<MapData, u64, Flow>,
    gated: HashMap<MapData, Address, u64>,
    layout: Array<MapData, Layout>,
    origins: HashMap<MapData, Dial, Origin>,
    tails: HashMap<MapData, u64, Tail>,
    watches: HashMap<MapData, u64, Watch>,
}

impl Maps {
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
            arrivals: open(find, "drain_arrivals")?,
            counts: open(find, "drain_counts")?,
            cuts: open(find, "drain_cuts")?,
            faults: open(find, "drain_faults")?,
            flows: open(find, "drain_flows")?,
            gated: open(find, "drain_gated")?,
            layout: open(find, "drain_layout")?,
            origins: open(find, "drain_origins")?,
            tails: open(find, "drain_tails")?,
            watches: open(find, "drain_watches")?,
        })
    }

    pub fn set_layout(&mut self, layout: Layout) -> Result<(), MapError> {
        self.layout.set(0, layout, BPF_ANY)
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

    /// This reads the whole map, which has entries only for the gates that are running.
    pub fn arrivals(&self, netns: u64) -> impl Iterator<Item = (ArrivalKind, Arrivals)> {
        self.arrivals.iter().flatten().filter(move |(kind, _)| kind.netns_cookie == netns)
    }

    pub fn lost_arrivals(&self) -> Arrivals {
        self.arrivals.get(&ArrivalKind::LOST, 0).unwrap_or_default()
    }

    pub fn remove_arrivals_where(&mut self, unwanted: impl Fn(u64) -> bool) {
        let kinds = self.arrivals.keys().flatten().filter(|kind| unwanted(kind.netns_cookie));
        for kind in Vec::from_iter(kinds) {
            let _ = self.arrivals.remove(&kind);
        }
    }

    /// No hook of an earlier agent's is running any more.
    pub fn reset_arrivals(&mut self) -> Result<(), MapError> {
        self.remove_arrivals_where(|_| true);
        self.arrivals.insert(ArrivalKind::LOST, Arrivals::default(), BPF_ANY)
    }

    pub fn is_registered(&self, netns: u64) -> bool {
        self.counts.get(&netns, 0).is_ok()
    }

    pub fn tail(&self, socket: u64) -> Option<protocol::Tail> {
        const _: () = assert!(drain_ebpf::LARGE_TAIL == drain_core::verdict::LARGE_TAIL);

        let tail = self.tails.get(&socket, 0).ok()?;
        // The coarse clock moves once a jiffy.
        let jiffy = ClockId::CLOCK_MONOTONIC_COARSE.res().map(Duration::from).unwrap_or_default();
        let last_sent =
            Uptime::from_nanos(tail.closed_ns) - jiffy.saturating_mul(tail.idle_jiffies as u32);
        Some(protocol::Tail { socket, bytes: tail.bytes_acked, last_sent })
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
