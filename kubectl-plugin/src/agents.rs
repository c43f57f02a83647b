//! Finds the agents, and asks them through the API server's port-forward.

use anyhow::{Context, bail, ensure};
use drain_pod::{advice::Chart, label, report::Labels};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use k8s_openapi::{
    api::core::v1::{Event, Pod},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    args::ClusterOptions,
    cluster::{Cluster, Object, PodPort, Refusal, path},
};

const SELECTOR: &str = "app.kubernetes.io/name=cni-drain,app.kubernetes.io/component=agent";
const DEFAULT_PORT: u16 = 9754;

/// The chart keeps the agent to the same.
const CAPABLE_NODES: &str = "kubernetes.io/os=linux,kubernetes.io/arch in (amd64,arm64),eks.amazonaws.com/compute-type!=fargate,type!=virtual-kubelet";

pub struct Agents<'a> {
    cluster: &'a Cluster,
    found: Vec<Agent>,
    concurrency: usize,
    chart: Chart,
}

struct Agent {
    node: String,
    port: PodPort,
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

impl<'a> Agents<'a> {
    pub async fn find(cluster: &'a Cluster, access: &ClusterOptions) -> anyhow::Result<Self> {
        let (pods, mut found) = (path("api/v1", Some(&access.agent_namespace), "pods"), Vec::new());
        let mut metadata = ObjectMeta::default();
        let add = |pod: Pod| {
            found.push(Agent::of(&pod));
            metadata = pod.metadata;
        };
        let listed = cluster.for_each(&pods, &[("labelSelector", SELECTOR)], add).await;
        listed.context("cannot list the agents' pods")?;
        if found.is_empty() {
            bail!("{}", why_none(cluster, &access.agent_namespace).await);
        }
        // A node has two pods while one replaces the other.
        found.sort_by(|a, b| (&a.node, b.is_running).cmp(&(&b.node, a.is_running)));
        found.dedup_by(|a, b| a.node == b.node);
        let chart = Chart::of(&metadata);
        Ok(Self { cluster, found, concurrency: access.concurrency.into(), chart })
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
        let asking = stream::iter(&self.found)
            .map(|agent| async move { (agent, self.ask(agent, target).await) });
        let (mut answers, mut unanswered) = (asking.buffer_unordered(self.concurrency), Vec::new());
        while let Some((agent, answer)) = answers.next().await {
            match answer {
                Ok(answer) => take(&agent.node, answer),
                Err(error) => unanswered.push(Unanswered {
                    node: agent.node.clone(),
                    problem: format!("{error:#}"),
                    is_forbidden: Refusal::is_forbidden(&error),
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

    /// Only nodes that could run an agent count. Empty for a user who may not list nodes.
    pub async fn nodes_without_agent(&self) -> Vec<String> {
        let nodes = self.cluster.list("/api/v1/nodes", &[("labelSelector", CAPABLE_NODES)]).await;
        let names =
            nodes.unwrap_or_default().into_iter().filter_map(|node: Object| node.metadata.name);
        names
            .filter(|name| self.found.binary_search_by(|agent| agent.node.cmp(name)).is_err())
            .collect()
    }

    /// It has no namespaces for a user who may not list them.
    pub async fn labels(&self) -> Labels {
        let listed =
            self.cluster.list("/api/v1/namespaces", &[("labelSelector", label::KEY)]).await;
        let value =
            |Object { metadata }| Some((metadata.name?, metadata.labels?.remove(label::KEY)?));
        Labels {
            has_policy: self.found.iter().any(|agent| agent.has_policy),
            namespaces: listed.unwrap_or_default().into_iter().filter_map(value).collect(),
            chart: self.chart.clone(),
        }
    }

    async fn ask<T: DeserializeOwned>(&self, agent: &Agent, target: &str) -> anyhow::Result<T> {
        ensure!(agent.is_running, "its agent {} is not running", agent.port.pod);
        let body = self.cluster.get_from_pod(&agent.port, target).await.map_err(|error| {
            let with = |status, message: &str| Refusal { status, message: message.to_owned() }.into();
            match Refusal::status_of(&error) {
                Some(status @ Refusal::FORBIDDEN) => with(status, "you may not port-forward to its agent: that takes get and create on pods/portforward"),
                Some(status @ Refusal::NOT_FOUND) => with(status, "its agent has just gone"),
                _ => error,
            }
        })?;
        serde_json::from_slice(&body).context("its answer cannot be read")
    }
}

impl Agent {
    fn of(pod: &Pod) -> Self {
        let (spec, name) = (pod.spec.as_ref(), pod.metadata.name.clone().unwrap_or_default());
        let containers = spec.into_iter().flat_map(|spec| &spec.containers);
        let mut ports = containers.clone().flat_map(|container| container.ports.iter().flatten());
        let mut variables = containers.flat_map(|container| container.env.iter().flatten());
        let port = ports.find(|port| port.name.as_deref() == Some("metrics"));
        Self {
            node: spec.and_then(|spec| spec.node_name.clone()).unwrap_or_else(|| name.clone()),
            port: PodPort {
                namespace: pod.metadata.namespace.clone().unwrap_or_default(),
                pod: name,
                port: port
                    .and_then(|port| port.container_port.try_into().ok())
                    .unwrap_or(DEFAULT_PORT),
            },
            is_running: pod.status.as_ref().and_then(|status| status.phase.as_deref())
                == Some("Running"),
            has_policy: variables.any(|variable| variable.name == "CNI_DRAIN_GATE_INJECT"),
        }
    }
}

async fn why_none(cluster: &Cluster, namespace: &str) -> String {
    let sets = path("apis/apps/v1", Some(namespace), "daemonsets");
    let sets = cluster.list(&sets, &[("labelSelector", SELECTOR)]).await.unwrap_or_default();
    let Some(name) = sets.into_iter().find_map(|set: Object| set.metadata.name) else {
        return format!(
            "there is no agent in the namespace {namespace}: install the chart, or pass --agent-namespace"
        );
    };
    let failures =
        format!("involvedObject.kind=DaemonSet,involvedObject.name={name},reason=FailedCreate");
    let events = path("api/v1", Some(namespace), "events");
    let events = cluster.list(&events, &[("fieldSelector", &failures)]).await.unwrap_or_default();
    let newest = events.into_iter().max_by_key(|event: &Event| event.last_timestamp.clone());
    let cause = match newest.and_then(|event| event.message) {
        Some(message) if message.contains("PodSecurity") => "Pod Security refuses them: label the namespace pod-security.kubernetes.io/enforce=privileged, or install into kube-system".to_owned(),
        Some(message) => message,
        None => "check its nodeSelector, affinity and tolerations".to_owned(),
    };
    format!("the DaemonSet {namespace}/{name} has no pods: {cause}")
}
