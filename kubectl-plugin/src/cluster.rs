//! The connection to the API server.

use std::{fmt::Debug, time::Duration};

use anyhow::{Context, anyhow};
use kube::{
    Api, Client, Config,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::args::Access;

const PAGE: u32 = 200;

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    /// The context's.
    pub namespace: String,
    /// For each answer.
    pub patience: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Forbidden(pub String);

impl Cluster {
    pub async fn connect(access: &Access) -> anyhow::Result<Self> {
        let config = config(access).await.context("cannot read the kubeconfig")?;
        // As with kubectl, zero means no limit.
        let patience =
            Some(access.request_timeout).filter(|limit| !limit.is_zero()).unwrap_or(Duration::MAX);
        Ok(Self {
            namespace: config.default_namespace.clone(),
            client: config.try_into()?,
            patience,
        })
    }

    /// Page by page, so that only one is ever in memory.
    pub async fn for_each<T: Clone + Debug + DeserializeOwned>(
        &self,
        api: &Api<T>,
        selection: ListParams,
        mut take: impl FnMut(T),
    ) -> anyhow::Result<()> {
        let mut page = selection.limit(PAGE);
        loop {
            let list = timeout(self.patience, api.list(&page)).await;
            let list = list.context("the API server does not answer")?.map_err(reason)?;
            list.items.into_iter().for_each(&mut take);
            page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(());
            }
        }
    }
}

async fn config(access: &Access) -> anyhow::Result<Config> {
    let options =
        KubeConfigOptions { context: access.context.clone(), ..KubeConfigOptions::default() };
    Ok(match &access.kubeconfig {
        Some(path) => {
            Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
        }
        None if options.context.is_some() => Config::from_kubeconfig(&options).await?,
        None => Config::infer().await?,
    })
}

pub fn reason(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.code == 403 => Forbidden(status.message).into(),
        kube::Error::Api(status) => anyhow!("{}", status.message),
        other => other.into(),
    }
}
