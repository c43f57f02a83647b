//! What the plugin and the agent write down, and tell each other, about a sandbox.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    flow::{Connection, Verdict},
    settings::{Annotations, Entry},
    termination::Cost,
    text::Plain,
    time::Uptime,
};

/// What CNI calls an attachment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub id: String,
    pub ifname: String,
}

impl Key {
    /// A single file name, different for each key, whatever the id holds.
    pub fn file_stem(&self) -> String {
        let encode =
            |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        format!("{}@{}", encode(&self.id), encode(&self.ifname))
    }
}

/// The fields are empty when the runtime is not Kubernetes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct PodName {
    pub namespace: String,
    pub pod: String,
    pub uid: String,
}

impl fmt::Display for PodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", Plain(&self.namespace), Plain(&self.pod))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    #[serde(flatten)]
    pub key: Key,
    #[serde(flatten)]
    pub name: PodName,
    /// The conflist's name. A CNI GC speaks for one network only.
    pub network: String,
    pub netns: PathBuf,
    pub netns_cookie: u64,
    pub entry: Entry,
    pub annotations: Annotations,
}

/// The one clock that all DELs of a sandbox share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Clock {
    pub netns: PathBuf,
    pub netns_cookie: u64,
    pub started: Uptime,
    /// The latest that the hold can end.
    pub expires: Uptime,
    /// What the first DEL found, so that a retry knows what it has missed.
    pub bytes_queued: u64,
    pub flows_owing: usize,
    /// Set once a DEL has finished.
    pub outcome: Option<Outcome>,
}

/// A reset that a DEL has begun. Its socket goes first, so only this lets a retry finish it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BegunReset {
    pub netns_cookie: u64,
    pub connection: Connection,
    pub bound_interface: u32,
    pub is_mptcp: bool,
    /// The sequence numbers that the peer may be expecting.
    pub guesses: Vec<u32>,
    /// How long the link must stay after the RST has left.
    pub settle_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Idle,
    Drained,
    PeerReset,
    PeerSilent,
    Deadline,
    OptedOut,
    Observed,
    Released,
    #[serde(other)]
    Unknown,
}

impl Outcome {
    pub const ALL: [Self; 9] = [
        Self::Idle,
        Self::Drained,
        Self::PeerReset,
        Self::PeerSilent,
        Self::Deadline,
        Self::OptedOut,
        Self::Observed,
        Self::Released,
        Self::Unknown,
    ];
}

/// How one sandbox ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Drain {
    #[serde(flatten)]
    pub key: Key,
    #[serde(flatten)]
    pub name: PodName,
    pub netns_cookie: u64,
    pub outcome: Outcome,
    /// Why it was released, or why the outcome is unknown.
    pub reason: Option<String>,
    pub waited_ms: u64,
    pub bytes_queued: u64,
    /// Bytes that were never acknowledged, or `None` if that is not known.
    pub bytes_lost: Option<u64>,
    /// Bytes that closed sockets dropped just before DEL. Only the agent sees these.
    pub bytes_lost_before_hold: Option<u64>,
    pub flows: usize,
    /// Flows for which an RST was seen to leave the pod.
    pub flows_reset: usize,
    /// Flows that were due a reset and got none, so that their peers may hang.
    #[serde(default)]
    pub flows_not_reset: usize,
    /// The first few of them.
    #[serde(default)]
    pub not_reset: Vec<Connection>,
    /// Why DEL waited last, and for which flow.
    pub held_by: Option<Verdict>,
    pub held_by_flow: Option<Connection>,
    pub flows_shielded: u64,
    #[serde(flatten)]
    pub cost: Box<Cost>,
    pub ended_at_ms: u64,
    /// Orders history, whatever the wall clock does.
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
            reason: None,
            waited_ms: 0,
            bytes_queued: 0,
            bytes_lost: None,
            bytes_lost_before_hold: None,
            flows: 0,
            flows_reset: 0,
            flows_not_reset: 0,
            not_reset: Vec::new(),
            held_by: None,
            held_by_flow: None,
            flows_shielded: 0,
            cost: Box::default(),
            ended_at_ms,
            ended,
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

/// The name by which JSON knows a unit variant. Logs, tables and metrics use the same one.
pub fn label(variant: impl Serialize) -> String {
    serde_json::to_value(variant).map(|json| crate::settings::text_of(&json)).unwrap_or_default()
}
