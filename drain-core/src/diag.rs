//! Snapshots of a netns's TCP sockets, from `sock_diag`.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use netlink_packet_core::{NetlinkSerializable, Parseable};
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, IPPROTO_TCP, SockDiagDestroy, SockDiagMessage,
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};
use nix::libc;

use crate::{
    flow::{Flow, State, TcpInfo},
    netlink::{NETLINK_SOCK_DIAG, Netlink},
    sockstat::Sockstat,
};

/// How long to leave between routine snapshots, if the last one took `cost`. That grows with the
/// whole node's sockets, and many pods may be waiting at once.
pub fn tick(cost: Duration) -> Duration {
    cost.saturating_mul(20).clamp(Duration::from_millis(250), Duration::from_secs(1))
}

/// Reads the netns in which it was opened.
pub struct Diag {
    netlink: Netlink,
    sockstat: Sockstat,
}

impl Diag {
    pub fn open() -> io::Result<Self> {
        Ok(Self { netlink: Netlink::open(NETLINK_SOCK_DIAG)?, sockstat: Sockstat::open() })
    }

    /// The sockets in a live state, and those in the states `also`.
    pub fn snapshot(&mut self, also: &[State]) -> io::Result<Vec<Flow>> {
        if !also.contains(&State::TimeWait) && self.sockstat.is_empty() {
            return Ok(Vec::new());
        }
        let states = State::LIVE.iter().chain(also).fold(0, |mask, &state| mask | 1 << state as u8);
        let mut flows = Vec::new();
        self.netlink.dump(DumpBothFamilies { states }, |payload| {
            flows.extend(parse_flow(payload)?);
            Ok(())
        })?;
        Ok(flows)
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
        let request = InetRequest {
            family: if flow.local.is_ipv4() { AF_INET } else { AF_INET6 },
            protocol: IPPROTO_TCP,
            extensions: ExtensionFlags::empty(),
            states: StateFlags::all(),
            socket_id: SocketId {
                source_address: flow.local.ip(),
                source_port: flow.local.port(),
                destination_address: flow.peer.ip(),
                destination_port: flow.peer.port(),
                interface_id: flow.bound_interface,
                cookie: cookie_to_wire(flow.cookie),
            },
        };
        self.netlink.execute(SockDiagDestroy::new(SockDiagMessage::InetRequest(request)))
    }
}

/// The last state of each socket that the kernel frees, from the moment this is opened.
pub struct Obituaries(Netlink);

impl Obituaries {
    pub fn open() -> io::Result<Self> {
        const SKNLGRP_INET_TCP_DESTROY: u32 = 1;
        const SKNLGRP_INET6_TCP_DESTROY: u32 = 3;
        // Room for some 50,000 sockets that end at once. Only what is queued is allocated.
        const BACKLOG_BYTES: usize = 32 << 20;

        let netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
        netlink.subscribe(&[SKNLGRP_INET_TCP_DESTROY, SKNLGRP_INET6_TCP_DESTROY], BACKLOG_BYTES)?;
        Ok(Self(netlink))
    }

    /// What has arrived since the last call. An overflow shows as obituaries that never come.
    pub fn read(&mut self) -> io::Result<Vec<Flow>> {
        let mut flows = Vec::new();
        loop {
            match self.0.drain(|payload| parse_flow(payload).map(|flow| flows.extend(flow))) {
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                result => return result.map(|()| flows),
            }
        }
    }
}

impl AsFd for Obituaries {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// `struct inet_diag_req`. Each dump walks the whole node's socket table, and this older request
/// is the only one that covers IPv4 and IPv6 in one walk.
struct DumpBothFamilies {
    states: u32,
}

impl NetlinkSerializable for DumpBothFamilies {
    fn message_type(&self) -> u16 {
        const TCPDIAG_GETSOCK: u16 = 18;
        TCPDIAG_GETSOCK
    }

    fn buffer_len(&self) -> usize {
        60
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer[3] = ExtensionFlags::INFO.bits();
        buffer[52..56].copy_from_slice(&self.states.to_ne_bytes());
    }
}

fn parse_flow(payload: &[u8]) -> io::Result<Option<Flow>> {
    let InetResponse { header, nlas } = InetResponse::parse(payload).map_err(io::Error::other)?;
    let info = nlas.iter().find_map(|nla| match nla {
        Nla::TcpInfo(bytes) => parse_tcp_info(bytes),
        _ => None,
    });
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
