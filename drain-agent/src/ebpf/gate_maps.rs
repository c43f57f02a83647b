//! Typed access to the maps that only gates use.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use aya::maps::{HashMap, MapData, MapError};
use drain_core::time::Uptime;
use drain_ebpf::{Address, Call, Dial, Origin, PodPort, SharedValue, Tuple};
use drain_wire::{arrivals::Arrivals, pod::Tables};

use super::maps::{BPF_ANY, BPF_EXIST, BPF_NOEXIST, Find, open};

pub struct GateMaps {
    arrivals: HashMap<MapData, u64, [u8; size_of::<Arrivals>()]>,
    calls: HashMap<MapData, Tuple, Call>,
    closing: HashMap<MapData, PodPort, u64>,
    gated: HashMap<MapData, Address, u64>,
    origins: HashMap<MapData, Dial, Origin>,
    fallback_sleeps: HashMap<MapData, u64, u64>,
}

/// A pod's tables, as they were when they were read.
pub struct TablesCopy {
    arrivals: Arrivals,
}

impl TablesCopy {
    pub fn tables(&self) -> Tables<'_> {
        Tables { arrivals: &self.arrivals }
    }
}

impl GateMaps {
    pub fn open(find: &Find<'_>) -> anyhow::Result<Self> {
        Ok(Self {
            arrivals: open(find, "drain_arrivals")?,
            calls: open(find, "drain_calls")?,
            closing: open(find, "drain_closing")?,
            gated: open(find, "drain_gated")?,
            origins: open(find, "drain_origins")?,
            fallback_sleeps: open(find, "drain_fallback_sleeps")?,
        })
    }

    /// Starts counting a netns's arrivals. What an earlier agent counted is kept.
    pub fn add(&mut self, netns: u64, addresses: &[IpAddr], is_new: bool) -> Result<(), MapError> {
        if self.arrivals.get(&netns, 0).is_err() {
            let arrivals = Arrivals::default();
            arrivals.unwatched_until_ns.set(if is_new { 0 } else { Uptime::now().as_nanos() });
            self.arrivals.insert(netns, bytes_of(arrivals), BPF_NOEXIST)?;
        }
        addresses.iter().try_for_each(|&ip| self.gated.insert(address(ip), netns, BPF_ANY))
    }

    /// Goes by netns and not by address, which another pod may have by now.
    pub fn remove_where(&mut self, unwanted: impl Fn(u64) -> bool) {
        let gated =
            Vec::from_iter(self.gated.iter().flatten().filter(|&(_, netns)| unwanted(netns)));
        for (address, _) in gated {
            let _ = self.gated.remove(&address);
        }
        let known = self.arrivals.keys().chain(self.fallback_sleeps.keys()).flatten();
        for netns in Vec::from_iter(known.filter(|&netns| unwanted(netns))) {
            let _ = self.arrivals.remove(&netns);
            let _ = self.fallback_sleeps.remove(&netns);
        }
    }

    pub fn tables(&self, netns: u64) -> Option<TablesCopy> {
        Some(TablesCopy { arrivals: Arrivals::from_bytes(&self.arrivals.get(&netns, 0).ok()?)? })
    }

    /// For how long the filters keep the netns's hooks waiting when no agent answers.
    pub fn set_fallback_sleep(
        &mut self,
        netns: u64,
        wait: Option<Duration>,
    ) -> Result<(), MapError> {
        match wait.map(|wait| wait.as_nanos().try_into().unwrap_or(u64::MAX)) {
            Some(nanos) => self.fallback_sleeps.insert(netns, nanos, BPF_ANY),
            None if self.fallback_sleeps.get(&netns, 0).is_ok() => {
                self.fallback_sleeps.remove(&netns)
            }
            None => Ok(()),
        }
    }

    /// Until when responses from the port tell their clients to close.
    pub fn set_closing(
        &mut self,
        netns_cookie: u64,
        port: u16,
        until: Uptime,
    ) -> Result<(), MapError> {
        self.closing.insert(PodPort { netns_cookie, port: port.into() }, until.as_nanos(), BPF_ANY)
    }

    /// Who on this node last dialled `local` from `peer`'s port.
    pub fn origin(&self, local: SocketAddr, peer: SocketAddr) -> Option<Origin> {
        let dial =
            Dial { address: address(local.ip()), port: local.port(), source_port: peer.port() };
        self.origins.get(&dial, 0).ok()
    }

    /// When the caller sent its first SYN, which may have been before this agent started.
    pub fn call_began(&self, local: SocketAddr, peer: SocketAddr) -> Option<Uptime> {
        Some(Uptime::from_nanos(self.calls.get(&tuple(local, peer), 0).ok()?.began_ns))
    }

    /// Keeps the filters from taking the agent for frozen before `until`.
    pub fn keep_call(&mut self, local: SocketAddr, peer: SocketAddr, until: Uptime) {
        let tuple = tuple(local, peer);
        if let Ok(call) = self.calls.get(&tuple, 0) {
            let kept_until_ns = call.kept_until_ns.max(until.as_nanos());
            let _ = self.calls.insert(tuple, Call { kept_until_ns, ..call }, BPF_EXIST);
        }
    }

    /// Lets the caller hear at once that the connection is closed.
    pub fn forget_call(&mut self, local: SocketAddr, peer: SocketAddr) {
        let _ = self.calls.remove(&tuple(local, peer));
    }
}

fn bytes_of<const N: usize>(mut value: impl SharedValue) -> [u8; N] {
    let bytes = value.as_bytes();
    std::array::from_fn(|index| bytes[index])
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
    std::array::from_fn(|word| u32::from_ne_bytes(octets.as_chunks().0[word]))
}
