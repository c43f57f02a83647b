//! What `status`, `history`, `flows` and `release` answer. `--json` prints these as they are.

use std::{net::SocketAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    drain::Drain,
    flow::{State, Verdict},
    gate::GateRun,
    mesh::Mesh,
    record::{Key, PodName},
    termination::Workload,
};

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
    #[serde(flatten)]
    pub workload: Workload,
    /// The path of its network namespace.
    pub netns: PathBuf,
    pub netns_cookie: u64,
    /// Its live flows: eBPF's count plus `correction`.
    pub flows: u64,
    /// What sock_diag has found wrong with eBPF's count.
    pub correction: i64,
    /// Its DEL is waiting.
    pub held: bool,
    /// The shield is attached.
    pub shielded: bool,
    pub gate: GateState,
    /// What is wrong with its hooks, its listener or its filters.
    pub gate_problems: Vec<String>,
    /// The pod is older than the install, so the plugin got no ADD for it.
    #[serde(default)]
    pub adopted: bool,
    /// Why the agent cannot open the netns, if it cannot. DEL still holds.
    pub unreachable: Option<String>,
    /// Why the shield is not attached, if it should be.
    pub shield_problem: Option<String>,
}

/// What the agent found out about its node, for `doctor`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Info {
    pub is_pinned: bool,
    pub has_shield: bool,
    /// Why the gate's filters are missing or cannot read HTTP, if that is so.
    pub filter_problem: Option<String>,
    pub watches_pods: bool,
    /// The container runtime's name and version. Empty if it is not known.
    pub runtime: String,
}

/// The answer of [`NodeStatus::ROUTE`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub version: String,
    #[serde(flatten)]
    pub info: Info,
    /// Why the agent is not ready, if it is not.
    pub not_ready: Option<String>,
    pub sandboxes: Vec<SandboxStatus>,
}

impl NodeStatus {
    pub const ROUTE: &str = "/v1/node";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GateState {
    /// The pod has no hook.
    None,
    /// The agent listens for its hook.
    Listening,
    /// Its hook is running.
    Holding,
    /// The pod has a hook, and nothing listens for it.
    Failed,
}

/// What a call from the node to a pod's gate shows of the pod's filters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FilterCheck {
    Working,
    /// They work now, but something had removed or bypassed them.
    PutBack,
    /// They are attached, and did not see the call.
    Bypassed,
    /// The call could not be made.
    Unreachable,
}

/// What lies between a pod and the node, for `doctor`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkCheck {
    pub mesh: Option<Mesh>,
    /// `None` for a pod in which no gate listens.
    pub reach: Option<Reach>,
    pub gate_port: u16,
    /// Its spec sets `terminationGracePeriodSeconds: 0`.
    pub has_no_grace: bool,
    /// It has the label, and was already serving when it got the filters.
    #[serde(default)]
    pub was_followed_late: bool,
}

/// What became of a call from the node to a pod's gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reach {
    Reached,
    /// Something accepted it, and passed it on.
    Proxied,
    /// Something accepted it, and did not.
    Intercepted,
    Refused,
    Dropped,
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
    /// The interface whose DEL judges it.
    pub ifname: String,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub state: State,
    /// What its peer has not acknowledged.
    pub bytes_queued: u64,
    /// Whether it would hold DEL now.
    pub holds: bool,
    pub why: Verdict,
}

#[derive(Serialize, Deserialize)]
pub struct Released {
    pub released: Vec<PodName>,
}

#[derive(Debug, thiserror::Error)]
pub enum SelectError {
    #[error("this node has no pod {0:?}; `drain-agent status` lists those that it has")]
    Unknown(String),
    #[error("{wanted:?} could be {}; give NAMESPACE/NAME or the id", candidates.join(" or "))]
    Ambiguous { wanted: String, candidates: [String; 2] },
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

impl History {
    /// Keeps the records of the pods that `wanted` names.
    pub fn select(mut self, wanted: &str) -> Self {
        let wanted = wanted.trim();
        let drains = self.drains.iter().map(|drain| (&drain.key, &drain.name));
        let mut all = drains.chain(self.gates.iter().map(|run| (&run.key, &run.name)));
        let by_id = !all.any(|(key, name)| is_meant(wanted, key, name, false));
        self.drains.retain(|drain| is_meant(wanted, &drain.key, &drain.name, by_id));
        self.gates.retain(|run| is_meant(wanted, &run.key, &run.name, by_id));
        self
    }
}

impl Status {
    /// The sandboxes of the one pod that `wanted` names.
    pub fn select(self, wanted: &str) -> Result<Vec<SandboxStatus>, SelectError> {
        let wanted = wanted.trim();
        let mut found = self.sandboxes;
        // A pod named `db` must not be taken for a sandbox whose id starts with it.
        let by_id = !found.iter().any(|one| is_meant(wanted, &one.key, &one.name, false));
        found.retain(|sandbox| is_meant(wanted, &sandbox.key, &sandbox.name, by_id));
        let Some(first) = found.first() else {
            return Err(SelectError::Unknown(wanted.to_owned()));
        };
        match found
            .iter()
            .find(|other| other.name != first.name || (by_id && other.key.id != first.key.id))
        {
            Some(other) => Err(SelectError::Ambiguous {
                wanted: wanted.to_owned(),
                candidates: [first, other].map(|one| format!("{} ({:?})", one.name, one.key.id)),
            }),
            None => Ok(found),
        }
    }
}
