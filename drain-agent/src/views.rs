//! What `status`, `history`, `flows` and `release` answer. `--json` prints these as they are.

use std::{net::SocketAddr, path::PathBuf};

use drain_core::{
    flow::State,
    record::{Drain, Key, PodName},
    verdict::Verdict,
};
use serde::{Deserialize, Serialize};

use crate::gate::GateRun;

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub sandboxes: Vec<SandboxStatus>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxStatus {
    #[serde(flatten)]
    pub key: Key,
    #[serde(flatten)]
    pub name: PodName,
    pub netns: PathBuf,
    pub netns_cookie: u64,
    /// eBPF's count plus `correction`.
    pub flows: u64,
    pub correction: i64,
    pub held: bool,
    pub shielded: bool,
    pub gate: GateState,
    pub gate_problems: Vec<String>,
    /// The pod is older than the install, so the plugin got no ADD for it.
    #[serde(default)]
    pub adopted: bool,
}

/// What the agent found out about its node, for `doctor`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Info {
    pub is_pinned: bool,
    pub has_shield: bool,
    pub watches_pods: bool,
    /// The container runtime's name and version. Empty if it is not known.
    pub runtime: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GateState {
    /// The pod has no hook.
    None,
    Listening,
    Holding,
    /// The pod has a hook, and nothing listens for it.
    Failed,
}

#[derive(Serialize, Deserialize)]
pub struct History {
    pub drains: Vec<Drain>,
    pub gates: Vec<GateRun>,
}

#[derive(Serialize, Deserialize)]
pub struct Flows {
    pub flows: Vec<FlowStatus>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FlowStatus {
    pub ifname: String,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub state: State,
    pub bytes_queued: u64,
    pub holds: bool,
    pub why: Verdict,
}

#[derive(Serialize, Deserialize)]
pub struct Released {
    pub released: Vec<PodName>,
}

/// Whether a sandbox is the one that a person means by `NAME`, `NAMESPACE/NAME` or part of an id.
fn is_meant(wanted: &str, key: &Key, name: &PodName, by_id: bool) -> bool {
    if by_id {
        return !wanted.is_empty() && key.id.starts_with(wanted);
    }
    name.pod == wanted
        || key.id == wanted
        || wanted.split_once('/') == Some((&name.namespace, &name.pod))
}

impl Status {
    /// The sandboxes of the one pod that `wanted` names.
    pub fn select(self, wanted: &str) -> Result<Vec<SandboxStatus>, String> {
        let wanted = wanted.trim();
        // A pod named `db` must not be taken for a sandbox whose id starts with it.
        let by_id = !self
            .sandboxes
            .iter()
            .any(|sandbox| is_meant(wanted, &sandbox.key, &sandbox.name, false));
        let mut found = self.sandboxes;
        found.retain(|sandbox| is_meant(wanted, &sandbox.key, &sandbox.name, by_id));
        let Some(first) = found.first() else {
            return Err(format!(
                "this node has no pod {wanted:?}; `drain-agent status` lists those that it has"
            ));
        };
        match found
            .iter()
            .find(|other| other.name != first.name || (by_id && other.key.id != first.key.id))
        {
            Some(other) => Err(format!(
                "{wanted:?} could be {} ({:?}) or {} ({:?}); give NAMESPACE/NAME or the id",
                first.name, first.key.id, other.name, other.key.id
            )),
            None => Ok(found),
        }
    }
}
