//! Sums what a pod's clients met while it terminated.

use drain_api::{termination::Protocol, time::Uptime};
use drain_pod::ports::PortHints;
use drain_wire::{
    arrivals::{Source, Tally},
    endings::{EndTally, Endings, Protocols},
    heard,
    pod::Tables,
};

use crate::{
    ArrivalSelector,
    traffic::{Traffic, counts, time},
};

const PROTOCOLS: [(heard::Protocol, Protocol); 5] = [
    (heard::Protocol::Http1, Protocol::Http1),
    (heard::Protocol::Http2, Protocol::Http2),
    (heard::Protocol::Tls, Protocol::Tls),
    (heard::Protocol::Stream, Protocol::Stream),
    (heard::Protocol::Other, Protocol::Other),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failures {
    pub requests_cut: u64,
    /// Those of them that their clients dropped at a GOAWAY.
    pub requests_dropped: u64,
    pub connections_refused: u64,
    pub connections_cut: u64,
    pub protocols: Vec<Protocol>,
    pub cut_protocols: Vec<Protocol>,
    /// When something last arrived, or was sent to a client.
    pub last_used: Option<Uptime>,
}

/// What tells a pod's clients from its monitors.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub hints: PortHints,
    /// The ports that the pod's hooks name. Empty means all.
    pub hook_ports: Vec<u16>,
    /// 0 if it is not known.
    pub kubelet_cgroup: u64,
    pub gate_port: u16,
}

impl Failures {
    pub fn of(tables: Tables<'_>, endings: &Endings, scope: &Scope) -> Self {
        let &Scope { ref hints, ref hook_ports, kubelet_cgroup, gate_port } = scope;
        let is_ambient = hints.is_ambient;
        let selector =
            &mut ArrivalSelector { kubelet_cgroup, gate_port, is_ambient, ..Default::default() };
        // The listeners have gone by now. Any port that has had traffic, or is declared, was served.
        let served =
            tables.arrivals.tcp_ports().filter(|&port| selector.counts(Source::tcp(0, port)));
        let served = served.chain(hints.has_other_port.then_some(0));
        let by_name = PortHints { scraped_port: None, ..hints.clone() };
        let left_out = by_name.left_out(served, selector.ports_with_requests(tables).as_ref());
        selector.left_out = left_out;
        // If kubelet's cgroup is not known, anything from the node may be a probe.
        let may_be_probes = |tally: &Tally| {
            selector.kubelet_cgroup == 0 && tally.source().is_some_and(|source| source.cgroup != 0)
        };
        let all = tables.arrivals.tallies.iter().zip(&endings.tallies);
        // The pod's owner says that the port has no clients, and nobody has said a word there.
        let is_only_checked = |tally: &Tally, end: &EndTally| {
            let is_unnamed = |one: Source| !one.is_udp && !hook_ports.contains(&one.port);
            !hook_ports.is_empty()
                && tally.source().is_some_and(is_unnamed)
                && tally.last_sent_ns.get() == 0
                && end.connections_cut.get() + tally.cut.get() == 0
        };
        let is_of_clients = |&(tally, end): &(&Tally, &EndTally)| {
            counts(tally, selector) && !may_be_probes(tally) && !is_only_checked(tally, end)
        };
        let (tallies, ends): (Vec<_>, Vec<_>) = all.filter(is_of_clients).unzip();

        let protocols = |set: fn(&EndTally) -> &Protocols| {
            let seen =
                PROTOCOLS.iter().filter(|(one, _)| ends.iter().any(|end| set(end).has(*one)));
            Vec::from_iter(seen.map(|&(_, protocol)| protocol))
        };
        let udp_if = |has: fn(&Tally) -> bool| {
            let mut of_udp =
                tallies.iter().filter(|tally| tally.source().is_some_and(|one| one.is_udp));
            of_udp.any(|tally| has(tally)).then_some(Protocol::Udp)
        };
        let last_ns = |tally: &&Tally| tally.last_ns.get().max(tally.last_sent_ns.get());
        Self {
            requests_cut: tallies.iter().map(|tally| tally.cut.get()).sum(),
            requests_dropped: Traffic::of(tables, selector).calls_dropped,
            connections_refused: tallies.iter().map(|tally| tally.refused.get()).sum(),
            connections_cut: ends.iter().map(|end| end.connections_cut.get()).sum(),
            protocols: protocols(|end| &end.used)
                .into_iter()
                .chain(udp_if(|tally| tally.last_ns.get() != 0))
                .collect(),
            cut_protocols: protocols(|end| &end.cut)
                .into_iter()
                .chain(udp_if(|tally| tally.refused.get() != 0))
                .collect(),
            last_used: tallies.iter().map(last_ns).max().and_then(time),
        }
    }
}
