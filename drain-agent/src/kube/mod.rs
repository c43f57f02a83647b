//! All that knows of Kubernetes. The rest of the agent works without it.

pub mod evacuator;
mod events;
mod installation;
mod pod;
mod rate;
mod runtime;
mod taints;
mod watch;

use anyhow::Context;
use futures_util::{Stream, StreamExt};
pub use installation::Installation;
use kube::{
    Api, Client, Resource,
    runtime::{WatchStreamExt, watcher},
};
pub use runtime::follow_runtime;
pub use taints::EvacuateAfter;
pub use watch::follow_node;

/// The API server may be away: this reads only the credentials.
pub async fn client() -> anyhow::Result<Client> {
    Client::try_default().await.context("cannot find the cluster: run in a pod, or set KUBECONFIG")
}

/// A watch that retries for ever and hands errors to `failed`.
fn follow<K>(
    api: Api<K>,
    config: watcher::Config,
    failed: fn(String),
) -> impl Stream<Item = watcher::Event<K>> + Unpin
where
    K: Resource + Clone + serde::de::DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let events = watcher(api, config).default_backoff();
    events
        .filter_map(move |event| {
            std::future::ready(event.map_err(|error| failed(error.to_string())).ok())
        })
        .boxed()
}

/// The HTTP status with which the API server refused, if it answered at all.
fn refusal(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}
