//! How one hook ended, for history and for the pod's owner.

use serde::{Deserialize, Serialize};

use crate::{
    flow::Connection,
    record::{Key, PodName, Sandbox},
    time::Uptime,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GateOutcome {
    Drained,
    /// The awaited requests were answered, but clients went on using their connections.
    Busy,
    Deadline,
    Released,
    OptedOut,
    NotDeleting,
    #[default]
    #[serde(other)]
    Unknown,
}

impl GateOutcome {
    /// Whether a connection that arrives afterwards is one that the gate should have waited for.
    pub fn ends_the_pod(self) -> bool {
        matches!(self, Self::Drained | Self::Busy | Self::Deadline | Self::Released)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HeldBy {
    Arrivals,
    Request,
    Min,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GateRun {
    #[serde(flatten)]
    pub key: Key,
    #[serde(flatten)]
    pub name: PodName,
    pub outcome: GateOutcome,
    pub reason: Option<String>,
    pub waited_ms: u64,
    /// What the gate waited for last.
    pub held_by: Option<HeldBy>,
    pub held_by_flow: Option<Connection>,
    pub busy_connections: usize,
    /// The first few of them.
    pub busy: Vec<Connection>,
    /// Connections that arrived between the answer and DEL. Filled in at DEL.
    pub late_connections: u64,
    pub ended_at_ms: u64,
    pub ended: Uptime,
}

impl GateRun {
    pub fn new(sandbox: &Sandbox) -> Self {
        Self { key: sandbox.key.clone(), name: sandbox.name.clone(), ..Self::default() }
    }

    pub fn set_busy(&mut self, mut connections: impl Iterator<Item = Connection>) {
        self.busy = connections.by_ref().take(Connection::LISTED).collect();
        self.busy_connections = self.busy.len() + connections.count();
    }
}
