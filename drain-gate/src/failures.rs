//! Sums what a pod's clients met while it terminated, and says what the sums may have missed.

use std::collections::BTreeSet;

use drain_api::{
    doubt::Doubt,
    termination::Protocol,
    time::{Uptime, millis},
};
use drain_pod::{parameters::Parameters, ports::PortHints};
use drain_wire::{
    arrivals::{Source, Tally},
    endings::{EndTally, Endings, Protocols},
    heard,
    pod::Tables,
};

use crate::{
    ArrivalSelector,
    traffic::{MEMORY, Traffic, counts, time},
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
    pub refusals_in_doubt: u64,
    pub connections_cut: u64,
    pub protocols: Vec<Protocol>,
    pub cut_protocols: Vec<Protocol>,
    /// When something last arrived, or was sent to a client.
    pub last_used: Option<Uptime>,
    /// What the traffic itself leaves in doubt.
    pub doubts: Vec<Doubt>,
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
    /// `ended` is when the pod's network went.
    pub fn of(tables: Tables<'_>, endings: &Endings, scope: &Scope, ended: Uptime) -> Self {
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
        let (tallies, ends): (Vec<_>, Vec<_>) = all.clone().filter(is_of_clients).unzip();
        // Only a client of HTTP/1 dials for one request. One of gRPC also dials again after a close,
        // and in a pod that is not followed a scraper looks the same.
        let fails_requests = |&(number, (tally, _)): &(usize, (&Tally, &EndTally))| {
            tally.source().is_some_and(|source| source.is_udp)
                || tables.clients.is_some_and(|clients| clients.requests[number].is_only_http1())
        };
        let of_requests = all.clone().enumerate().filter(|(_, pair)| is_of_clients(pair));
        let connections_refused: u64 =
            of_requests.filter(fails_requests).map(|(_, (tally, _))| tally.refused.get()).sum();
        let refused: u64 = tallies.iter().map(|tally| tally.refused.get()).sum();

        let checked = all.filter(|(tally, end)| is_only_checked(tally, end));
        let checked =
            BTreeSet::from_iter(checked.filter_map(|(tally, _)| Some(tally.source()?.port)));
        let is_in_use =
            |port: &u16| tallies.iter().any(|it| it.source().is_some_and(|it| it.port == *port));
        selector.left_out.extend(checked.into_iter().filter(|port| !is_in_use(port)));
        let traffic = Traffic::of(tables, selector);
        let doubts = [
            of_silence(&traffic, ended),
            (refused > connections_refused).then_some(Doubt::Refusals),
            ends.iter().any(|end| end.has_closed_unread().get()).then_some(Doubt::Unreadable),
        ];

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
            requests_dropped: traffic.calls_dropped,
            connections_refused,
            refusals_in_doubt: refused - connections_refused,
            doubts: doubts.into_iter().flatten().collect(),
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

/// What is sent after `ended` cannot be seen. So the silence before must show that the clients have
/// gone, by the rule that ends a gate early.
fn of_silence(traffic: &Traffic, ended: Uptime) -> Option<Doubt> {
    let quiet = Parameters::default().quiet;
    let Some(last) = traffic.last else {
        let may_have_missed = |until: Uptime| ended < until + MEMORY;
        return traffic.unwatched_until.is_some_and(may_have_missed).then_some(Doubt::NotFollowed);
    };
    let shown_at = traffic.expected_until.max(last + quiet);
    if ended >= shown_at {
        None
    } else if ended < last + quiet
        && ended >= traffic.last_new + quiet
        && last > traffic.last_new + quiet
    {
        Some(Doubt::StillInUse)
    } else {
        Some(Doubt::StillArriving { silence_ms: millis(shown_at.since(last)) })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_count_is_exact_only_after_a_silence_that_shows_the_clients_gone() {
        let at = |second| Uptime::default() + Duration::from_secs(second);
        let seen = |new, last, expected| Traffic {
            last_new: at(new),
            last: Some(at(last)),
            expected_until: at(expected),
            ..Traffic::default()
        };
        let unseen = |until| Traffic { unwatched_until: Some(at(until)), ..Traffic::default() };
        let arriving = |silence_ms| Some(Doubt::StillArriving { silence_ms });
        for (traffic, expected) in [
            (Traffic::default(), None),
            (unseen(40), None),
            (unseen(41), Some(Doubt::NotFollowed)),
            (seen(98, 98, 99), None),
            (seen(99, 99, 99), arriving(2000)),
            (seen(90, 90, 105), arriving(15_000)),
            (seen(50, 90, 105), arriving(15_000)),
            (seen(50, 99, 99), Some(Doubt::StillInUse)),
        ] {
            assert_eq!(of_silence(&traffic, at(100)), expected, "{traffic:?}");
        }
    }
}
