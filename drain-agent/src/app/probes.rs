//! What the agent answers over HTTP.

use std::{net::SocketAddr, sync::Arc};

use drain_api::{
    status::{Info, NodeStatus},
    termination::{Selection, Terminations},
};
use tokio::sync::watch;

use crate::{
    kubelet::Kubelet,
    node::{Handle, Message},
    serve::http::Probes,
};

/// Why a part of the agent is not ready, if it is not.
pub type Readiness = watch::Receiver<Result<(), String>>;

pub struct AgentProbes<F> {
    pub node: Handle,
    pub readiness: Vec<Readiness>,
    pub kubelet: Arc<Kubelet>,
    pub info: F,
}

impl<F: Fn() -> Info + Send + Sync + 'static> Probes for AgentProbes<F> {
    fn note_request(&self, user_agent: &str, local: SocketAddr, peer: SocketAddr) {
        self.kubelet.note_request(user_agent, local, peer);
    }

    async fn metrics(&self) -> String {
        self.node.ask(Message::Metrics).await
    }

    async fn node(&self) -> Option<NodeStatus> {
        Some(NodeStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            info: (self.info)(),
            not_ready: self.liveness().await.and(self.readiness().await).err(),
            sandboxes: self.node.ask(Message::Status).await.sandboxes,
        })
    }

    async fn terminations(&self, selection: Selection) -> Option<Terminations> {
        Some(self.node.ask(|reply| Message::Terminations(selection, reply)).await)
    }

    async fn liveness(&self) -> Result<(), String> {
        self.node.health().await
    }

    async fn readiness(&self) -> Result<(), String> {
        let problems: Vec<_> =
            self.readiness.iter().filter_map(|part| part.borrow().clone().err()).collect();
        if problems.is_empty() { Ok(()) } else { Err(problems.join("\n")) }
    }
}
