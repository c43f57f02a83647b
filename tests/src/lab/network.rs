//! The client's side, and the path between it and the pods.

use std::net::{SocketAddr, TcpStream};

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use crate::{
    netns::{self, Netns},
    shell::{PATIENCE, sh},
};

/// The netns from which clients connect, joined to the node by a veth.
pub fn outside() -> Netns {
    netns::skip_duplicate_address_detection();
    netns::sysctl("ipv4/ip_forward", "1");
    netns::sysctl("ipv6/conf/all/forwarding", "1");
    let client = Netns::create("client");
    sh("ip link add uplink type veth peer name eth0 netns client
        ip address add 192.0.2.1/24 dev uplink; ip address add fd00:c::1/64 dev uplink; ip link set uplink up");
    client.sh("ip link set lo up; ip address add 192.0.2.2/24 dev eth0; ip address add fd00:c::2/64 dev eth0; ip link set eth0 up
               ip route add 10.0.0.0/8 via 192.0.2.1; ip route add fd00::/16 via fd00:c::1");
    client
}

/// Connects with a small receive buffer, so that what the client has not read stays in the pod.
pub fn dial(from: &Netns, to: SocketAddr) -> TcpStream {
    dial_with_buffer(from, to, 32 << 10)
}

pub fn dial_with_buffer(from: &Netns, to: SocketAddr, bytes: usize) -> TcpStream {
    let socket = from.enter(|| Socket::new(Domain::for_address(to), Type::STREAM, None)).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &bytes).unwrap();
    socket.connect_timeout(&to.into(), PATIENCE).unwrap();
    socket.into()
}

/// From now on the node drops the packets that it forwards and that match, such as
/// `numgen random mod 100 < 10`.
pub fn drop_forwarded(matching: &str) {
    sh(format!(
        "nft 'table inet loss {{ chain forward {{ type filter hook forward priority 10; {matching} counter drop; }}; }}'"
    ));
}

/// Gives the number of packets that were dropped.
pub fn stop_dropping() -> usize {
    let table = sh("nft list table inet loss; nft delete table inet loss");
    table.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
}
