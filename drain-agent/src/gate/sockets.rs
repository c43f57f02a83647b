//! What the kernel knows of a gated netns. Each function can take long, and so needs a thread.

use std::{collections::HashSet, io};

use drain_core::{
    diag::Diag,
    flow::{Flow, State},
    netns::Netns,
    time::Uptime,
};

use crate::{
    ebpf::Maps,
    model::{Arrivals, Cookie, Filter, Tally, Target},
};

/// The live inbound flows that count for a hook.
pub fn read_inbound(target: &Target, filter: &Filter, maps: &Maps) -> io::Result<Vec<Flow>> {
    let netns = Netns::reopen(&target.path, target.cookie).map_err(io::Error::other)?;
    let mut flows = netns.enter(Diag::open)?.snapshot(&[State::Listen])?;
    let listeners = flows.iter().filter(|flow| flow.state == State::Listen);
    let listening: HashSet<_> = listeners.map(|flow| flow.local.port()).collect();
    flows.retain(|flow| {
        let port = flow.local.port();
        let origin_cgroup = || maps.flow(flow.cookie).map_or(0, |entry| entry.origin_cgroup);
        flow.is_live() && listening.contains(&port) && filter.counts(origin_cgroup(), port)
    });
    Ok(flows)
}

pub fn read_arrivals(maps: &Maps, cookie: Cookie) -> Arrivals {
    let tallies = maps.arrivals(cookie).map(|(kind, arrivals)| {
        let last = Uptime::from_nanos(arrivals.last_ns);
        (kind.origin_cgroup, kind.port as u16, Tally { connections: arrivals.connections, last })
    });
    Arrivals {
        tallies: tallies.collect(),
        last_lost: Uptime::from_nanos(maps.lost_arrivals().last_ns),
    }
}
