//! Finds the agents, and asks them through the API server's port-forward.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use drain_api::{label, report::Labels};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Limited};
use hyper::{Request, StatusCode, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use indicatif::{ProgressBar, ProgressStyle};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::{Api, Client, ResourceExt, api::ListParams, client::UpgradeConnectionError};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::timeout;

use crate::{
    args::Access,
    cluster::{self, Cluster, Forbidden},
};

const SELECTOR: &str = "app.kubernetes.io/name=cni-drain,app.kubernetes.io/component=agent";
const DEFAULT_PORT: u16 = 9754;

/// Several times a full history.
const LONGEST_ANSWER: usize = 16 << 20;

pub struct Agents {
    client: Client,
    pods: Api<Pod>,
    found: Vec<Agent>,
    concurrency: usize,
    patience: Duration,
}

struct Agent {
    pod: String,
    node: String,
    port: u16,
    is_running: bool,
    /// The chart tells it that the policy is installed.
    has_policy: bool,
}

/// A node whose answer is missing from a result.
#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Unanswered {
    pub node: String,
    pub problem: String,
    #[serde(skip)]
    pub is_forbidden: bool,
}

impl Agents {
    pub async fn find(cluster: &Cluster, access: &Access) -> anyhow::Result<Self> {
        let Cluster { client, patience, .. } = cluster.clone();
        let (pods, mut found) =
            (Api::namespaced(client.clone(), &access.agent_namespace), Vec::new());
        let agents = ListParams::default().labels(SELECTOR);
        let listed = cluster.for_each(&pods, agents, |pod| found.push(Agent::of(&pod))).await;
        listed.context("cannot list the agents' pods")?;
        ensure!(
            !found.is_empty(),
            "there is no agent in the namespace {}: install the chart, or pass --agent-namespace",
            access.agent_namespace
        );
        // A node has two pods while one replaces the other.
        found.sort_by(|a, b| (&a.node, b.is_running).cmp(&(&b.node, a.is_running)));
        found.dedup_by(|a, b| a.node == b.node);
        Ok(Self { client, pods, found, concurrency: access.concurrency.into(), patience })
    }

    /// Passes each node's answer on as it comes, so that only a few are ever in memory.
    pub async fn ask_all<T: DeserializeOwned>(
        &self,
        target: &str,
        mut take: impl FnMut(&str, T),
    ) -> Vec<Unanswered> {
        let style = ProgressStyle::with_template("asking nodes {bar:30} {pos}/{len}");
        let progress = ProgressBar::new(self.found.len() as u64)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let asking = stream::iter(&self.found).map(|agent| async move {
            let answer = timeout(self.patience, self.ask(agent, target)).await;
            (agent, answer.unwrap_or_else(|_| Err(anyhow!("no answer within {:?}", self.patience))))
        });
        let (mut answers, mut unanswered) = (asking.buffer_unordered(self.concurrency), Vec::new());
        while let Some((agent, answer)) = answers.next().await {
            match answer {
                Ok(answer) => take(&agent.node, answer),
                Err(error) => unanswered.push(Unanswered {
                    node: agent.node.clone(),
                    problem: format!("{error:#}"),
                    is_forbidden: error.is::<Forbidden>(),
                }),
            }
            progress.inc(1);
        }
        progress.finish_and_clear();
        unanswered.sort();
        unanswered
    }

    pub fn count(&self) -> usize {
        self.found.len()
    }

    /// Empty for a user who may not list nodes.
    pub async fn nodes_without_agent(&self) -> Vec<String> {
        let (nodes, linux) = (
            Api::<Node>::all(self.client.clone()),
            ListParams::default().labels("kubernetes.io/os=linux"),
        );
        let Ok(Ok(list)) = timeout(self.patience, nodes.list_metadata(&linux)).await else {
            return Vec::new();
        };
        let names = list.iter().map(ResourceExt::name_any);
        names
            .filter(|name| self.found.binary_search_by(|agent| agent.node.cmp(name)).is_err())
            .collect()
    }

    /// It has no namespaces for a user who may not list them.
    pub async fn labels(&self) -> Labels {
        let (api, labelled) =
            (Api::<Namespace>::all(self.client.clone()), ListParams::default().labels(label::KEY));
        let listed = timeout(self.patience, api.list_metadata(&labelled)).await;
        let namespaces = listed.into_iter().flatten().flatten();
        Labels {
            has_policy: self.found.iter().any(|agent| agent.has_policy),
            namespaces: namespaces
                .filter_map(|one| Some((one.name_any(), one.labels().get(label::KEY)?.clone())))
                .collect(),
        }
    }

    async fn ask<T: DeserializeOwned>(&self, agent: &Agent, target: &str) -> anyhow::Result<T> {
        ensure!(agent.is_running, "its agent {} is not running", agent.pod);
        let mut forwarder =
            self.pods.portforward(&agent.pod, &[agent.port]).await.map_err(reason)?;
        let stream = forwarder.take_stream(agent.port).context("the port was not forwarded")?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let request = Request::get(target).header(header::HOST, "localhost").body(String::new())?;
        let response = sender.send_request(request).await.context("its agent does not answer")?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => {
                bail!("its agent is older than this plugin: upgrade the chart")
            }
            status => bail!("its agent answered {status}"),
        }
        let body = Limited::new(response.into_body(), LONGEST_ANSWER).collect().await;
        let body = body.map_err(|error| anyhow!("its answer is incomplete: {error}"))?.to_bytes();
        serde_json::from_slice(&body).context("its answer cannot be read")
    }
}

impl Agent {
    fn of(pod: &Pod) -> Self {
        let spec = pod.spec.as_ref();
        let containers = spec.into_iter().flat_map(|spec| &spec.containers);
        let mut ports = containers.clone().flat_map(|container| container.ports.iter().flatten());
        let mut variables = containers.flat_map(|container| container.env.iter().flatten());
        let port = ports.find(|port| port.name.as_deref() == Some("metrics"));
        Self {
            pod: pod.name_any(),
            node: spec.and_then(|spec| spec.node_name.clone()).unwrap_or_else(|| pod.name_any()),
            port: port.and_then(|port| port.container_port.try_into().ok()).unwrap_or(DEFAULT_PORT),
            is_running: pod.status.as_ref().and_then(|status| status.phase.as_deref())
                == Some("Running"),
            has_policy: variables.any(|variable| variable.name == "CNI_DRAIN_GATE_INJECT"),
        }
    }
}

fn reason(error: kube::Error) -> anyhow::Error {
    use UpgradeConnectionError::ProtocolSwitch;

    match error {
        kube::Error::UpgradeConnection(ProtocolSwitch(StatusCode::FORBIDDEN)) => {
            let rights = "that takes get and create on pods/portforward";
            Forbidden(format!("you may not port-forward to its agent: {rights}")).into()
        }
        kube::Error::UpgradeConnection(ProtocolSwitch(status)) => {
            anyhow!("the API server cannot reach its agent: {status}")
        }
        other => cluster::reason(other),
    }
}
