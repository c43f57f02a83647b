//! Who is calling a listener, and from where.

use std::{net::SocketAddr, time::Duration};

use drain_api::{tcp::are_in_one_pod, time::Uptime};
use drain_ebpf::Origin;

use crate::{kubelet, model::Cookie};

/// An older note of a dial is about an earlier use of the source port.
const DIAL_LIFETIME: Duration = Duration::from_secs(30);

/// Where a listener is.
#[derive(Clone, Copy)]
pub struct Site {
    pub cookie: Cookie,
    /// One at which the node can reach it.
    pub address: Option<SocketAddr>,
}

/// One connection to a listener.
#[derive(Clone, Copy)]
pub struct Caller {
    pub site: Site,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// The node's own network. The cgroup is 0 if the kernel cannot tell.
    Node {
        cgroup: u64,
    },
    /// The pod's own loopback.
    Pod,
    /// Inside the pod too, but to the pod's address, which is where a sidecar passes calls on to.
    Sidecar,
    Elsewhere,
}

impl Place {
    /// `origin` gives eBPF's note of who on the node has dialled the connection.
    pub fn of(
        local: SocketAddr,
        peer: SocketAddr,
        origin: impl FnOnce() -> Option<Origin>,
    ) -> Self {
        if [local, peer].iter().all(|end| end.ip().to_canonical().is_loopback()) {
            return Self::Pod;
        }
        if are_in_one_pod(local.ip(), peer.ip()) {
            return Self::Sidecar;
        }
        let noted = origin()
            .filter(|origin| Uptime::from_nanos(origin.dialled_ns).elapsed() < DIAL_LIFETIME);
        // eBPF has no note of a dial that is older than its maps.
        let cgroup = noted.map(|origin| origin.cgroup).or_else(|| kubelet::dialler(local, peer));
        cgroup.map_or(Self::Elsewhere, |cgroup| Self::Node { cgroup })
    }
}
