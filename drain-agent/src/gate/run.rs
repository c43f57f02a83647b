//! How one hook ended, for history and for the pod's owner.

use std::{fmt, net::SocketAddr};

use drain_core::{
    flow::Flow,
    record::{Key, PodName, Sandbox, label},
    time::Uptime,
};
use serde::{Deserialize, Serialize};

use crate::node::Notice;

/// Busy connections that are listed one by one.
const LISTED: usize = 8;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connection {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Connection {
    pub fn of(flow: &Flow) -> Self {
        Self { local: flow.local, peer: flow.peer }
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to port {}", self.peer, self.local.port())
    }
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

    pub fn set_busy<'a>(&mut self, flows: impl Iterator<Item = &'a Flow>) {
        self.busy = flows.map(Connection::of).collect();
        self.busy_connections = self.busy.len();
        self.busy.truncate(LISTED);
    }

    pub fn log(&self) {
        tracing::info!(
            pod = %self.name,
            outcome = label(self.outcome),
            waited_ms = self.waited_ms,
            busy_connections = self.busy_connections,
            reason = self.reason,
            "gate opened"
        );
    }

    pub fn notice(&self) -> Option<Notice> {
        let (reason, remedy) = match self.outcome {
            GateOutcome::Drained => ("GateOpened", ""),
            GateOutcome::Busy => (
                "GateOpenedBusy",
                "; SIGTERM cuts busy keep-alive connections: stop the server gracefully, or set until=idle and limit connection age",
            ),
            GateOutcome::Deadline => (
                "GateTimedOut",
                "; raise timeout and terminationGracePeriodSeconds, or leave out scrapes and health checks with ports",
            ),
            GateOutcome::Released => ("GateReleased", ""),
            GateOutcome::OptedOut | GateOutcome::NotDeleting | GateOutcome::Unknown => return None,
        };
        let mut message = format!(
            "outcome {}: waited {:.1}s",
            label(self.outcome),
            self.waited_ms as f64 / 1000.0
        );
        match (self.held_by_flow, self.held_by) {
            (Some(flow), _) => message += &format!(", last for a request from {flow}"),
            (None, Some(held_by)) => message += &format!(", last for {}", label(held_by)),
            (None, None) => {}
        }
        message += &format!(", {} connections busy", self.busy_connections);
        if let Some(why) = &self.reason {
            message += &format!(" ({why})");
        }
        let is_warning = self.outcome != GateOutcome::Drained;
        Some(Notice { pod: self.name.clone(), is_warning, reason, message: message + remedy })
    }

    pub fn late_notice(&self) -> Notice {
        let message = format!(
            "{} connections arrived after the gate opened; something still routes to the pod: raise quiet, or set min",
            self.late_connections
        );
        Notice { pod: self.name.clone(), is_warning: true, reason: "GateOpenedEarly", message }
    }
}
