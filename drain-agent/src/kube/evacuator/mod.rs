//! Force-deletes labelled pods that are due and not Ready. An unreachable node cannot do that
//! for itself, and the agents must not have the right to, so this runs as its own Deployment.

mod health;
mod memory;
mod mirror;

use std::{collections::HashSet, sync::Arc, time::Duration};

use drain_api::record::PodName;
use futures_util::StreamExt;
use k8s_openapi::{
    api::core::v1::{Node, Pod, Taint, Toleration},
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Preconditions},
    runtime::watcher::Config,
};
use tokio::time;
use tracing::{info, warn};

pub use self::health::Health;
use self::{memory::Memory, mirror::Mirror};
use super::{
    EvacuateAfter, ObjectName,
    events::Recorder,
    follow, pod,
    rate::Rate,
    refusal,
    taints::{self, Due, Sightings},
    wording::{PodEvent, Reason},
};

const TICK: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(10);
const BURST: u32 = 5;

pub struct Options {
    pub after: EvacuateAfter,
    /// The ConfigMap in which to remember when each taint was first seen.
    pub state: Option<ObjectName>,
    pub deletions_per_minute: u32,
    pub dry_run: bool,
}

/// A labelled pod that is on a node and not Ready.
#[derive(Clone)]
struct Stranded {
    name: PodName,
    node: String,
    tolerations: Vec<Toleration>,
    resource_version: Option<String>,
}

impl Stranded {
    fn of(object: &Pod) -> Option<Self> {
        let mut conditions = object.status.iter().flat_map(|status| &status.conditions).flatten();
        if conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True") {
            return None;
        }
        let node = object.spec.as_ref()?.node_name.clone()?;
        Some(Self {
            name: pod::name(object),
            node,
            tolerations: taints::candidate(object)?,
            resource_version: object.resource_version(),
        })
    }
}

struct Evacuator {
    client: Client,
    options: Options,
    health: Arc<Health>,
    recorder: Recorder,
    rate: Rate,
    tainted: Mirror<Vec<Taint>>,
    stranded: Mirror<Stranded>,
    sightings: Sightings,
    memory: Option<Memory>,
    /// UIDs that are dealt with. A finalizer or a dry run keeps such a pod in the watch.
    done: HashSet<String>,
}

pub async fn run(client: Client, options: Options, health: Arc<Health>) -> anyhow::Result<()> {
    let failed = |error| warn!("cannot watch the API server: {error}");
    let mut nodes = follow::events(Api::<Node>::all(client.clone()), Config::default(), failed);
    let mut pods = follow::events(
        Api::<Pod>::all(client.clone()),
        Config::default().labels(taints::LABEL),
        failed,
    );
    let memory = match options.state.clone() {
        Some(name) => Some(Memory::load(client.clone(), name).await?),
        None => None,
    };
    let mut evacuator = Evacuator {
        recorder: Recorder::new(client.clone(), None),
        rate: Rate::new(
            Duration::from_secs(60) / options.deletions_per_minute,
            BURST.min(options.deletions_per_minute),
        ),
        tainted: Mirror::new(),
        stranded: Mirror::new(),
        sightings: memory.as_ref().map(|memory| memory.saved.clone()).unwrap_or_default(),
        done: HashSet::new(),
        memory,
        client,
        options,
        health,
    };
    let mut tick = time::interval(TICK);
    tick.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(event) = nodes.next() => evacuator.tainted.apply(event, Node::name_any, |node| {
                Some(evacuator.sightings.date(node, Timestamp::now())).filter(|taints| !taints.is_empty())
            }),
            Some(event) = pods.next() => evacuator.stranded.apply(event, |object| pod::name(object).uid, Stranded::of),
            _ = tick.tick() => {
                if time::timeout(PATIENCE, evacuator.pass()).await.is_err() {
                    warn!("the API server does not answer");
                }
            }
        }
    }
}

impl Evacuator {
    async fn pass(&mut self) {
        if !self.tainted.is_current() || !self.stranded.is_current() {
            return;
        }
        self.health.set_ready();
        self.sightings.retain_nodes(|node| self.tainted.items.contains_key(node));
        if let Some(memory) = &mut self.memory {
            memory.save(&self.sightings).await;
        }
        self.done.retain(|uid| self.stranded.items.contains_key(uid));

        let is_due = |pod: &&Stranded| {
            let taints = self.tainted.items.get(&pod.node);
            !self.done.contains(&pod.name.uid)
                && taints.is_some_and(|taints| self.due(taints, pod).is_some())
        };
        let mut due: Vec<_> = self.stranded.items.values().filter(is_due).cloned().collect();
        // One pod that cannot be deleted must not use up every token.
        let turn = Timestamp::now().as_millisecond() as usize % due.len().max(1);
        due.rotate_left(turn);
        for pod in due {
            if !self.rate.take() {
                break;
            }
            match self.evacuate(&pod).await {
                Ok(()) => {}
                // The pod has gone or changed, and the watch will say how.
                Err(error) if matches!(refusal(&error), Some(404 | 409)) => {}
                Err(error) => {
                    warn!(pod = %pod.name, "cannot delete: {error}");
                    self.health.count("failed", 1);
                }
            }
        }
    }

    fn due(&self, taints: &[Taint], pod: &Stranded) -> Option<Due> {
        taints::due(taints, &pod.tolerations, self.options.after)
            .filter(|due| due.at <= Timestamp::now())
    }

    async fn evacuate(&mut self, pod: &Stranded) -> kube::Result<()> {
        // The watch may lag behind a taint's removal. A node that is gone is PodGC's business.
        let node = Api::<Node>::all(self.client.clone()).get(&pod.node).await?;
        let taints = self.sightings.date(&node, Timestamp::now());
        let Some(due) = self.due(&taints, pod) else { return Ok(()) };

        let is_dry_run = self.options.dry_run;
        if !is_dry_run {
            // The version makes the delete fail if the pod has turned Ready since we saw it.
            let preconditions = Preconditions {
                uid: Some(pod.name.uid.clone()),
                resource_version: pod.resource_version.clone(),
            };
            let params = DeleteParams::default().grace_period(0).preconditions(preconditions);
            Api::<Pod>::namespaced(self.client.clone(), &pod.name.namespace)
                .delete(&pod.name.pod, &params)
                .await?;
        }
        let (result, reason, verb) = match is_dry_run {
            true => ("dry-run", Reason::EvacuationDryRun, "would be force-deleted"),
            false => ("deleted", Reason::Evacuated, "force-deleted"),
        };
        let message =
            format!("{verb}: not Ready on node {}, which has taint {}", pod.node, due.taint);
        info!(pod = %pod.name, "{message}");
        self.health.count(result, 1);
        self.done.insert(pod.name.uid.clone());
        tokio::spawn(self.recorder.send(PodEvent::warning(pod.name.clone(), reason, message)));
        Ok(())
    }
}
