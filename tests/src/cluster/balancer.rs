//! A balancer in a client's netns, which hears of a deletion when the test says so.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU16, Ordering},
};

use crate::netns::Netns;

pub struct Balancer<'a> {
    netns: &'a Netns,
    pub address: SocketAddr,
}

impl<'a> Balancer<'a> {
    pub fn new(netns: &'a Netns, to: SocketAddr) -> Self {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(1000);

        let address = ([10, 255, 0, 1], NEXT_PORT.fetch_add(1, Ordering::Relaxed)).into();
        let balancer = Self { netns, address };
        balancer.route(to);
        balancer
    }

    /// For new connections, and new flows of UDP.
    pub fn route(&self, to: SocketAddr) {
        let (ip, port) = (self.address.ip(), self.address.port());
        let rule =
            format!("ip daddr {ip} meta l4proto {{ tcp, udp }} th dport {port} dnat to {to}");
        self.netns.sh(format!(
            "nft 'add table ip to{port}; flush table ip to{port}; table ip to{port} {{ chain out {{ type nat hook output priority -100; {rule}; }}; }}'"
        ));
    }
}
