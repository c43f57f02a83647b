//! Which of a pod's traffic counts for a hook.

use std::collections::BTreeSet;

use drain_api::mesh::AMBIENT_PORTS;
use drain_wire::{
    arrivals::{FIRST_EPHEMERAL_PORT, Source},
    pod::Tables,
};

#[derive(Clone, Debug, Default)]
pub struct ArrivalSelector {
    /// The cgroup that the hook came from, or 0 if the kernel cannot tell.
    pub kubelet_cgroup: u64,
    pub gate_port: u16,
    /// The hook's own, unless a proxy in the pod serves them. Empty means all.
    pub ports: Vec<u16>,
    /// The ports that nothing but a name tells the use of. See `PortHints::left_out`.
    pub left_out: Vec<u16>,
    /// Each client is counted where ztunnel connects to the app, so ztunnel's own ports are not.
    pub is_ambient: bool,
}

impl ArrivalSelector {
    pub fn counts(&self, source: Source) -> bool {
        let Source { port, is_udp, .. } = source;
        if is_udp {
            let is_meant = |&named: &u16| named.min(FIRST_EPHEMERAL_PORT) == port;
            return self.ports.is_empty() || self.ports.iter().any(is_meant);
        }
        let is_ztunnels = self.is_ambient && AMBIENT_PORTS.contains(&port);
        let is_left_out = port == self.gate_port || self.left_out.contains(&port) || is_ztunnels;
        !self.is_kubelets(source) && !is_left_out && self.covers(port)
    }

    /// The ports at which a client's HTTP request has been read. `None` if that may be any.
    pub(crate) fn ports_with_requests(&self, tables: Tables<'_>) -> Option<BTreeSet<u16>> {
        let versions = tables.clients.into_iter().flat_map(|clients| &clients.requests);
        let tallies = tables.arrivals.tallies.iter().zip(versions).filter(|(_, it)| !it.is_empty());
        let sources = tallies.map(|(tally, _)| tally.source());
        let of_clients = sources.filter(|source| source.is_none_or(|one| !self.is_kubelets(one)));
        of_clients.map(|source| Some(source?.port)).collect()
    }

    fn is_kubelets(&self, source: Source) -> bool {
        source.cgroup != 0 && source.cgroup == self.kubelet_cgroup as u32
    }

    pub(crate) fn covers(&self, port: u16) -> bool {
        self.ports.is_empty() || self.ports.contains(&port)
    }
}
