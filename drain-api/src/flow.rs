//! What is said of one TCP flow.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

/// A TCP state, with the kernel's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum State {
    Established = 1,
    SynSent = 2,
    SynRecv = 3,
    FinWait1 = 4,
    FinWait2 = 5,
    TimeWait = 6,
    Close = 7,
    CloseWait = 8,
    LastAck = 9,
    Listen = 10,
    Closing = 11,
}

impl State {
    pub const LIVE: [Self; 6] = [
        Self::SynSent,
        Self::Established,
        Self::CloseWait,
        Self::FinWait1,
        Self::Closing,
        Self::LastAck,
    ];
    pub const NOT_LIVE: [Self; 5] =
        [Self::SynRecv, Self::FinWait2, Self::TimeWait, Self::Close, Self::Listen];

    pub fn from_kernel(number: u8) -> Option<Self> {
        Self::LIVE.into_iter().chain(Self::NOT_LIVE).find(|&state| state as u8 == number)
    }

    pub fn is_live(self) -> bool {
        Self::LIVE.contains(&self)
    }

    pub fn owes_fin(self) -> bool {
        matches!(self, Self::FinWait1 | Self::Closing | Self::LastAck)
    }
}

/// Why a flow holds DEL, or does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// It holds, because bytes or a FIN are not yet acknowledged.
    Unacknowledged,
    /// It holds for the same reason, and the peer has stopped reading for now.
    ZeroWindow,
    /// It holds, because it is open and has moved data within `idleAfter`.
    Active,
    /// It is open and quiet. It does not hold, and is reset at the end.
    Idle,
    /// Its peer has answered nothing for `silentAfter`. It does not hold, and is reset at the end.
    PeerSilent,
    /// Both ends are inside the pod.
    Internal,
    /// Its address is not on the interface that this DEL removes.
    OtherInterface,
    /// Its link is down, or has no carrier.
    LinkDown,
    /// It is closed, and its peer has every byte.
    NothingOwed,
}

impl Verdict {
    pub fn holds(self) -> bool {
        matches!(self, Self::Unacknowledged | Self::ZeroWindow | Self::Active)
    }

    /// Whether this DEL cuts the flow. No other flow is ever counted as lost, or reset.
    pub fn is_ours(self) -> bool {
        self.holds() || matches!(self, Self::Idle | Self::PeerSilent)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Connection {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to port {}", self.peer, self.local.port())
    }
}

impl Connection {
    /// How many a record lists one by one.
    pub const LISTED: usize = 8;
}
