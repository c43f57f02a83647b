//! Tells kubelet's connections from others. kubelet shares its address with the whole node, but
//! has a cgroup of its own.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering},
};

use drain_core::diag::Diag;

const PROBE_AGENT: &str = "kube-probe/";

/// kubelet's cgroup, as the agent's own probes have shown it.
#[derive(Default)]
pub struct Kubelet(AtomicU64);

impl Kubelet {
    /// 0 until it is known.
    pub fn cgroup(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// For each request that the agent serves.
    pub fn note_request(&self, user_agent: &str, local: SocketAddr, peer: SocketAddr) {
        if user_agent.starts_with(PROBE_AGENT)
            && let Some(cgroup) = dialler(local, peer)
        {
            self.0.store(cgroup, Ordering::Relaxed);
        }
    }
}

/// The cgroup at the other end of an accepted connection, if that end is in the node's own netns.
pub fn dialler(local: SocketAddr, peer: SocketAddr) -> Option<u64> {
    Diag::open().ok()?.cgroup_of(peer, local).ok()?
}
