//! Which of a pod's traffic counts for a hook.

use std::collections::BTreeSet;

use drain_wire::arrivals::{FIRST_EPHEMERAL_PORT, Source};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default)]
pub struct ArrivalSelector {
    /// The cgroup that the hook came from, or 0 if the kernel cannot tell.
    pub kubelet_cgroup: u64,
    pub gate_port: u16,
    /// The hook's own. Empty means all.
    pub ports: Vec<u16>,
    pub left_out: Vec<u16>,
}

impl ArrivalSelector {
    pub fn counts(&self, source: Source) -> bool {
        let Source { cgroup, port, is_udp } = source;
        if is_udp {
            let is_meant = |&named: &u16| named.min(FIRST_EPHEMERAL_PORT) == port;
            return self.ports.is_empty() || self.ports.iter().any(is_meant);
        }
        let is_kubelets = cgroup != 0 && cgroup == self.kubelet_cgroup as u32;
        let is_left_out = port == self.gate_port || self.left_out.contains(&port);
        !is_kubelets && !is_left_out && self.covers(port)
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
}

impl PortHints {
    /// The ports that a hook leaves out by default, if the pod serves these.
    pub fn left_out(&self, served: &BTreeSet<u16>) -> Vec<u16> {
        let serves_another = |scraped: &u16| {
            served.iter().any(|port| port != scraped && !self.side_ports.contains(port))
        };
        self.side_ports.iter().copied().chain(self.scraped_port.filter(serves_another)).collect()
    }
}
