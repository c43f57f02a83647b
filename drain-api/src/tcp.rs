//! One TCP socket, as a snapshot saw it. The hold and the gate both judge by this.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use crate::flow::{Connection, State};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flow {
    pub cookie: u64,
    pub state: State,
    /// An IPv4-mapped address is given as IPv4.
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// The interface to which the socket is bound, or 0.
    pub bound_interface: u32,
    /// No process has the socket open.
    pub is_orphan: bool,
    /// Sequence numbers written and not acknowledged. A SYN or a FIN is one.
    pub unacknowledged: u32,
    /// Bytes received that the process has not read.
    pub unread: u32,
    /// Set for a subflow of an MPTCP connection. `unacknowledged` is then the whole connection's.
    pub mptcp_token: Option<u32>,
    pub info: TcpInfo,
}

/// The part of the kernel's `tcp_info` that decisions rest on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpInfo {
    /// Window probes sent since the last acknowledgement.
    pub probes: u8,
    /// Retransmission timeouts since the last progress.
    pub timeouts: u8,
    pub segment_size: u32,
    pub total_retransmits: u32,
    pub since_data_sent: Duration,
    pub since_data_received: Duration,
    pub since_ack: Duration,
    pub round_trip: Duration,
    /// Counts an acknowledged FIN, and the SYN of an outbound flow.
    pub bytes_acked: u64,
    pub bytes_received: u64,
    /// Payload sent for the first time. A send that failed locally counts again, so it can be high.
    pub bytes_sent: u64,
    /// The part of `Flow::unacknowledged` that was never sent.
    pub not_sent: u32,
    pub peer_window: u32,
}

impl Flow {
    pub fn connection(&self) -> Connection {
        Connection { local: self.local, peer: self.peer }
    }

    /// Whether the agent counts it.
    pub fn is_live(&self) -> bool {
        self.state.is_live() && !self.is_internal()
    }

    /// Whether both ends are inside the pod.
    pub fn is_internal(&self) -> bool {
        are_in_one_pod(self.local.ip(), self.peer.ip())
    }

    /// Payload that the peer has not acknowledged.
    pub fn queued_bytes(&self) -> u64 {
        let control = self.state.owes_fin() || self.state == State::SynSent;
        self.unacknowledged.saturating_sub(control.into()).into()
    }

    /// The value that `bytes_acked` will have once all payload so far is acknowledged.
    pub fn written(&self) -> u64 {
        self.info.bytes_acked + self.queued_bytes()
    }

    /// Sequence numbers sent and not acknowledged.
    pub fn in_flight(&self) -> u32 {
        self.unacknowledged.saturating_sub(self.info.not_sent)
    }

    pub fn has_peer_closed(&self) -> bool {
        matches!(self.state, State::CloseWait | State::LastAck | State::Closing)
    }

    /// The kernel counts the peer's FIN as a byte.
    pub fn payload_received(&self) -> u64 {
        self.info.bytes_received.saturating_sub(self.has_peer_closed().into())
    }

    // The kernel starts both timers at the handshake, which is not data.
    pub fn sent_within(&self, limit: Duration) -> bool {
        self.info.bytes_sent > 0 && self.info.since_data_sent < limit
    }

    pub fn received_within(&self, limit: Duration) -> bool {
        self.info.bytes_received > 0 && self.info.since_data_received < limit
    }

    /// An idle inbound flow from 192.0.2.1 to 10.0.0.2:80, for tests to vary.
    #[doc(hidden)]
    pub fn example() -> Self {
        let long_ago = Duration::from_secs(60);
        Self {
            cookie: 1,
            state: State::Established,
            local: (Ipv4Addr::new(10, 0, 0, 2), 80).into(),
            peer: (Ipv4Addr::new(192, 0, 2, 1), 40000).into(),
            bound_interface: 0,
            is_orphan: false,
            unacknowledged: 0,
            unread: 0,
            mptcp_token: None,
            info: TcpInfo {
                since_data_sent: long_ago,
                since_data_received: long_ago,
                peer_window: 65535,
                ..TcpInfo::default()
            },
        }
    }
}

/// Whether a connection between these addresses never leaves its pod.
pub fn are_in_one_pod(local: IpAddr, peer: IpAddr) -> bool {
    /// Istio's sidecar puts this on `lo`, as its IPv6 twin of 127.0.0.6.
    const ISTIOS: Ipv6Addr = Ipv6Addr::new(0, 0, 0, 0, 0, 0, 0, 6);

    let ends = [local, peer].map(|end| end.to_canonical());
    ends[0] == ends[1] || ends.iter().any(|&end| end.is_loopback() || end == ISTIOS)
}

/// The transmissions that a peer has left unanswered in a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Silence {
    pub transmissions: u32,
    pub lasted: Duration,
}

impl Silence {
    /// What a single snapshot can tell. A hold, which sends keepalives, knows better.
    pub fn passive(flow: &Flow) -> Self {
        let info = &flow.info;
        // A live peer with a closed window answers retransmissions without resetting `timeouts`.
        let last_send_unanswered = info.since_data_sent < info.since_ack;
        let timeouts = if last_send_unanswered { info.timeouts } else { 0 };
        Self { transmissions: info.probes.max(timeouts).into(), lasted: info.since_ack }
    }

    /// One unanswered transmission may just have been lost.
    pub fn exceeds(self, limit: Duration) -> bool {
        self.transmissions >= 2 && self.lasted >= limit
    }
}
