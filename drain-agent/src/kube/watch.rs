//! Keeps the node told of its pods, and answers the gates' questions about them.

use std::{collections::HashSet, sync::Arc, time::Duration};

use drain_api::time::Uptime;
use drain_core::protocol::Fault;
use drain_pod::{label::LabelRules, parameters::Parameters};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node as NodeObject, Pod as PodObject};
use kube::{Api, Client, runtime::watcher::Event};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time,
};

use super::{
    access::ApiAccess,
    due::DuePods,
    follow::{self, Update},
    pod,
};
use crate::{
    gate::DeletionCheck,
    journal::{Notice, metrics::Metrics},
    model::Input,
    node::{Handle, Message},
};

/// How long readiness waits for the API server's first answer, before it takes it to be away.
const FIRST_ANSWER: Duration = Duration::from_secs(3);

/// The gate has stopped waiting for the answer by then.
const CHECK_PATIENCE: Duration = Duration::from_secs(10);

/// Each takes a connection of its own, with its buffers.
const CHECKS_AT_ONCE: usize = 16;

pub struct PodWatch {
    pub client: Client,
    pub node_name: String,
    pub rules: LabelRules,
    pub gate_defaults: Parameters,
    /// `None` unless pods are evacuated.
    pub due: Option<DuePods>,
    pub node: Handle,
    pub metrics: Arc<Metrics>,
    pub notices: mpsc::Sender<Notice>,
    pub readiness: watch::Sender<Result<(), String>>,
}

struct Follower {
    config: PodWatch,
    access: ApiAccess,
    /// The UIDs that a relist has shown so far.
    listed: HashSet<String>,
    /// The pods whose owners know that a hook of theirs has a mistake.
    warned: HashSet<String>,
}

impl PodWatch {
    /// Never returns.
    pub async fn run(self, mut checks: mpsc::Receiver<DeletionCheck>) {
        let (client, name) = (self.client.clone(), &self.node_name);
        let mut pods = follow::updates(
            Api::<PodObject>::all(client.clone()),
            follow::only("spec.nodeName", name),
        );
        let mut nodes = match self.due {
            Some(_) => {
                let api = Api::<NodeObject>::all(client.clone());
                let metrics = self.metrics.clone();
                let failed = move |problem| report(&metrics, problem);
                follow::events(api, follow::only("metadata.name", name), failed).left_stream()
            }
            None => stream::pending().right_stream(),
        };
        let (access, listed, warned) = Default::default();
        let mut follower = Follower { config: self, access, listed, warned };
        let mut answers = JoinSet::new();
        let mut tick = time::interval(Duration::from_millis(250));
        tick.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        let mut first_answer = stream::once(time::sleep(FIRST_ANSWER)).boxed();
        loop {
            tokio::select! {
                Some(update) = pods.next() => follower.on_pods(update).await,
                Some(event) = nodes.next() => follower.on_node(event),
                Some(()) = first_answer.next() => follower.publish_readiness(),
                _ = tick.tick(), if follower.config.due.as_ref().is_some_and(DuePods::is_tainted) => follower.publish_due(),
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
        self.config.node.ask(Message::Settle).await;
        let _ = check.reply.send(());
    }

    fn on_node(&mut self, event: Event<NodeObject>) {
        let (Event::Apply(object) | Event::InitApply(object)) = event else { return };
        self.config.due.iter_mut().for_each(|due| due.note_node(&object));
        self.publish_due();
    }

    fn apply(&mut self, object: &PodObject) {
        let mut pod = pod::read(object, &self.config.rules, &self.config.gate_defaults);
        let problems = pod.problems();
        if !problems.is_empty() && self.warned.insert(pod.name.uid.clone()) {
            let _ =
                self.config.notices.try_send(Notice::BadHooks { pod: pod.name.clone(), problems });
        }
        pod.release = self.config.due.as_mut().and_then(|due| due.note_pod(&pod.name.uid, object));
        self.config.node.send(Input::PodSeen(pod.into()));
    }

    async fn remove(&mut self, removal: Input) {
        self.config.node.send(removal);
        if self.warned.is_empty() && self.config.due.is_none() {
            return;
        }
        // A force-deleted pod can still be held, and so can still become due.
        let known = self.config.node.ask(Message::PodUids).await;
        self.warned.retain(|uid| known.contains(uid));
        self.config.due.iter_mut().for_each(|due| due.keep_only(&known));
    }

    fn publish_readiness(&self) {
        self.config.readiness.send_modify(|readiness| *readiness = self.access.readiness());
    }

    fn publish_due(&self) {
        for input in self.config.due.iter().flat_map(DuePods::inputs) {
            self.config.node.send(input);
        }
    }
}

fn report(metrics: &Metrics, problem: String) {
    metrics.fault(Fault::Api, format_args!("holds go on without the API server: {problem}"));
}
