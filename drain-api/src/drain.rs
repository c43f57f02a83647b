//! The record of one DEL, for history.

use serde::{Deserialize, Serialize};

use crate::{
    flow::{Connection, Verdict},
    record::{Key, Outcome, PodName, Sandbox},
    termination::{Cost, Termination},
    time::Uptime,
};

/// How one sandbox ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Drain {
    #[serde(flatten)]
    pub key: Key,
    #[serde(flatten)]
    pub name: PodName,
    /// The kernel's number for the pod's network namespace.
    pub netns_cookie: u64,
    pub outcome: Outcome,
    /// Why it was released, or why the outcome is unknown.
    pub reason: Option<String>,
    /// How long DEL held.
    pub waited_ms: u64,
    /// What the peers had not acknowledged when DEL began.
    pub bytes_queued: u64,
    /// Bytes that were never acknowledged, or `None` if that is not known.
    pub bytes_lost: Option<u64>,
    /// Bytes that closed sockets dropped just before DEL. Only the agent sees these.
    pub bytes_lost_before_hold: Option<u64>,
    /// The flows that DEL found.
    pub flows: usize,
    /// Flows for which an RST was seen to leave the pod.
    pub flows_reset: usize,
    /// Flows that were due a reset and got none, so that their peers may hang.
    #[serde(default)]
    pub flows_not_reset: usize,
    /// The first few flows that got no reset.
    #[serde(default)]
    pub not_reset: Vec<Connection>,
    /// Why DEL waited last.
    pub held_by: Option<Verdict>,
    /// The flow for which DEL waited last.
    pub held_by_flow: Option<Connection>,
    /// The flows from which the shield withheld data.
    pub flows_shielded: u64,
    /// In the whole life of its netns, by the kernel's count.
    pub connections_accepted: Option<u64>,
    #[serde(flatten)]
    pub cost: Box<Cost>,
    /// In Unix time.
    pub ended_at_ms: u64,
    /// By the node's monotonic clock, in microseconds. It orders history, whatever the wall clock does.
    pub ended: Uptime,
}

impl Drain {
    /// A drain that ends now, having waited for nothing.
    #[cfg(target_os = "linux")]
    pub fn new(sandbox: &Sandbox, outcome: Outcome) -> Self {
        Self::at(sandbox, outcome, Uptime::now(), crate::time::unix_millis())
    }

    /// A drain that ended at this time, having waited for nothing.
    pub fn at(sandbox: &Sandbox, outcome: Outcome, ended: Uptime, ended_at_ms: u64) -> Self {
        Self {
            key: sandbox.key.clone(),
            name: sandbox.name.clone(),
            netns_cookie: sandbox.netns_cookie,
            outcome,
            ended_at_ms,
            ended,
            ..Self::default()
        }
    }

    #[cfg(target_os = "linux")]
    pub fn unknown(sandbox: &Sandbox, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..Self::new(sandbox, Outcome::Unknown) }
    }

    pub fn file_stem(&self) -> String {
        format!("{}-{}", self.ended, self.key.file_stem())
    }
}

impl From<&Drain> for Termination {
    fn from(drain: &Drain) -> Self {
        let lost_before = drain.bytes_lost_before_hold.unwrap_or(0);
        Self {
            name: drain.name.clone(),
            outcome: drain.outcome,
            bytes_lost: drain.bytes_lost.unwrap_or(0).saturating_add(lost_before),
            bytes_saved: drain.bytes_lost.map_or(0, |lost| drain.bytes_queued.saturating_sub(lost)),
            are_bytes_unknown: drain.bytes_lost.is_none(),
            ended_at_ms: drain.ended_at_ms,
            cost: Cost::clone(&drain.cost),
        }
    }
}
