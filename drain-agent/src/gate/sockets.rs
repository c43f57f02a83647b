//! Reads a gated netns from the kernel. That can take long, and so needs a thread.

use std::{
    collections::{BTreeSet, HashMap},
    fs, io,
    ops::RangeInclusive,
    os::fd::AsFd,
};

use drain_core::{
    diag::Diag,
    flow::{Flow, State},
    netns::Netns,
    time::Uptime,
};
use drain_ebpf::SharedValue;
use drain_wire::{
    arrivals::{Arrivals, Source},
    http1::Http1State,
};

use super::{
    Context,
    snapshot::{Http, Snapshot},
};
use crate::model::{Filter, Target, Traffic};

/// The sockets by which a pod serves, whichever hook asks.
pub struct Sockets {
    inbound: Vec<Flow>,
    http: HashMap<u64, Http>,
    pub tcp_ports: BTreeSet<u16>,
    udp_ports: BTreeSet<u16>,
    arrivals: Arrivals,
}

impl Sockets {
    pub fn read(target: &Target, context: &Context) -> io::Result<Self> {
        let netns = Netns::reopen(&target.path, target.cookie).map_err(io::Error::other)?;
        let (mut diag, udp_ports, client_ports) =
            netns.enter(|| Ok((Diag::open()?, udp_ports()?, client_ports())))?;
        let mut http = HashMap::new();
        let mut flows =
            diag.snapshot_with_storage(context.connections.as_fd(), |flow, bytes| {
                let known = Http1State::from_bytes(bytes).and_then(|state| Http::of(flow, &state));
                http.extend(known.map(|known| (flow.cookie, known)));
            })?;
        // After the sockets, so that a request which came meanwhile is seen in one or the other.
        let arrivals = context.maps().arrivals(target.cookie).ok_or(io::ErrorKind::NotFound)?;

        let listeners = flows.extract_if(.., |flow| flow.state == State::Listen);
        let reachable = listeners.filter(|listener| !listener.local.ip().is_loopback());
        let mut tcp_ports: BTreeSet<_> = reachable.map(|listener| listener.local.port()).collect();
        // A server may close its listener and go on with the connections that it has.
        let sources = arrivals.tallies.iter().filter_map(|tally| tally.source());
        let once_served: Vec<_> =
            sources.filter(|source| !source.is_udp).map(|source| source.port).collect();
        flows.retain(|flow| {
            let port = flow.local.port();
            let is_a_servers = tcp_ports.contains(&port)
                || once_served.contains(&port)
                || !client_ports.contains(&port);
            flow.is_live() && flow.state != State::SynSent && is_a_servers
        });
        tcp_ports.extend(flows.iter().map(|flow| flow.local.port()));
        tcp_ports.remove(&context.port);
        Ok(Self { inbound: flows, http, tcp_ports, udp_ports, arrivals })
    }

    /// Keeps what counts for one hook.
    pub fn into_snapshot(self, filter: &Filter, context: &Context) -> Snapshot {
        let Self { mut inbound, http, mut tcp_ports, mut udp_ports, arrivals } = self;
        inbound.retain(|flow| {
            let origin = context.flows.flow(flow.cookie).map_or(0, |entry| entry.origin_cgroup);
            filter.counts(Source::tcp(origin, flow.local.port()))
        });
        tcp_ports.retain(|&port| filter.counts(Source::tcp(0, port)));
        udp_ports.retain(|&port| filter.parameters.covers(port));
        let unwatched_ns = Some(arrivals.unwatched_until_ns.get()).filter(|&nanos| nanos != 0);
        let traffic = Traffic::of(&arrivals, filter, Uptime::now());
        Snapshot {
            inbound,
            http,
            tcp_ports,
            udp_ports,
            traffic,
            unwatched_until: unwatched_ns.map(Uptime::from_nanos),
        }
    }
}

/// In this thread's netns. Unlike sock_diag, these files need no kernel module.
fn udp_ports() -> io::Result<BTreeSet<u16>> {
    let v4 = fs::read_to_string("/proc/thread-self/net/udp")?;
    let v6 = fs::read_to_string("/proc/thread-self/net/udp6").unwrap_or_default();
    Ok(v4.lines().chain(v6.lines()).filter_map(served_udp_port).collect())
}

/// The port of a socket that takes datagrams from anyone outside the pod.
fn served_udp_port(line: &str) -> Option<u16> {
    let mut fields = line.split_whitespace().skip(1);
    let ((address, port), peer) = (fields.next()?.split_once(':')?, fields.next()?);
    let is_loopback = address == "00000000000000000000000001000000"
        || (address.len() == 8 && address.ends_with("7F"));
    u16::from_str_radix(port, 16).ok().filter(|_| peer.ends_with(":0000") && !is_loopback)
}

/// The ports from which this thread's netns dials out.
fn client_ports() -> RangeInclusive<u16> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut ends = text.split_whitespace().flat_map(str::parse);
    ends.next().unwrap_or(32768)..=ends.next().unwrap_or(60999)
}
