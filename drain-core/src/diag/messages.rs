//! sock_diag's requests and answers, as bytes.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsRawFd, BorrowedFd},
    time::Duration,
};

use drain_api::{
    flow::State,
    tcp::{Flow, TcpInfo},
};
use netlink_packet_core::{Emitable, Parseable};
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, IPPROTO_TCP, SOCK_DIAG_BY_FAMILY,
    inet::{ExtensionFlags, InetRequest, InetResponseHeader, SocketId, StateFlags},
};
use nix::libc;

use crate::netlink::{RawRequest, attribute, find_attribute, values_of};

/// The size of `struct inet_diag_msg`, which the attributes follow.
const HEADER_BYTES: usize = 72;
const INET_DIAG_INFO: u16 = 2;
const INET_DIAG_CGROUP_ID: u16 = 21;

/// `INET_DIAG_ULP_INFO`, `INET_ULP_INFO_MPTCP`, `MPTCP_SUBFLOW_ATTR_TOKEN_LOC`.
const MPTCP_TOKEN: [u16; 3] = [19, 3, 2];

/// `struct inet_diag_req`. Each dump walks the whole node's socket table, and this older request
/// is the only one that covers IPv4 and IPv6 in one walk.
pub fn dump_both_families(states: &[State]) -> RawRequest {
    const TCPDIAG_GETSOCK: u16 = 18;

    let mask: u32 = states.iter().fold(0, |mask, &state| mask | 1 << state as u8);
    let mut payload = vec![0; 60];
    payload[3] = ExtensionFlags::INFO.bits();
    payload[52..56].copy_from_slice(&mask.to_ne_bytes());
    RawRequest { kind: TCPDIAG_GETSOCK, payload }
}

/// A dump of the live sockets whose peer has this port.
pub fn dump_to_port(port: u16) -> RawRequest {
    let mut request = dump_both_families(&State::LIVE);
    request.payload[6..8].copy_from_slice(&port.to_be_bytes());
    request
}

/// A dump with each socket's values in these eBPF maps of socket storage.
pub fn dump_with_storage(states: &[State], maps: &[BorrowedFd<'_>]) -> RawRequest {
    const INET_DIAG_REQ_SK_BPF_STORAGES: u16 = 2;
    const SK_DIAG_BPF_STORAGE_REQ_MAP_FD: u16 = 1;

    let mut request = dump_both_families(states);
    let name = |map: &BorrowedFd<'_>| {
        attribute(SK_DIAG_BPF_STORAGE_REQ_MAP_FD, &map.as_raw_fd().to_ne_bytes())
    };
    let maps = Vec::from_iter(maps.iter().flat_map(name));
    request.payload.extend(attribute(INET_DIAG_REQ_SK_BPF_STORAGES, &maps));
    request
}

pub fn parse_storage(payload: &[u8]) -> impl Iterator<Item = &[u8]> {
    const INET_DIAG_SK_BPF_STORAGES: u16 = 20;
    const SK_DIAG_BPF_STORAGE: u16 = 1;
    const SK_DIAG_BPF_STORAGE_MAP_VALUE: u16 = 3;

    values_of(payload.get(HEADER_BYTES..).unwrap_or_default(), INET_DIAG_SK_BPF_STORAGES)
        .flat_map(|all| values_of(all, SK_DIAG_BPF_STORAGE))
        .flat_map(|one| values_of(one, SK_DIAG_BPF_STORAGE_MAP_VALUE))
}

pub fn parse_cgroup(payload: &[u8]) -> Option<u64> {
    let id = find_attribute(payload.get(HEADER_BYTES..)?, &[INET_DIAG_CGROUP_ID])?;
    Some(u64::from_ne_bytes(*id.first_chunk()?))
}

/// Names one socket. The cookie keeps a later one with the same addresses from being taken for it.
pub fn one_socket(flow: &Flow) -> InetRequest {
    InetRequest {
        family: if flow.local.is_ipv4() { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::INFO,
        states: StateFlags::all(),
        socket_id: SocketId {
            source_address: flow.local.ip(),
            source_port: flow.local.port(),
            destination_address: flow.peer.ip(),
            destination_port: flow.peer.port(),
            interface_id: flow.bound_interface,
            cookie: cookie_to_wire(flow.cookie),
        },
    }
}

/// Asks for the MPTCP connection that a subflow belongs to. The token goes in the cookie's place.
pub fn mptcp_connection(subflow: &Flow, token: u32) -> RawRequest {
    const INET_DIAG_REQ_PROTOCOL: u16 = 3;

    let request = one_socket(&Flow { cookie: token.into(), ..subflow.clone() });
    let mut payload = vec![0; request.buffer_len()];
    request.emit(&mut payload);
    payload.extend(attribute(INET_DIAG_REQ_PROTOCOL, &libc::IPPROTO_MPTCP.to_ne_bytes()));
    RawRequest { kind: SOCK_DIAG_BY_FAMILY, payload }
}

/// The bytes that an MPTCP connection's peer has not acknowledged, from `struct mptcp_info`.
pub fn parse_mptcp_queue(payload: &[u8]) -> Option<u32> {
    let state = State::from_kernel(InetResponseHeader::parse(payload).ok()?.state)?;
    let info = find_attribute(payload.get(HEADER_BYTES..)?, &[INET_DIAG_INFO])?;
    let at = |offset| Some(u64::from_ne_bytes(*info.get(offset..)?.first_chunk()?));
    let (write_seq, snd_una) = (at(16)?, at(24)?);
    write_seq.wrapping_sub(snd_una).saturating_sub(state.owes_fin().into()).try_into().ok()
}

pub fn parse_flow(payload: &[u8]) -> io::Result<Option<Flow>> {
    let header = InetResponseHeader::parse(payload).map_err(io::Error::other)?;
    let attributes = payload.get(HEADER_BYTES..).unwrap_or_default();
    let info = find_attribute(attributes, &[INET_DIAG_INFO]).and_then(parse_tcp_info);
    let token = find_attribute(attributes, &MPTCP_TOKEN).and_then(<[u8]>::first_chunk);
    let id = header.socket_id;
    let end = |address: IpAddr, port| SocketAddr::new(address.to_canonical(), port);
    Ok(State::from_kernel(header.state).map(|state| Flow {
        cookie: cookie_from_wire(id.cookie),
        state,
        local: end(id.source_address, id.source_port),
        peer: end(id.destination_address, id.destination_port),
        bound_interface: id.interface_id,
        is_orphan: header.inode == 0,
        // For a listener the kernel puts the backlog in these two.
        unacknowledged: if state == State::Listen { 0 } else { header.send_queue },
        unread: if state == State::Listen { 0 } else { header.recv_queue },
        mptcp_token: token.copied().map(u32::from_ne_bytes),
        info: info.unwrap_or_default(),
    }))
}

/// Picks fields by their offset in `struct tcp_info`, which only ever grows at its end.
fn parse_tcp_info(bytes: &[u8]) -> Option<TcpInfo> {
    let u32_at = |offset| Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?));
    let u64_at = |offset| Some(u64::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?));
    let millis_at = |offset| Some(Duration::from_millis(u32_at(offset)?.into()));
    Some(TcpInfo {
        timeouts: *bytes.get(2)?,
        probes: *bytes.get(3)?,
        segment_size: u32_at(16)?,
        since_data_sent: millis_at(44)?,
        since_data_received: millis_at(52)?,
        since_ack: millis_at(56)?,
        round_trip: Duration::from_micros(u32_at(68)?.into()),
        total_retransmits: u32_at(100)?,
        bytes_acked: u64_at(120)?,
        bytes_received: u64_at(128)?,
        not_sent: u32_at(144)?,
        bytes_sent: u64_at(200)?.saturating_sub(u64_at(208)?),
        peer_window: u32_at(228)?,
    })
}

// On the wire a cookie is two native words, the low one first.
fn cookie_from_wire([a, b, c, d, e, f, g, h]: [u8; 8]) -> u64 {
    u64::from(u32::from_ne_bytes([a, b, c, d])) | u64::from(u32::from_ne_bytes([e, f, g, h])) << 32
}

fn cookie_to_wire(cookie: u64) -> [u8; 8] {
    let [a, b, c, d] = (cookie as u32).to_ne_bytes();
    let [e, f, g, h] = ((cookie >> 32) as u32).to_ne_bytes();
    [a, b, c, d, e, f, g, h]
}
