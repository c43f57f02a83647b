//! Under NAT inside the pod, such as a sidecar's REDIRECT, a socket's addresses are not those on
//! the wire. conntrack has both.

use std::{
    collections::HashMap,
    fs,
    net::{IpAddr, SocketAddr},
};

use drain_api::flow::Connection;
use drain_core::netlink::{NETLINK_NETFILTER, Netlink, RawRequest, attribute, find_attribute};
use netlink_packet_core::NLA_F_NESTED;
use nix::libc;

/// `NFNL_SUBSYS_CTNETLINK` and `IPCTNL_MSG_CT_GET`.
const GET: u16 = 1 << 8 | 1;

// From `linux/netfilter/nfnetlink_conntrack.h`. Each destination is its source plus one.
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const V4_SOURCE: u16 = 1;
const V6_SOURCE: u16 = 3;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;

pub struct Conntrack {
    /// `None` once asking has failed.
    netlink: Option<Netlink>,
    answers: HashMap<Connection, Connection>,
}

impl Conntrack {
    /// `None` if this thread's netns tracks no connection.
    pub fn open() -> Option<Self> {
        let count = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").ok()?;
        (count.trim() != "0").then(|| Self {
            netlink: Netlink::open(NETLINK_NETFILTER).ok(),
            answers: HashMap::new(),
        })
    }

    /// It gives the addresses on the wire if there is no NAT, or conntrack cannot say.
    pub fn socket_behind(&mut self, wire: Connection) -> Connection {
        *self.answers.entry(wire).or_insert_with(|| {
            let Some(Ok(entry)) = self.netlink.as_mut().map(|link| link.ask(request(wire))) else {
                self.netlink = None;
                return wire;
            };
            entry.and_then(|entry| outgoing_before_nat(&entry, wire)).unwrap_or(wire)
        })
    }
}

/// Asks for the entry of what the peer sends. The kernel finds one by either of its directions.
fn request(Connection { local, peer }: Connection) -> RawRequest {
    let octets = |end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let nest = |kind, inner: &[Vec<u8>]| attribute(kind | NLA_F_NESTED, &inner.concat());
    let (family, source) =
        if peer.is_ipv4() { (libc::AF_INET, V4_SOURCE) } else { (libc::AF_INET6, V6_SOURCE) };
    let addresses = [attribute(source, &octets(peer)), attribute(source + 1, &octets(local))];
    let ports = [
        attribute(PROTOCOL_NUMBER, &[libc::IPPROTO_TCP as u8]),
        attribute(SOURCE_PORT, &peer.port().to_be_bytes()),
        attribute(SOURCE_PORT + 1, &local.port().to_be_bytes()),
    ];
    let tuple = nest(TUPLE_ORIGINAL, &[nest(TUPLE_IP, &addresses), nest(TUPLE_PROTOCOL, &ports)]);
    RawRequest { kind: GET, payload: [vec![family as u8, 0, 0, 0], tuple].concat() }
}

/// An entry has each direction as it is before NAT. The one that is not the peer's is the socket's.
fn outgoing_before_nat(entry: &[u8], wire: Connection) -> Option<Connection> {
    let end = |direction, is_destination: bool| {
        let find = |group, source| {
            find_attribute(entry.get(4..)?, &[direction, group, source + u16::from(is_destination)])
        };
        let ip = match find(TUPLE_IP, V4_SOURCE) {
            Some(v4) => IpAddr::from(*v4.first_chunk::<4>()?),
            None => IpAddr::from(*find(TUPLE_IP, V6_SOURCE)?.first_chunk::<16>()?),
        };
        Some(SocketAddr::new(
            ip,
            u16::from_be_bytes(*find(TUPLE_PROTOCOL, SOURCE_PORT)?.first_chunk()?),
        ))
    };
    let both = [TUPLE_ORIGINAL, TUPLE_REPLY]
        .map(|direction| end(direction, false).zip(end(direction, true)));
    let (local, peer) = both.into_iter().flatten().find(|&ends| ends != (wire.peer, wire.local))?;
    Some(Connection { local, peer })
}
