//! From all that the kernel says of a pod to what counts for one hook.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::RangeInclusive,
};

use drain_api::{flow::State, mesh::AMBIENT_PORTS, tcp::Flow};
use drain_pod::parameters::Until;
use drain_wire::{arrivals::Source, http1::Stage, pod::Tables};

use crate::{
    ArrivalSelector, HookCall, Http, Http2,
    proxy::Proxy,
    traffic::{self, Traffic},
};

/// A pod's netns at one moment.
pub struct Reading<'a> {
    /// Its listeners and its live sockets.
    pub sockets: Vec<Flow>,
    /// The requests of the sockets that are plain HTTP/1, by socket cookie.
    pub http: HashMap<u64, Http>,
    pub http2: HashMap<u64, Http2>,
    /// The sockets that have gone over from HTTP/1 to another protocol, such as WebSocket.
    pub upgraded: HashSet<u64>,
    /// The cgroup on this node that dialled a socket, by its cookie, or 0.
    pub origin_of: &'a dyn Fn(u64) -> u64,
    /// The UDP ports that take datagrams from anyone outside the pod.
    pub udp_ports: BTreeSet<u16>,
    /// The ports from which the pod dials out.
    pub client_ports: RangeInclusive<u16>,
    /// Read after the sockets, so that a request which came meanwhile is in one or the other.
    pub tables: Tables<'a>,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The live inbound flows that count.
    pub inbound: Vec<Flow>,
    /// The inbound sockets that a process on the node has dialled.
    pub from_node: HashSet<u64>,
    /// The requests that are known, in either version of HTTP, by socket cookie.
    pub http: HashMap<u64, Http>,
    pub http2: HashMap<u64, Http2>,
    pub upgraded: HashSet<u64>,
    /// The ports that count, and have a listener or an inbound flow.
    pub tcp_ports: BTreeSet<u16>,
    pub udp_ports: BTreeSet<u16>,
    pub traffic: Traffic,
    /// Whether clients had been coming steadily when the hook began.
    pub had_steady_clients: bool,
    pub forwarded_ports: Vec<u16>,
}

impl Snapshot {
    /// It first brings the ports that the selector leaves out up to date.
    pub fn new(reading: Reading<'_>, selector: &mut ArrivalSelector, call: &HookCall) -> Self {
        let Reading {
            sockets,
            mut http,
            http2,
            upgraded,
            origin_of,
            mut udp_ports,
            client_ports,
            tables,
        } = reading;
        http.extend(http2.iter().filter_map(|(&cookie, one)| Some((cookie, one.requests?))));
        let proxy = Proxy::new(&sockets, tables, selector.gate_port);
        let forwarded_ports = proxy.forwarded_ports(&call.parameters);
        if !forwarded_ports.is_empty() {
            selector.ports.clear();
        }
        selector.is_ambient = proxy.is_ambient();
        let (mut inbound, mut tcp_ports) = served(sockets, &client_ports, tables);
        tcp_ports.remove(&selector.gate_port);
        tcp_ports.retain(|port| !selector.is_ambient || !AMBIENT_PORTS.contains(port));
        if call.parameters.until == Until::Safe {
            inbound.retain(|flow| !http.get(&flow.cookie).is_some_and(|http| http.is_monitor));
            if call.parameters.ports.is_empty() {
                let of_udp = udp_ports.iter().filter(|port| !client_ports.contains(port));
                let served = tcp_ports.iter().chain(of_udp).copied();
                let with_requests = selector.ports_with_requests(tables);
                selector.left_out = call.hints.left_out(served, with_requests.as_ref());
            }
        }
        let mut from_node = HashSet::new();
        inbound.retain(|flow| {
            let origin = origin_of(flow.cookie);
            from_node.extend((origin != 0).then_some(flow.cookie));
            selector.counts(Source::tcp(origin, flow.local.port()))
        });
        tcp_ports.retain(|&port| selector.counts(Source::tcp(0, port)));
        udp_ports.retain(|&port| selector.covers(port));
        let had_steady_clients =
            traffic::was_steady_at(call.started, call.parameters.quiet, tables, selector);
        Self {
            from_node,
            inbound,
            http,
            http2,
            upgraded,
            tcp_ports,
            udp_ports,
            traffic: Traffic::of(tables, selector),
            had_steady_clients,
            forwarded_ports,
        }
    }

    /// The inbound flows that neither end has closed.
    pub fn open(&self) -> impl Iterator<Item = &Flow> {
        self.inbound.iter().filter(|flow| flow.state == State::Established)
    }

    pub fn serves(&self, port: u16) -> bool {
        self.tcp_ports.contains(&port) || self.udp_ports.contains(&port)
    }

    pub fn serves_nothing(&self) -> bool {
        self.tcp_ports.is_empty() && self.udp_ports.is_empty()
    }

    /// `None` unless the flow's requests are known.
    pub fn stage(&self, flow: &Flow) -> Option<Stage> {
        Some(self.http.get(&flow.cookie)?.stage)
    }
}

/// The live inbound flows, and the ports that have one of those or a listener.
fn served(
    mut sockets: Vec<Flow>,
    client_ports: &RangeInclusive<u16>,
    tables: Tables<'_>,
) -> (Vec<Flow>, BTreeSet<u16>) {
    let listeners = sockets.extract_if(.., |socket| socket.state == State::Listen);
    let reachable = listeners.filter(|listener| !listener.local.ip().is_loopback());
    let mut ports: BTreeSet<_> = reachable.map(|listener| listener.local.port()).collect();
    // A server may close its listener and go on with the connections that it has.
    let was_served = |port| tables.arrivals.tcp_ports().any(|served| served == port);
    sockets.retain(|flow| {
        let port = flow.local.port();
        let is_a_servers =
            ports.contains(&port) || !client_ports.contains(&port) || was_served(port);
        flow.is_live() && flow.state != State::SynSent && is_a_servers
    });
    ports.extend(sockets.iter().map(|flow| flow.local.port()));
    (sockets, ports)
}
