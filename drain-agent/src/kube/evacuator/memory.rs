//! Keeps first sight of each taint in a ConfigMap, so that a restart does not move it.

use anyhow::Context;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, api::Patch};
use serde_json::json;
use tracing::warn;

use crate::kube::{ObjectName, taints::Sightings};

/// The key in the ConfigMap. A new format gets a new key.
const STATE_KEY: &str = "sightings.v1";

pub struct Memory {
    api: Api<ConfigMap>,
    name: String,
    pub saved: Sightings,
}

impl Memory {
    pub async fn load(
        client: Client,
        ObjectName { namespace, name }: ObjectName,
    ) -> anyhow::Result<Self> {
        let api = Api::<ConfigMap>::namespaced(client, &namespace);
        let map = api
            .get(&name)
            .await
            .with_context(|| format!("cannot read ConfigMap {namespace}/{name}"))?;
        let saved = map.data.unwrap_or_default().get(STATE_KEY).and_then(|text| {
            // Starting the clocks again only makes deletions later.
            serde_json::from_str(text)
                .inspect_err(|error| warn!("ignoring a corrupt {STATE_KEY}: {error}"))
                .ok()
        });
        Ok(Self { api, name, saved: saved.unwrap_or_default() })
    }

    pub async fn save(&mut self, sightings: &Sightings) {
        if *sightings == self.saved {
            return;
        }
        let patch = Patch::Merge(json!({"data": {STATE_KEY: json!(sightings).to_string()}}));
        match self.api.patch(&self.name, &Default::default(), &patch).await {
            Ok(_) => self.saved = sightings.clone(),
            Err(error) => warn!("cannot save when taints were first seen: {error}"),
        }
    }
}
