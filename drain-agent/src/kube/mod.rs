//! All that knows of Kubernetes: API objects come in, and Events go out. The rest of the agent
//! works without it.

mod access;
mod destinations;
mod due;
pub mod evacuator;
mod events;
mod follow;
pub mod injection;
mod installation;
mod namespaces;
mod placement;
mod pod;
mod policy;
mod rate;
mod runtime;
mod stop;
mod taints;
mod watch;
mod wording;

use anyhow::Context;
use kube::Client;

pub use self::{
    destinations::answer_destinations,
    due::DuePods,
    events::send_events,
    installation::Installation,
    namespaces::follow_namespaces,
    policy::{apply_policy, remove_policy},
    runtime::follow_runtime,
    taints::EvacuateAfter,
    watch::PodWatch,
};

#[derive(Clone)]
pub struct ObjectName {
    pub namespace: String,
    pub name: String,
}

/// The API server may be away: this reads only the credentials.
pub async fn client() -> anyhow::Result<Client> {
    Client::try_default().await.context("cannot find the cluster: run in a pod, or set KUBECONFIG")
}

/// The HTTP status with which the API server refused, if it answered at all.
fn refusal(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}
