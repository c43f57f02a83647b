//! How one hook ended, for history and for the pod's owner.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    flow::Connection,
    obstacle::Obstacle,
    record::{Key, PodName, Sandbox},
    time::Uptime,
};

pub const DEFAULT_PORT: u16 = 9755;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GateOutcome {
    /// Its traffic had stopped, and every connection was settled.
    Drained,
    /// The awaited requests were answered, but clients went on using their connections.
    Busy,
    /// It waited for `sleep`, and something was still unproved.
    Slept,
    /// It reached `timeout`.
    Deadline,
    /// The pod had no hook before, and a longer wait would not have helped.
    NoGain,
    /// The pod had a hook, and no agent answered it.
    Missed,
    /// It was ended by hand, or by an evacuation.
    Released,
    /// The pod asked to be left alone.
    OptedOut,
    /// The hook waits only for a deletion, and this was another kind of stop.
    NotDeleting,
    /// The pod's sockets could not be read, so it waited for `sleep`.
    #[default]
    #[serde(other)]
    Unknown,
}

impl GateOutcome {
    pub const ALL: [Self; 10] = [
        Self::Drained,
        Self::Busy,
        Self::Slept,
        Self::Deadline,
        Self::NoGain,
        Self::Missed,
        Self::Released,
        Self::OptedOut,
        Self::NotDeleting,
        Self::Unknown,
    ];

    /// Whether a connection that arrives afterwards is one that the gate should have waited for.
    pub fn ends_the_pod(self) -> bool {
        matches!(
            self,
            Self::Drained
                | Self::Busy
                | Self::Slept
                | Self::Deadline
                | Self::NoGain
                | Self::Released
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HeldBy {
    /// New connections, requests or datagrams.
    Arrivals,
    /// A request that was running.
    Request,
    /// A connection that may be in use, with no request that is known to be running.
    Connection,
    /// The parameter `min`.
    Min,
    /// Something that only a later release knows.
    #[serde(other)]
    Other,
}

impl HeldBy {
    /// The values that this version gives.
    pub const ALL: [Self; 4] = [Self::Arrivals, Self::Request, Self::Connection, Self::Min];
}

/// The traffic that a gate waited for last. It has no address, so anyone may read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldOn {
    pub port: u16,
    #[serde(default, rename = "udp")]
    pub is_udp: bool,
    pub peer: PeerKind,
    pub why: Unproved,
    /// Whether the pod serves another port too.
    pub has_other_port: bool,
    /// That one, if there is only one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other_port: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PeerKind {
    /// A process in the node's own network, such as a monitoring agent. For UDP that is not known.
    Node,
    /// Another pod or host.
    #[serde(other)]
    Network,
}

impl fmt::Display for HeldOn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.peer {
            _ if self.is_udp => write!(f, "on UDP port {}", self.port),
            PeerKind::Node => write!(f, "on port {}, from a process on its node", self.port),
            PeerKind::Network => write!(f, "on port {}, from another pod or host", self.port),
        }
    }
}

/// A gate's wait, against what the pod had before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TimeUse {
    /// The sleep that the pod had before. It is 0 if it had no hook, and `None` if its hook does not say.
    pub sleep_before_ms: Option<u64>,
    /// How much later it answered than that sleep.
    pub added_ms: u64,
    /// What the app has lost of the time that it had to stop.
    pub grace_taken_ms: u64,
}

/// How a hook got to the gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Route {
    /// Through a sidecar, or from any other caller that cannot be told from a stranger.
    Proxied,
    /// It never arrived. The agent found it waiting on the node, and ended it there.
    Dropped,
    /// It came straight from kubelet.
    #[default]
    #[serde(other)]
    Direct,
}

/// Why a gate could not be sure that SIGTERM would fail no client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unproved {
    /// A request was still running.
    Request,
    /// A client was still reading a response whose length was not announced.
    Download,
    /// Traffic was still arriving.
    Arrivals,
    /// Traffic was too sparse to show that it had stopped.
    SparseArrivals,
    /// A response of unknown length had not ended, or one of known length had stopped.
    Stream,
    /// A client had stopped reading.
    StalledReader,
    /// A client had closed its side and had no answer. It may have gone, or may be waiting.
    HalfClosed,
    /// A connection whose requests cannot be read was in use.
    UnknownProtocol,
    /// A new connection had sent nothing yet.
    UnusedConnection,
    /// Some traffic may have come unseen. The filters missed the hook's own connection, or the pod serves
    /// UDP and has no filters, or they have been on the pod for under a minute.
    Unwatched,
    /// Nothing listens on any of `ports`.
    UnservedPorts,
    /// The hook replaces a sleep, and no steady traffic was seen to stop.
    NoClients,
    /// The hook came through a proxy.
    Proxied,
    /// A client that could not be moved at once was still connected.
    NoDestination,
    /// An HTTP/2 client had yet to get its GOAWAY, which takes longer when many pods go at once.
    AwaitedGoaway,
    /// A client dropped its running calls at the GOAWAY.
    DroppedCalls,
    /// The node's table of client addresses was full within the last minute.
    TooManyClients,
    /// The pod's replacement may be waiting for it, so no wait was added.
    ReplacementWaits,
    /// Something that only a later release knows.
    #[serde(other)]
    Other,
}

impl fmt::Display for Unproved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Request => "a request was still running",
            Self::Download => "a client was still reading a response of unknown length",
            Self::Arrivals => "traffic was still arriving",
            Self::SparseArrivals => "traffic is too sparse to show that it has stopped",
            Self::Stream => "a response had not ended",
            Self::StalledReader => "a client had stopped reading",
            Self::HalfClosed => "a client that had closed its side may have awaited an answer",
            Self::UnknownProtocol => "a connection whose requests cannot be read was in use",
            Self::UnusedConnection => "a new connection had sent nothing yet",
            Self::Unwatched => "some of the pod's traffic could not be watched",
            Self::UnservedPorts => "nothing listens on the hook's ports",
            Self::NoClients => "no steady traffic was seen to stop, so the pod keeps its sleep",
            Self::Proxied => "the hook came through a proxy, so it is a sleep",
            Self::NoDestination => "a client could not be moved at once",
            Self::AwaitedGoaway => "a client had yet to get its GOAWAY",
            Self::DroppedCalls => "a client dropped its running calls at the GOAWAY",
            Self::TooManyClients => "the node's pods had more client addresses than its table holds, which is about 25,000 a minute",
            Self::ReplacementWaits => "its replacement may be waiting for it to go",
            Self::Other => "something that this version has no name for",
        })
    }
}

/// The connections that were in use during a gate and still open at its end, by why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NotMoved {
    /// TLS, and all else that is not cleartext HTTP.
    pub unknown_protocol: u64,
    /// The response had no line to overwrite, and none could be inserted.
    pub no_header: u64,
    /// The client was told to leave, and has made more requests.
    pub ignored: u64,
    /// Nothing could be changed with certainty, as when requests are pipelined or a head is split.
    pub in_doubt: u64,
    /// HTTP/2, where the hook or the pod allows no GOAWAY.
    pub no_goaway: u64,
    /// The client was told to leave, and is still finishing what it began before that.
    pub open_streams: u64,
    /// HTTP/2 whose client or server would fail calls at a GOAWAY.
    pub harmful_goaway: u64,
    /// The client could be moved only late, or not at all.
    pub no_destination: u64,
    /// Why clients were not moved at once. It is also there if all of them were moved in the end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<Obstacle>,
}

impl NotMoved {
    /// The HTTP connections that stay however long the wait is.
    pub fn unmovable(&self) -> u64 {
        self.no_header + self.no_goaway + self.harmful_goaway + self.ignored
    }

    pub fn total(&self) -> u64 {
        self.unknown_protocol
            + self.no_header
            + self.ignored
            + self.in_doubt
            + self.no_goaway
            + self.open_streams
            + self.harmful_goaway
            + self.no_destination
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GateRun {
    #[serde(flatten)]
    pub key: Key,
    #[serde(flatten)]
    pub name: PodName,
    pub outcome: GateOutcome,
    /// What was unproved, or why it was released, in words.
    pub reason: Option<String>,
    /// How long the hook took.
    pub waited_ms: u64,
    /// What the gate waited for last.
    pub held_by: Option<HeldBy>,
    /// The connection for which it waited last.
    pub held_by_flow: Option<Connection>,
    /// The connections that were not settled when it answered.
    pub busy_connections: usize,
    /// The first few busy connections.
    pub busy: Vec<Connection>,
    /// Connections that arrived between the answer and DEL. Filled in at DEL.
    pub late_connections: u64,
    /// A container's own hook called it, and not kubelet.
    #[serde(rename = "fromPod")]
    pub is_from_pod: bool,
    pub route: Route,
    /// Empty for a gate that ended early.
    pub unproved: Vec<Unproved>,
    /// The hook's `ports` that the pod does not serve.
    pub unserved_ports: Vec<u16>,
    /// The hook's `ports` to which something in the pod may pass requests on. All ports count then.
    pub forwarded_ports: Vec<u16>,
    /// The deletion allowed less time than the pod's spec asks for.
    pub was_forced: bool,
    /// The connections that were open when the gate began, or were accepted while it ran.
    pub connections_served: u64,
    /// How much sooner it answered than the sleep that the pod had before.
    pub saved_ms: u64,
    #[serde(flatten)]
    pub time: TimeUse,
    /// The traffic for which it waited last.
    pub held_on: Option<HeldOn>,
    /// Connections whose client was told to leave, and did.
    pub connections_moved: u64,
    /// The total of `notMoved`.
    pub connections_not_moved: u64,
    pub not_moved: NotMoved,
    /// In Unix time.
    pub ended_at_ms: u64,
    /// By the node's monotonic clock, in microseconds.
    pub ended: Uptime,
}

impl GateRun {
    pub fn new(sandbox: &Sandbox) -> Self {
        Self { key: sandbox.key.clone(), name: sandbox.name.clone(), ..Self::default() }
    }

    /// Whether a client has likely failed, or the hook has a mistake.
    pub fn is_warning(&self) -> bool {
        use GateOutcome::{Drained, NoGain, NotDeleting, OptedOut, Slept};
        !matches!(self.outcome, Drained | Slept | NoGain | OptedOut | NotDeleting)
            || !self.unserved_ports.is_empty()
            || self.route == Route::Dropped
    }
}
