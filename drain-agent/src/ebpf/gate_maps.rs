//! Typed access to the maps of pods that have a gate, are followed or are terminating.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use aya::{
    Pod,
    maps::{HashMap, MapData, MapError},
};
use drain_api::time::Uptime;
use drain_ebpf::{Address, Dial, Origin, PendingCall, PodPort, Tuple};
use drain_wire::{
    arrivals::Arrivals, clients::Clients, endings::Endings, http1::ScrapePath, pod::Tables,
};
use zerocopy::transmute;

use super::maps::{BPF_ANY, BPF_EXIST, BPF_NOEXIST, Find, open};

/// Version 1 of `drain_clients`, whose values are the first part of today's.
pub type FirstClients = HashMap<MapData, u64, [u8; std::mem::offset_of!(Clients, sums)]>;

pub struct GateMaps {
    arrivals: HashMap<MapData, u64, [u8; size_of::<Arrivals>()]>,
    /// The calls from the node, and all other calls.
    calls: [HashMap<MapData, Tuple, PendingCall>; 2],
    clients: HashMap<MapData, u64, [u8; size_of::<Clients>()]>,
    closing: HashMap<MapData, PodPort, u64>,
    endings: HashMap<MapData, u64, [u8; size_of::<Endings>()]>,
    gated: HashMap<MapData, Address, u64>,
    origins: HashMap<MapData, Dial, Origin>,
    fallback_sleeps: HashMap<MapData, u64, u64>,
    scrape_paths: HashMap<MapData, u64, [u8; size_of::<ScrapePath>()]>,
}

/// A pod's tables, as they were when they were read.
pub struct TablesCopy {
    arrivals: Arrivals,
    clients: Option<Clients>,
}

impl TablesCopy {
    pub fn tables(&self) -> Tables<'_> {
        Tables { arrivals: &self.arrivals, clients: self.clients.as_ref(), crowd: None }
    }
}

impl GateMaps {
    pub fn open(find: &Find<'_>) -> anyhow::Result<Self> {
        Ok(Self {
            arrivals: open(find, "drain_arrivals")?,
            calls: [open(find, "drain_node_calls")?, open(find, "drain_calls")?],
            clients: open(find, "drain_clients")?,
            closing: open(find, "drain_closing")?,
            endings: open(find, "drain_endings")?,
            gated: open(find, "drain_gated")?,
            origins: open(find, "drain_origins")?,
            fallback_sleeps: open(find, "drain_fallback_sleeps")?,
            scrape_paths: open(find, "drain_scrape_paths")?,
        })
    }

    /// Starts counting a netns's arrivals. What an earlier agent counted is kept.
    pub fn add(&mut self, netns: u64, addresses: &[IpAddr], is_new: bool) -> Result<(), MapError> {
        if self.arrivals.get(&netns, 0).is_err() {
            let arrivals = Arrivals::default();
            arrivals.unwatched_until_ns.set(if is_new { 0 } else { Uptime::now().as_nanos() });
            let bytes: [u8; _] = transmute!(arrivals);
            self.arrivals.insert(netns, bytes, BPF_NOEXIST)?;
        }
        addresses.iter().try_for_each(|&ip| self.gated.insert(address(ip), netns, BPF_ANY))
    }

    /// Starts telling a gated netns's clients apart, unless an earlier agent has.
    pub fn add_clients(&mut self, netns: u64, is_new: bool) -> Result<(), MapError> {
        if self.has_clients(netns) {
            return Ok(());
        }
        let arrivals = self.tables(netns).map(|copy| copy.arrivals).unwrap_or_default();
        let has_had_traffic = !is_new || arrivals.tallies.iter().any(|one| one.source().is_some());
        self.clients.insert(netns, no_clients(has_had_traffic), BPF_NOEXIST)
    }

    pub fn migrate_clients(&mut self, old: &FirstClients) -> Result<(), MapError> {
        old.iter().flatten().try_for_each(|(netns, first_part)| {
            let mut clients = [0; _];
            clients[..first_part.len()].copy_from_slice(&first_part);
            self.clients.insert(netns, clients, BPF_ANY)
        })
    }

    /// Starts counting how a netns's connections end, unless an earlier agent has.
    pub fn add_endings(&mut self, netns: u64) -> Result<(), MapError> {
        if self.endings(netns).is_some() {
            return Ok(());
        }
        self.endings.insert(netns, [0; _], BPF_NOEXIST)
    }

    pub fn endings(&self, netns: u64) -> Option<Endings> {
        Some(transmute!(self.endings.get(&netns, 0).ok()?))
    }

    /// The netns that has this address, if it has a gate or is terminating.
    pub fn netns_at(&self, ip: IpAddr) -> Option<u64> {
        self.gated.get(&address(ip), 0).ok()
    }

    pub fn has_clients(&self, netns: u64) -> bool {
        self.clients.get(&netns, 0).is_ok()
    }

    /// For a netns whose filters have missed packets. What is known of its clients starts afresh.
    pub fn note_unwatched(&mut self, netns: u64) {
        let _ = self.clients.insert(netns, no_clients(true), BPF_EXIST);
    }

    /// Goes by netns and not by address, which another pod may have by now.
    pub fn remove_where(&mut self, unwanted: impl Fn(u64) -> bool) {
        let gated =
            Vec::from_iter(self.gated.iter().flatten().filter(|&(_, netns)| unwanted(netns)));
        for (address, _) in gated {
            let _ = self.gated.remove(&address);
        }
        let known = self
            .arrivals
            .keys()
            .chain(self.clients.keys())
            .chain(self.endings.keys())
            .chain(self.fallback_sleeps.keys())
            .chain(self.scrape_paths.keys())
            .flatten();
        for netns in Vec::from_iter(known.filter(|&netns| unwanted(netns))) {
            let _ = self.arrivals.remove(&netns);
            let _ = self.clients.remove(&netns);
            let _ = self.endings.remove(&netns);
            let _ = self.fallback_sleeps.remove(&netns);
            let _ = self.scrape_paths.remove(&netns);
        }
    }

    pub fn tables(&self, netns: u64) -> Option<TablesCopy> {
        let arrivals = transmute!(self.arrivals.get(&netns, 0).ok()?);
        let clients = self.clients.get(&netns, 0).ok().map(|bytes| transmute!(bytes));
        Some(TablesCopy { arrivals, clients })
    }

    pub fn set_scrape_path(
        &mut self,
        netns: u64,
        path: Option<ScrapePath>,
    ) -> Result<(), MapError> {
        set(&mut self.scrape_paths, netns, path.map(|path| transmute!(path)))
    }

    /// For how long the filters keep the netns's hooks waiting when no agent answers.
    pub fn set_fallback_sleep(
        &mut self,
        netns: u64,
        wait: Option<Duration>,
    ) -> Result<(), MapError> {
        let nanos = wait.map(|wait| wait.as_nanos().try_into().unwrap_or(u64::MAX));
        set(&mut self.fallback_sleeps, netns, nanos)
    }

    /// Until when the port's clients are told to leave.
    pub fn set_closing(&mut self, port: PodPort, until: Uptime) -> Result<(), MapError> {
        self.closing.insert(port, until.as_nanos(), BPF_ANY)
    }

    /// Who on this node last dialled `local` from `peer`'s port.
    pub fn origin(&self, local: SocketAddr, peer: SocketAddr) -> Option<Origin> {
        let dial =
            Dial { address: address(local.ip()), port: local.port(), source_port: peer.port() };
        self.origins.get(&dial, 0).ok()
    }

    /// When the caller sent its first SYN, which may have been before this agent started. `None` if
    /// the filters did not see that.
    pub fn call_began(&self, local: SocketAddr, peer: SocketAddr) -> Option<Uptime> {
        let call = self.calls.iter().find_map(|calls| calls.get(&tuple(local, peer), 0).ok())?;
        Some(Uptime::from_nanos(call.began_ns))
    }

    /// For a call that the agent makes from `own`. A mesh may change that address on the way.
    pub fn has_seen_own_call(&self, gate: SocketAddr, own: SocketAddr) -> bool {
        let ([from_node, _], sent) = (&self.calls, tuple(gate, own));
        let is_it = |seen: Tuple| (seen.destination, seen.ports) == (sent.destination, sent.ports);
        self.call_began(gate, own).is_some() || from_node.keys().flatten().any(is_it)
    }

    /// Keeps the filters from taking the agent for frozen before `until`.
    pub fn keep_call(&mut self, local: SocketAddr, peer: SocketAddr, until: Uptime) {
        let tuple = tuple(local, peer);
        for calls in &mut self.calls {
            if let Ok(call) = calls.get(&tuple, 0) {
                let kept_until_ns = call.kept_until_ns.max(until.as_nanos());
                let _ = calls.insert(tuple, PendingCall { kept_until_ns, ..call }, BPF_EXIST);
            }
        }
    }

    /// Lets the caller hear at once that the connection is closed.
    pub fn forget_call(&mut self, local: SocketAddr, peer: SocketAddr) {
        self.calls.iter_mut().for_each(|calls| drop(calls.remove(&tuple(local, peer))));
    }

    /// The filters forget a call when it ends, but do not see its caller give up, or its pod go.
    pub fn forget_abandoned_calls(&mut self) {
        /// TCP repeats a segment at least every 120 s.
        const SILENCE: Duration = Duration::from_secs(130);

        let [from_node, _] = &mut self.calls;
        let is_abandoned = |(tuple, call): &(Tuple, PendingCall)| {
            self.gated.get(&tuple.destination, 0).is_err()
                || Uptime::from_nanos(call.kept_until_ns).elapsed() > SILENCE
        };
        for (tuple, _) in Vec::from_iter(from_node.iter().flatten().filter(is_abandoned)) {
            let _ = from_node.remove(&tuple);
        }
    }
}

fn set<V: Pod + PartialEq>(
    map: &mut HashMap<MapData, u64, V>,
    netns: u64,
    value: Option<V>,
) -> Result<(), MapError> {
    match value {
        _ if map.get(&netns, 0).ok() == value => Ok(()),
        Some(value) => map.insert(netns, value, BPF_ANY),
        None => map.remove(&netns),
    }
}

fn no_clients(has_missed_some: bool) -> [u8; size_of::<Clients>()] {
    let clients = Clients::default();
    clients.unwatched_until_ns.set(if has_missed_some { Uptime::now().as_nanos() } else { 0 });
    transmute!(clients)
}

fn tuple(local: SocketAddr, peer: SocketAddr) -> Tuple {
    let ports = [peer.port(), local.port()].map(u16::to_be);
    Tuple { source: address(peer.ip()), destination: address(local.ip()), ports }
}

fn address(ip: IpAddr) -> Address {
    let octets = match ip {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    };
    transmute!(octets)
}
