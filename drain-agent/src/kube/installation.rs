//! Tells an uninstall from an upgrade or a deleted pod, which all reach the agent as SIGTERM.
//!
//! An uninstall takes the agent's account away too, so by SIGTERM it may be unable to ask. But a
//! watch is authorised only when it begins. So the chart has a ConfigMap that never changes, named
//! as the DaemonSet is, and the agent watches for its deletion. Watching the DaemonSet itself would
//! send each change of its status to every node.

use std::{pin::pin, time::Duration};

use anyhow::Context;
use futures_util::StreamExt;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Node},
};
use kube::{
    Api, Client,
    api::{ListParams, WatchEvent, WatchParams},
};
use tokio::{sync::watch, time};
use tracing::{info, warn};

use super::{ObjectName, placement, refusal};

const PATIENCE: Duration = Duration::from_secs(10);

/// Short and not growing, because an uninstall that comes while there is no watch goes unseen.
const RETRY: Duration = Duration::from_secs(5);

/// The server ends each watch sooner, so one that lasts this long is dead.
const LONGEST_WATCH: Duration = Duration::from_secs(330);

pub struct Installation {
    client: Client,
    name: ObjectName,
    node_name: String,
    was_marker_deleted: watch::Receiver<bool>,
}

impl Installation {
    /// The future watches the ConfigMap, and never ends.
    pub fn follow(
        client: Client,
        name: ObjectName,
        node_name: String,
    ) -> (Self, impl Future<Output = ()>) {
        let (set_deleted, was_marker_deleted) = watch::channel(false);
        let markers = Api::namespaced(client.clone(), &name.namespace);
        let watch = watch_marker(markers, name.name.clone(), set_deleted);
        (Self { client, name, node_name, was_marker_deleted }, watch)
    }

    /// In doubt, no: the plugin is safe with no agent, and `drain-agent uninstall` can follow.
    pub async fn has_ended(mut self) -> bool {
        self.ask(time::Instant::now() + PATIENCE).await.unwrap_or_else(|problem| {
            warn!(
                "leaving the plugin installed, as the API server cannot say why we stop: {problem}"
            );
            false
        })
    }

    async fn ask(&mut self, limit: time::Instant) -> anyhow::Result<bool> {
        const SILENT: &str = "it does not answer";

        let daemon_sets = Api::<DaemonSet>::namespaced(self.client.clone(), &self.name.namespace);
        let found = time::timeout_at(limit, daemon_sets.get_opt(&self.name.name)).await;
        let found = match found.context(SILENT)? {
            // A force-deleted pod's token is refused too. An uninstall deletes the objects one
            // after another, so the ConfigMap's turn may be yet to come.
            Err(error) if matches!(refusal(&error), Some(401 | 403)) => {
                let deleted = self.was_marker_deleted.wait_for(|&was_deleted| was_deleted);
                let is_seen = time::timeout_at(limit, deleted).await.is_ok_and(|seen| seen.is_ok());
                return if is_seen { Ok(true) } else { Err(error.into()) };
            }
            found => found?,
        };
        let Some(daemon_set) = found.filter(|set| set.metadata.deletion_timestamp.is_none()) else {
            return Ok(true);
        };
        let spec = daemon_set.spec.and_then(|spec| spec.template.spec).unwrap_or_default();
        let nodes = Api::<Node>::all(self.client.clone());
        let node = time::timeout_at(limit, nodes.get(&self.node_name)).await.context(SILENT)??;
        Ok(!placement::allows(&spec, &node))
    }
}

async fn watch_marker(markers: Api<ConfigMap>, name: String, was_deleted: watch::Sender<bool>) {
    let only_ours = format!("metadata.name={name}");
    let mut has_warned = false;
    loop {
        let earliest_next = time::Instant::now() + RETRY;
        let watch = async {
            let from_cache = ListParams::default().fields(&only_ours).match_any();
            let listed = time::timeout(PATIENCE, markers.list(&from_cache)).await??;
            if !listed.items.is_empty() {
                was_deleted.send_replace(false);
            }
            let version = listed.metadata.resource_version.unwrap_or_default();
            let changes = WatchParams::default().fields(&only_ours);
            let events = time::timeout(PATIENCE, markers.watch(&changes, &version)).await??;
            if std::mem::take(&mut has_warned) {
                info!("watching for an uninstall again");
            }
            let mut events = pin!(events.take_until(time::sleep(LONGEST_WATCH)));
            while let Some(event) = events.next().await {
                match event? {
                    WatchEvent::Deleted(_) => was_deleted.send_replace(true),
                    WatchEvent::Added(_) => was_deleted.send_replace(false),
                    WatchEvent::Modified(_) | WatchEvent::Bookmark(_) => continue,
                    WatchEvent::Error(status) => anyhow::bail!("{}", status.message),
                };
            }
            Ok(())
        };
        if let Err(error) = watch.await
            && !std::mem::replace(&mut has_warned, true)
        {
            warn!("an uninstall may leave our entry, until this mends: {error}");
        }
        time::sleep_until(earliest_next).await;
    }
}
