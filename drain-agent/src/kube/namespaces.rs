//! Keeps the node told of the namespaces that have the label.

use std::{collections::HashMap, sync::Arc};

use drain_core::protocol::Fault;
use drain_pod::label::KEY;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt, runtime::watcher::Event};

use super::follow;
use crate::{journal::metrics::Metrics, model::Input, node::Handle};

/// Never returns.
pub async fn follow_namespaces(client: Client, node: Handle, metrics: Arc<Metrics>) {
    let failed = move |problem| {
        metrics.fault(Fault::Api, format_args!("cannot follow the namespaces' labels: {problem}"));
    };
    let mut events = follow::events(Api::<Namespace>::all(client), follow::labelled(KEY), failed);
    let mut labels = HashMap::new();
    while let Some(event) = events.next().await {
        let is_whole = !matches!(event, Event::Init | Event::InitApply(_));
        match event {
            Event::Init => labels.clear(),
            Event::InitApply(object) | Event::Apply(object) => {
                labels.extend(
                    object.labels().get(KEY).map(|value| (object.name_any(), value.clone())),
                );
            }
            // So does one that loses the label.
            Event::Delete(object) => drop(labels.remove(&object.name_any())),
            Event::InitDone => {}
        }
        if is_whole {
            node.send(Input::NamespacesLabelled(labels.clone()));
        }
    }
}
