//! Snapshots of a netns's TCP sockets, from `sock_diag`.

mod counters;
mod freed;
mod messages;
mod tracker;

use std::{collections::HashSet, io, net::SocketAddr, os::fd::BorrowedFd, time::Duration};

use netlink_packet_sock_diag::{SockDiagDestroy, SockDiagMessage};
use nix::libc;

use self::{
    counters::{Sockets, Sockstat},
    messages::parse_flow,
};
pub use self::{freed::FreedSockets, tracker::Tracker};
use crate::netlink::{NETLINK_SOCK_DIAG, Netlink, RawRequest};
use drain_api::{flow::State, tcp::Flow};

/// With more sockets than this, some are surely connections.
const FEW_LISTENERS: u64 = 16;

/// How long to leave between routine snapshots, if the last one took `cost`. That grows with the
/// whole node's sockets, and many pods may be waiting at once.
pub fn tick(cost: Duration) -> Duration {
    cost.saturating_mul(20).clamp(Duration::from_millis(250), Duration::from_secs(1))
}

/// Reads the netns in which it was opened. After an error, open another: answers may be left over.
pub struct Diag {
    netlink: Netlink,
    sockstat: Sockstat,
}

impl Diag {
    pub fn open() -> io::Result<Self> {
        Ok(Self { netlink: Netlink::open(NETLINK_SOCK_DIAG)?, sockstat: Sockstat::open() })
    }

    /// The sockets in a live state, and those in the states `also`.
    ///
    /// This walks the whole node's socket table, unless the netns's counters show no need to.
    pub fn snapshot(&mut self, also: &[State]) -> io::Result<Vec<Flow>> {
        match self.snapshot_without_walk(also)? {
            Some(flows) => Ok(flows),
            None => self.walk(also),
        }
    }

    /// The cookies of the live flows, for which a whole snapshot would take ten times the memory.
    pub fn live_cookies(&mut self) -> io::Result<HashSet<u64>> {
        let mut cookies = HashSet::new();
        if self.snapshot_without_walk(&[])?.is_none() {
            self.netlink.dump(messages::dump_both_families(&State::LIVE), |payload| {
                cookies.extend(parse_flow(payload)?.filter(Flow::is_live).map(|flow| flow.cookie));
                Ok(())
            })?;
        }
        Ok(cookies)
    }

    /// The listeners and the sockets in a live state, unless there are more than `most`.
    ///
    /// `maps` are eBPF maps of socket storage. `stored` gets each value that a socket has in one of
    /// them, as it was at that same moment.
    pub fn snapshot_with_storages(
        &mut self,
        maps: &[BorrowedFd<'_>],
        most: usize,
        mut stored: impl FnMut(&Flow, &[u8]),
    ) -> io::Result<Vec<Flow>> {
        let (states, mut flows) = ([&State::LIVE[..], &[State::Listen]].concat(), Vec::new());
        self.netlink.dump(messages::dump_with_storage(&states, maps), |payload| {
            let Some(flow) = parse_flow(payload)? else { return Ok(()) };
            if flows.len() == most {
                let problem = format!("the agent's memory limit leaves room for only {most}");
                return Err(io::Error::new(io::ErrorKind::OutOfMemory, problem));
            }
            messages::parse_storage(payload).for_each(|value| stored(&flow, value));
            flows.push(flow);
            Ok(())
        })?;
        self.add_mptcp_queues(&mut flows)?;
        Ok(flows)
    }

    /// `None` unless the netns has nothing but listeners, which have a small table of their own.
    fn snapshot_without_walk(&mut self, also: &[State]) -> io::Result<Option<Vec<Flow>>> {
        let has_no_stubs = |count: &Sockets| count.closed == 0 || !also.contains(&State::FinWait2);
        let count =
            self.sockstat.read().filter(has_no_stubs).filter(|_| !also.contains(&State::TimeWait));
        match count {
            Some(Sockets { open: 0, .. }) => Ok(Some(Vec::new())),
            Some(Sockets { open: open @ ..=FEW_LISTENERS, .. })
                if also.contains(&State::Listen) =>
            {
                let listeners = self.dump(&[State::Listen])?;
                Ok((listeners.len() as u64 == open).then_some(listeners))
            }
            _ => Ok(None),
        }
    }

    fn walk(&mut self, also: &[State]) -> io::Result<Vec<Flow>> {
        self.dump(&[&State::LIVE, also].concat())
    }

    /// The connections that a listener has answered, and whose last ACK has not come. Their clients
    /// may already take them for open. No counter shows them, so this always walks the table.
    pub fn handshakes(&mut self) -> io::Result<Vec<Flow>> {
        self.dump(&[State::SynRecv])
    }

    /// The live sockets whose peer has this port.
    pub fn to_port(&mut self, port: u16) -> io::Result<Vec<Flow>> {
        self.list(messages::dump_to_port(port))
    }

    /// The same sockets as they are now, in any state, less those that have gone. Its cost does
    /// not depend on the node.
    pub fn refresh<'a>(
        &mut self,
        flows: impl IntoIterator<Item = &'a Flow>,
    ) -> io::Result<Vec<Flow>> {
        let request = |flow| SockDiagMessage::InetRequest(messages::one_socket(flow));
        let mut found = Vec::new();
        self.netlink.ask_each(flows.into_iter().map(request), |answer| {
            match answer {
                Err(error) if is_gone(&error) => {}
                answer => found.extend(parse_flow(answer?)?),
            }
            Ok(())
        })?;
        self.add_mptcp_queues(&mut found)?;
        Ok(found)
    }

    /// The cgroup that made this netns's socket with these addresses, or 0 if the kernel does not
    /// say. `None` if there is no such connection.
    pub fn cgroup_of(&mut self, local: SocketAddr, peer: SocketAddr) -> io::Result<Option<u64>> {
        const ANY_COOKIE: u64 = u64::MAX;

        let [local, peer] =
            [local, peer].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
        let request =
            messages::one_socket(&Flow { local, peer, cookie: ANY_COOKIE, ..Flow::example() });
        let answer = self.netlink.ask(SockDiagMessage::InetRequest(request))?;
        let Some(payload) = answer else { return Ok(None) };
        // With no such connection, the kernel answers with a listener on that port.
        let is_connection = parse_flow(&payload)?.is_some_and(|flow| flow.state.is_live());
        Ok(is_connection.then(|| messages::parse_cgroup(&payload).unwrap_or(0)))
    }

    /// Whether the kernel has `SOCK_DESTROY`. This asks for a socket that cannot exist.
    pub fn can_destroy(&mut self) -> io::Result<bool> {
        let nowhere = SocketAddr::from(([0, 0, 0, 0], 0));
        match self.destroy(&Flow { local: nowhere, peer: nowhere, cookie: 0, ..Flow::example() }) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(false),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(true),
        }
    }

    /// Aborts the socket. It sends an RST from most states, but not from all.
    pub fn destroy(&mut self, flow: &Flow) -> io::Result<()> {
        let request = SockDiagMessage::InetRequest(messages::one_socket(flow));
        self.netlink.execute(SockDiagDestroy::new(request))
    }

    fn dump(&mut self, states: &[State]) -> io::Result<Vec<Flow>> {
        let mut flows = self.list(messages::dump_both_families(states))?;
        self.add_mptcp_queues(&mut flows)?;
        Ok(flows)
    }

    fn list(&mut self, dump: RawRequest) -> io::Result<Vec<Flow>> {
        let mut flows = Vec::new();
        self.netlink.dump(dump, |payload| parse_flow(payload).map(|flow| flows.extend(flow)))?;
        Ok(flows)
    }

    /// MPTCP gives a subflow only what its window has room for, and keeps the rest itself.
    fn add_mptcp_queues(&mut self, flows: &mut [Flow]) -> io::Result<()> {
        let mut tokens = HashSet::new();
        for flow in flows.iter_mut().filter(|flow| flow.state.is_live()) {
            let Some(token) = flow.mptcp_token.filter(|&token| tokens.insert(token)) else {
                continue;
            };
            let answer = self.netlink.ask(messages::mptcp_connection(flow, token))?;
            // It has fallen back to plain TCP, or the kernel has no mptcp_diag.
            let Some(queued) = answer.as_deref().and_then(messages::parse_mptcp_queue) else {
                flow.mptcp_token = None;
                continue;
            };
            let in_flight = flow.in_flight();
            flow.unacknowledged = queued.saturating_add(flow.state.owes_fin().into());
            flow.info.not_sent = flow.unacknowledged.saturating_sub(in_flight);
        }
        Ok(())
    }
}

/// Whether a request for one socket failed because there is no such socket any more.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE))
}
