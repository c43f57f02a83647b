//! Keeps the node told of its pods, and answers the gates' questions about them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use drain_core::{hook::Parameters, protocol::Fault, store::RunDir, time::Uptime};
use futures_util::{StreamExt, stream};
use k8s_openapi::{
    api::core::v1::{Node as NodeObject, Pod as PodObject, Taint, Toleration},
    jiff::Timestamp,
};
use kube::{Api, Client, runtime::watcher::Event};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time,
};

use super::{
    EvacuateAfter,
    access::Access,
    follow::{self, Update},
    pod,
    taints::{self, Sightings},
};
use crate::{
    gate::DeletionCheck,
    journal::{Notice, metrics::Metrics},
    model::Input,
    node::Handle,
};

const SIGHTINGS_FILE: &str = "taints";

/// How long readiness waits for the API server's first answer, before it takes it to be away.
const FIRST_ANSWER: Duration = Duration::from_secs(3);

/// The gate has stopped waiting for the answer by then.
const CHECK_PATIENCE: Duration = Duration::from_secs(10);

/// Each takes a connection of its own, with its buffers.
const CHECKS_AT_ONCE: usize = 16;

pub struct PodWatch {
    pub client: Client,
    pub node_name: String,
    pub gate_port: u16,
    pub gate_defaults: Parameters,
    pub evacuate_after: Option<EvacuateAfter>,
    pub node: Handle,
    pub run_dir: RunDir,
    pub metrics: Arc<Metrics>,
    pub notices: mpsc::Sender<Notice>,
    pub readiness: watch::Sender<Result<(), String>>,
}

struct Follower {
    config: PodWatch,
    access: Access,
    /// The UIDs that a relist has shown so far.
    listed: HashSet<String>,
    /// The pods whose owners know that a hook of theirs has a mistake.
    warned: HashSet<String>,
    /// The pods that asked to be evacuated, by UID.
    candidates: HashMap<String, Vec<Toleration>>,
    taints: Vec<Taint>,
}

impl PodWatch {
    /// Never returns.
    pub async fn run(self, mut checks: mpsc::Receiver<DeletionCheck>) {
        let (client, name) = (self.client.clone(), &self.node_name);
        let mut pods = follow::updates(
            Api::<PodObject>::all(client.clone()),
            follow::only("spec.nodeName", name),
        );
        let mut nodes = match self.evacuate_after {
            Some(_) => {
                let api = Api::<NodeObject>::all(client.clone());
                let metrics = self.metrics.clone();
                let failed = move |problem| report(&metrics, problem);
                follow::events(api, follow::only("metadata.name", name), failed).left_stream()
            }
            None => stream::pending().right_stream(),
        };
        let (access, listed, warned, candidates, taints) = Default::default();
        let mut follower = Follower { config: self, access, listed, warned, candidates, taints };
        let mut answers = JoinSet::new();
        let mut tick = time::interval(Duration::from_millis(250));
        tick.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        let mut first_answer = stream::once(time::sleep(FIRST_ANSWER)).boxed();
        loop {
            tokio::select! {
                Some(update) = pods.next() => follower.on_pods(update).await,
                Some(event) = nodes.next() => follower.on_node(event),
                Some(()) = first_answer.next() => follower.publish_readiness(),
                _ = tick.tick(), if !follower.taints.is_empty() => follower.publish_candidates(),
                Some(check) = checks.recv(), if answers.len() < CHECKS_AT_ONCE => {
                    let api = Api::<PodObject>::namespaced(client.clone(), &check.pod.namespace);
                    let get = async move { (api.get_opt(&check.pod.pod).await, check) };
                    answers.spawn(time::timeout(CHECK_PATIENCE, get));
                }
                Some(answer) = answers.join_next() => {
                    if let Ok(Ok((Ok(object), check))) = answer {
                        follower.on_checked(check, object).await;
                    }
                }
            }
        }
    }
}

impl Follower {
    async fn on_pods(&mut self, update: Update<PodObject>) {
        match update {
            Update::Event(Event::Init) => return self.listed.clear(),
            Update::Event(Event::InitApply(object)) => {
                self.listed.insert(pod::name(&object).uid);
                return self.apply(&object);
            }
            Update::Event(Event::InitDone) => {
                let uids = std::mem::take(&mut self.listed);
                self.remove(Input::PodsListed { uids }).await;
            }
            Update::Event(Event::Apply(object)) => self.apply(&object),
            Update::Event(Event::Delete(object)) => {
                self.remove(Input::PodDeleted { uid: pod::name(&object).uid }).await;
            }
            Update::Recovered => {}
            Update::Failed(failure) => {
                self.access.note_failure(&failure, Uptime::now());
                report(&self.config.metrics, failure.message);
                return self.publish_readiness();
            }
        }
        self.access.note_success();
        self.publish_readiness();
    }

    async fn on_checked(&mut self, check: DeletionCheck, object: Option<PodObject>) {
        let uid = check.pod.uid;
        match object.filter(|object| pod::name(object).uid == uid) {
            Some(object) => self.apply(&object),
            None => self.remove(Input::PodDeleted { uid }).await,
        }
        self.config.node.settle().await;
        let _ = check.reply.send(());
    }

    fn on_node(&mut self, event: Event<NodeObject>) {
        let (Event::Apply(object) | Event::InitApply(object)) = event else { return };
        let records = self.config.run_dir.record_dir::<Sightings>("cluster");
        let stored = self.config.metrics.tolerate(records.get(SIGHTINGS_FILE)).flatten();
        let mut sightings = stored.clone().unwrap_or_default();
        self.taints = sightings.date(&object, Timestamp::now());
        if stored.as_ref() != Some(&sightings) {
            self.config.metrics.tolerate(records.put(SIGHTINGS_FILE, &sightings));
        }
        self.publish_candidates();
    }

    fn apply(&mut self, object: &PodObject) {
        let mut pod = pod::read(object, self.config.gate_port, &self.config.gate_defaults);
        let problems = pod.problems();
        if !problems.is_empty() && self.warned.insert(pod.name.uid.clone()) {
            let _ =
                self.config.notices.try_send(Notice::BadHooks { pod: pod.name.clone(), problems });
        }
        match taints::candidate(object).filter(|_| self.config.evacuate_after.is_some()) {
            Some(tolerations) => {
                pod.release = self.release(&tolerations);
                self.candidates.insert(pod.name.uid.clone(), tolerations);
            }
            None => drop(self.candidates.remove(&pod.name.uid)),
        }
        self.config.node.send(Input::PodSeen(pod));
    }

    async fn remove(&mut self, removal: Input) {
        self.config.node.send(removal);
        if self.warned.is_empty() && self.candidates.is_empty() {
            return;
        }
        // A force-deleted pod can still be held, and so can still become due.
        let known = self.config.node.pod_uids().await;
        self.warned.retain(|uid| known.contains(uid));
        self.candidates.retain(|uid, _| known.contains(uid));
    }

    fn publish_readiness(&self) {
        self.config.readiness.send_modify(|readiness| *readiness = self.access.readiness());
    }

    fn publish_candidates(&self) {
        for (uid, tolerations) in &self.candidates {
            self.config
                .node
                .send(Input::PodDue { uid: uid.clone(), reason: self.release(tolerations) });
        }
    }

    fn release(&self, tolerations: &[Toleration]) -> Option<String> {
        let due = taints::due(&self.taints, tolerations, self.config.evacuate_after?)?;
        (due.at <= Timestamp::now()).then(|| format!("taint {}", due.taint))
    }
}

fn report(metrics: &Metrics, problem: String) {
    metrics.fault(Fault::Api, format_args!("holds go on without the API server: {problem}"));
}
