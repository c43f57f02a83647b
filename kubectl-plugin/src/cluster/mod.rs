//! The way to the API server. All of it goes through the user's own kubectl, so every kubeconfig,
//! credential and proxy that works there works here.

mod http;
mod kubectl;
#[cfg_attr(not(unix), path = "no_socket.rs")]
mod socket;

use std::time::Duration;

use anyhow::{Context, anyhow};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ListMeta, ObjectMeta};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::timeout;

pub use self::http::Refusal;
use self::{kubectl::Kubectl, socket::Socket};
use crate::args::ClusterOptions;

const DEFAULT_PATIENCE: Duration = Duration::from_secs(10);
const PAGE: &str = "200";

pub struct Cluster {
    kubectl: Kubectl,
    /// Without it, each call takes a kubectl of its own.
    socket: Option<Socket>,
    is_behind_proxy: bool,
    /// The context's.
    pub namespace: String,
    /// For each answer.
    patience: Duration,
}

/// Any object, where nothing but its metadata matters.
#[derive(Default, Deserialize)]
pub struct Object {
    pub metadata: ObjectMeta,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: ListMeta,
    items: Option<Vec<T>>,
}

impl Cluster {
    pub async fn connect(access: &ClusterOptions) -> anyhow::Result<Self> {
        let kubectl = Kubectl::new(&access.kubectl);
        let (config, socket) =
            tokio::join!(kubectl.config(&access.kubectl), Socket::open(&kubectl));
        let (kubectl::Config { namespace, is_behind_proxy }, socket) = (config?, socket?);
        // As with kubectl, zero means no limit.
        let asked =
            access.request_timeout.map(|limit| if limit.is_zero() { Duration::MAX } else { limit });
        // The first call may have to wait for the user to log in.
        let mut cluster = Self {
            kubectl,
            socket,
            is_behind_proxy,
            namespace,
            patience: asked.unwrap_or(Duration::MAX),
        };
        if let Err(error) = cluster.get::<serde::de::IgnoredAny>("/version").await
            && !Refusal::is_forbidden(&error)
        {
            return Err(error.context("cannot reach the cluster"));
        }
        cluster.patience = asked.unwrap_or(DEFAULT_PATIENCE);
        Ok(cluster)
    }

    pub async fn get<T: DeserializeOwned>(&self, target: &str) -> anyhow::Result<T> {
        let body = async {
            match &self.socket {
                Some(socket) => socket.get(target).await,
                None => self.kubectl.get(target).await,
            }
        };
        let body =
            timeout(self.patience, body).await.context("the API server does not answer")??;
        serde_json::from_slice(&body).context("the API server's answer cannot be read")
    }

    /// Page by page, so that only one is ever in memory.
    pub async fn for_each<T: DeserializeOwned>(
        &self,
        path: &str,
        selectors: &[(&str, &str)],
        mut take: impl FnMut(T),
    ) -> anyhow::Result<()> {
        let mut token = String::new();
        loop {
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(selectors)
                .extend_pairs([("limit", PAGE), ("continue", &token)])
                .finish();
            let page: Page<T> = self.get(&format!("{path}?{query}")).await?;
            page.items.into_iter().flatten().for_each(&mut take);
            token = page.metadata.continue_.unwrap_or_default();
            if token.is_empty() {
                return Ok(());
            }
        }
    }

    pub async fn list<T: DeserializeOwned>(
        &self,
        path: &str,
        selectors: &[(&str, &str)],
    ) -> anyhow::Result<Vec<T>> {
        let mut all = Vec::new();
        self.for_each(path, selectors, |one| all.push(one)).await.map(|()| all)
    }

    /// Returns when the workload's rollout is complete, and fails if that does.
    pub async fn await_rollout(&self, namespace: &str, workload: &str) -> anyhow::Result<()> {
        let words = ["rollout", "status", &format!("--namespace={namespace}"), workload];
        self.kubectl.output(&words).await.map(drop)
    }

    /// A GET of `target` at a pod's own port, by port-forward.
    pub async fn get_from_pod(&self, pod: &PodPort, target: &str) -> anyhow::Result<Vec<u8>> {
        let body = async {
            // `kubectl proxy` dials the API server directly for an upgraded connection.
            match self.socket.as_ref().filter(|_| !self.is_behind_proxy) {
                Some(socket) => socket.get_from_pod(pod, target).await,
                None => self.kubectl.get_from_pod(pod, target).await,
            }
        };
        timeout(self.patience, body)
            .await
            .map_err(|_| anyhow!("no answer within {:?}", self.patience))?
    }
}

pub struct PodPort {
    pub namespace: String,
    pub pod: String,
    pub port: u16,
}

/// `api` is such as `api/v1` or `apis/apps/v1`. With no namespace it is all of them.
pub fn path(api: &str, namespace: Option<&str>, resource: &str) -> String {
    let encode = |name: &str| String::from_iter(form_urlencoded::byte_serialize(name.as_bytes()));
    let scope = namespace.map(|name| format!("namespaces/{}/", encode(name)));
    format!("/{api}/{}{resource}", scope.unwrap_or_default())
}
