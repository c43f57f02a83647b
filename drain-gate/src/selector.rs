//! Which of a pod's traffic counts for a hook.

use std::collections::BTreeSet;

use drain_api::mesh::AMBIENT_PORTS;
use drain_wire::{
    arrivals::{FIRST_EPHEMERAL_PORT, Source},
    pod::Tables,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default)]
pub struct ArrivalSelector {
    /// The cgroup that the hook came from, or 0 if the kernel cannot tell.
    pub kubelet_cgroup: u64,
    pub gate_port: u16,
    /// The hook's own, unless a proxy in the pod serves them. Empty means all.
    pub ports: Vec<u16>,
    /// Those that nothing but a name tells the use of. See [`PortHints::left_out`].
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
        let flags = tables.clients.into_iter().flat_map(|clients| &clients.has_had_requests);
        let tallies = tables.arrivals.tallies.iter().zip(flags).filter(|(_, flag)| flag.get());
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

/// What a pod's spec suggests of its ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PortHints {
    /// Those that are named for metrics or health checks.
    pub side_ports: Vec<u16>,
    /// The one that Prometheus is told to scrape.
    pub scraped_port: Option<u16>,
    /// Whether it declares any that is not one of the first.
    pub has_other_port: bool,
    /// Istio has enrolled it in ambient mode.
    pub is_ambient: bool,
}

impl PortHints {
    /// Names are hints, and traffic is evidence. So a port is left out only if no client's request
    /// was ever read there, and the pod serves another.
    pub(crate) fn left_out(
        &self,
        mut served: impl Iterator<Item = u16>,
        with_requests: Option<&BTreeSet<u16>>,
    ) -> Vec<u16> {
        let hinted = self.side_ports.iter().copied().chain(self.scraped_port);
        let serves_another = served.any(|port| hinted.clone().all(|other| other != port));
        let with_requests = with_requests.filter(|_| serves_another);
        hinted.filter(|port| with_requests.is_some_and(|ports| !ports.contains(port))).collect()
    }
}
