//! Reads which container runtime the node has.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, api::GetParams};
use tokio::{sync::watch, time};
use tracing::{debug, info};

/// A runtime can be upgraded under a running agent. A watch would bring every change of the Node.
const PERIOD: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(60);

/// Never returns.
pub async fn follow_runtime(client: Client, node_name: String, runtime: watch::Sender<String>) {
    let nodes = Api::<Node>::all(client);
    loop {
        let pause = match time::timeout(RETRY, nodes.get_with(&node_name, &GetParams::any())).await
        {
            Ok(Ok(node)) => {
                let info = node.status.and_then(|status| status.node_info).unwrap_or_default();
                let found = info.container_runtime_version;
                if runtime.send_replace(found.clone()) != found {
                    info!(runtime = found, "found the container runtime");
                }
                PERIOD
            }
            failure => {
                debug!("cannot read the node's runtime: {failure:?}");
                RETRY
            }
        };
        time::sleep(pause).await;
    }
}
