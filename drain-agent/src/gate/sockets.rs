//! Reads a gated netns from the kernel. That can take long, and so needs a thread.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs, io,
    ops::RangeInclusive,
    os::fd::AsFd,
};

use drain_core::{diag::Diag, netns::Netns};
use drain_gate::{Http, Http2, Reading};
use drain_wire::{
    http1::Http1State,
    http2::{Http2State, Http2StateV1},
};
use zerocopy::FromBytes;

use super::Context;
use crate::model::Target;

pub fn read<T>(
    target: &Target,
    context: &Context,
    judge: impl FnOnce(Reading<'_>) -> T,
) -> io::Result<T> {
    let netns = Netns::reopen(&target.path, target.cookie).map_err(io::Error::other)?;
    let (mut diag, udp_ports, client_ports) =
        netns.enter(|| Ok((Diag::open()?, udp_ports()?, client_ports())))?;
    let (mut http, mut http2, mut upgraded) = (HashMap::new(), HashMap::new(), HashSet::new());
    let maps = context.connections.each_ref().map(AsFd::as_fd);
    let sockets =
        diag.snapshot_with_storages(&maps, context.memory.most_sockets(), |flow, bytes| {
            // A value's size says which map it is from.
            if let Ok(state) = Http1State::read_from_bytes(bytes) {
                http.extend(Http::of(flow, &state).map(|known| (flow.cookie, known)));
                upgraded.extend(state.is_upgraded().then_some(flow.cookie));
            }
            let known = http2_state(bytes).and_then(|state| Http2::of(flow, &state));
            http2.extend(known.map(|known| (flow.cookie, known)));
        })?;
    let copy = context.maps().tables(target.cookie).ok_or(io::ErrorKind::NotFound)?;
    let origin_of = &|socket| context.flows.flow(socket).map_or(0, |flow| flow.origin_cgroup);
    Ok(judge(Reading {
        sockets,
        http,
        http2,
        upgraded,
        origin_of,
        udp_ports,
        client_ports,
        tables: copy.tables(),
    }))
}

fn http2_state(bytes: &[u8]) -> Option<Http2State> {
    Http2State::read_from_bytes(bytes).ok().or_else(|| {
        let (old, state) = (Http2StateV1::read_from_bytes(bytes).ok()?, Http2State::default());
        state.take_over(&old);
        Some(state)
    })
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
