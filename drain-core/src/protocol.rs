//! What goes over the agent's socket: one JSON object a line.
//!
//! Each side ignores fields that it does not know, and the agent turns down a request that it
//! does not know without hanging up. So any plugin works with any agent.

use drain_api::{
    drain::Drain,
    record::{Key, Sandbox},
    settings::{Annotations, Entry},
    time::Uptime,
};
use serde::{Deserialize, Serialize};

use crate::store;

pub const MAX_REQUEST_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
pub enum Request {
    /// Answered once the sandbox is counted.
    Add {
        sandbox: Sandbox,
    },
    /// A DEL has begun. Answered with a [`Directive`].
    Del {
        sandbox: Sandbox,
    },
    /// Answered with a [`Tail`] for each of these closed sockets that had sent much.
    Tails {
        sockets: Vec<u64>,
    },
    /// This connection's DEL is waiting. New directives follow until it hangs up.
    Hold {
        started: Uptime,
    },
    /// `is_filed` says that the drain is in the run dir's `results` too.
    #[serde(rename_all = "camelCase")]
    Done {
        drain: Drain,
        is_filed: bool,
    },
    /// The runtime has no use for the sandbox any more.
    Forget {
        key: Key,
    },
    Fault {
        fault: Fault,
        detail: String,
    },
    /// What the agent found out about its node.
    Info,
    Status,
    History,
    Flows {
        pod: String,
    },
    /// Puts the pod's filters back if they are missing, and tests them.
    CheckFilters {
        pod: String,
    },
    /// Calls the pod's gate from the node, and looks for a mesh.
    CheckNetwork {
        pod: String,
    },
    /// `None` releases every pod.
    Release {
        pod: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply<T> {
    Ok(T),
    Error(String),
}

/// All that the agent has to say to a DEL. Each one replaces the last.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Directive {
    /// eBPF's count of the netns's live flows.
    pub flows: Option<u64>,
    /// From the API server, so newer than the runtime's.
    pub annotations: Option<Annotations>,
    /// When the sandbox was first held, for a retry that cannot use the run dir.
    pub held_since: Option<Uptime>,
    pub release: Option<Release>,
    /// The plugin's keys, if the agent was given them. A runtime may pass DEL an older copy.
    pub entry: Option<Entry>,
    /// eBPF has seen each of the netns's sockets close, so [`Request::Tails`] leaves none out.
    pub knows_tails: bool,
    /// The port on which the agent itself listens in the netns, if it does.
    pub gate_port: Option<u16>,
}

/// What a socket had sent when the peer acknowledged its FIN. sock_diag shows none of it afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tail {
    pub socket: u64,
    pub bytes: u64,
    pub last_sent: Uptime,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub at: Uptime,
    pub reason: String,
}

/// Something that made an answer slower or less complete. Each is a label of a metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// The node has more flows than eBPF can count. Raise `maxFlows`.
    FlowMapFull,
    /// One pod has more than its share of them. Raise `maxFlows`.
    SandboxFull,
    /// The agent fell behind eBPF, so holds poll.
    RingFull,
    /// The agent is near its memory limit, so new connections are not followed. Raise the limit.
    Memory,
    /// The run dir is full or read-only.
    RunDir,
    /// A file in the run dir cannot be read.
    CorruptRecord,
    /// A request to the agent's socket was too long, or could not be read.
    BadRequest,
    /// The agent's socket has too many connections.
    TooManyConnections,
    /// The agent cannot open a pod's netns, or a DEL could not read its sockets. Check `cni.netnsDir`.
    Netns,
    /// A pod's peers could not be reset.
    Reset,
    /// A pod's shield could not be attached. The agent tries again.
    Shield,
    /// A pod's listener or filters could not be set up, or a hook was not recognised.
    Gate,
    /// The API server is away or refuses. Holds work as before.
    Api,
    /// A map could not be written, or a newer plugin has reported a fault that this agent does not know.
    #[serde(other)]
    Other,
}

impl Fault {
    pub const ALL: [Self; 14] = [
        Self::FlowMapFull,
        Self::SandboxFull,
        Self::RingFull,
        Self::Memory,
        Self::RunDir,
        Self::CorruptRecord,
        Self::BadRequest,
        Self::TooManyConnections,
        Self::Netns,
        Self::Reset,
        Self::Shield,
        Self::Gate,
        Self::Api,
        Self::Other,
    ];
}

impl From<&store::Error> for Fault {
    fn from(error: &store::Error) -> Self {
        match error {
            store::Error::Io { .. } => Self::RunDir,
            _ => Self::CorruptRecord,
        }
    }
}
