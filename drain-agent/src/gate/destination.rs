//! Where one hook's clients could go, as far as the cluster has said. The hook never waits for that.

use std::future;

use drain_pod::destination::{Backend, Destination};
use tokio::sync::watch;

use super::Context;
use crate::model::Pod;

/// It is answered again and again, until its [`Lookup`] is dropped.
pub struct DestinationQuery {
    pub namespace: String,
    pub backend: Backend,
    /// Whether it matters if the pod's replacement waits for it.
    pub asks_for_successor: bool,
    pub answers: watch::Sender<Destination>,
}

impl DestinationQuery {
    pub fn is_of_same_pod(&self, other: &Self) -> bool {
        (&self.backend, &self.namespace) == (&other.backend, &other.namespace)
    }
}

pub struct Lookup {
    /// Until it is asked.
    query: Option<DestinationQuery>,
    answers: watch::Receiver<Destination>,
}

impl Lookup {
    pub fn new(pod: &Pod, asks_for_successor: bool, context: &Context) -> Self {
        // With no cluster there are no Services.
        let first = context
            .cluster
            .as_ref()
            .map(|_| Destination::unknown(&pod.backend.clone().unwrap_or_default()))
            .unwrap_or_default();
        let ((sender, answers), namespace) = (watch::channel(first), pod.name.namespace.clone());
        let query =
            |backend| DestinationQuery { namespace, backend, asks_for_successor, answers: sender };
        Self { query: pod.backend.clone().map(query), answers }
    }

    /// Only the first call asks.
    pub fn ask(&mut self, context: &Context) {
        if let Some((cluster, query)) = context.cluster.as_ref().zip(self.query.take()) {
            let _ = cluster.destinations.send(query);
        }
    }

    pub fn current(&mut self) -> Destination {
        self.answers.borrow_and_update().clone()
    }

    pub async fn changed(&mut self) {
        if self.answers.changed().await.is_err() {
            future::pending().await
        }
    }
}
