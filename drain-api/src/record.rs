//! What the plugin and the agent write down, and tell each other, about a sandbox.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    flow::Connection,
    settings::{Annotations, Entry},
    text::Plain,
    time::Uptime,
};

/// What CNI calls an attachment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    /// The sandbox's id. For a pod that is older than the install, it is the pod's UID until its DEL.
    pub id: String,
    /// The pod's interface.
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// Nothing held.
    Idle,
    /// It waited, and every byte was acknowledged.
    Drained,
    /// A flow was reset with bytes queued. This outranks `peer-silent`.
    PeerReset,
    /// A peer stopped answering.
    PeerSilent,
    /// Flows still held at the deadline.
    Deadline,
    /// The pod asked to be left alone.
    OptedOut,
    /// `mode` or `namespaces` kept it from holding, so what was queued is lost.
    Observed,
    /// It was ended by hand, by an evacuation, or for a runtime that was about to stall.
    Released,
    /// The sandbox went with no DEL, a flow ended while nothing watched, or DEL was ended in mid-hold.
    #[default]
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

/// The name by which JSON knows a unit variant. Logs, tables and metrics use the same one.
pub fn label(variant: impl Serialize) -> String {
    serde_json::to_value(variant).map(|json| crate::settings::text_of(&json)).unwrap_or_default()
}
