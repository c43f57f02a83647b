//! Tells an uninstall from an upgrade, which both reach the agent as SIGTERM.

use std::time::Duration;

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Node};
use kube::{Api, Client, ResourceExt};
use tracing::warn;

use super::refusal;
use crate::cli::ObjectName;

const PATIENCE: Duration = Duration::from_secs(5);

/// In doubt, no: the plugin is safe with no agent, and `drain-agent uninstall` can follow.
pub async fn is_leaving_for_good(client: Client, daemon_set: &ObjectName, node_name: &str) -> bool {
    let answer = tokio::time::timeout(PATIENCE, ask(client, daemon_set, node_name)).await;
    answer.map_err(|_| "it does not answer".to_owned()).and_then(|answer| answer.map_err(|error| error.to_string())).unwrap_or_else(|error| {
        warn!("leaving the plugin installed, because the API server cannot say why we stop: {error}");
        false
    })
}

async fn ask(client: Client, name: &ObjectName, node_name: &str) -> kube::Result<bool> {
    let daemon_set =
        match Api::<DaemonSet>::namespaced(client.clone(), &name.namespace).get(&name.name).await {
            // An uninstall takes our role and service account away at the same moment.
            Err(error) if matches!(refusal(&error), Some(401 | 403 | 404)) => return Ok(true),
            result => result?,
        };
    if daemon_set.metadata.deletion_timestamp.is_some() {
        return Ok(true);
    }
    let mut selector =
        daemon_set.spec.and_then(|spec| spec.template.spec?.node_selector).unwrap_or_default();
    // This one holds wherever we run, and alone it needs no right to read nodes.
    selector.remove("kubernetes.io/os");
    if selector.is_empty() {
        return Ok(false);
    }
    let node = Api::<Node>::all(client).get(node_name).await?;
    Ok(selector.iter().any(|(key, value)| node.labels().get(key) != Some(value)))
}
