//! The kernel's last report on each socket that it frees.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

use drain_api::tcp::Flow;

use super::messages::parse_flow;
use crate::netlink::{NETLINK_SOCK_DIAG, Netlink};

/// The last state of each socket that the kernel frees, from the moment this is opened.
pub struct FreedSockets(Netlink);

impl FreedSockets {
    pub fn open() -> io::Result<Self> {
        const SKNLGRP_INET_TCP_DESTROY: u32 = 1;
        const SKNLGRP_INET6_TCP_DESTROY: u32 = 3;
        // Room for some 50,000 sockets that end at once. Only what is queued is allocated.
        const BACKLOG_BYTES: usize = 32 << 20;

        let netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
        netlink.subscribe(&[SKNLGRP_INET_TCP_DESTROY, SKNLGRP_INET6_TCP_DESTROY], BACKLOG_BYTES)?;
        Ok(Self(netlink))
    }

    /// What has arrived since the last call. An overflow shows as notices that never come.
    pub fn read(&mut self) -> io::Result<Vec<Flow>> {
        let mut flows = Vec::new();
        self.0.drain(|payload| parse_flow(payload).map(|flow| flows.extend(flow)))?;
        Ok(flows)
    }
}

impl AsFd for FreedSockets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
