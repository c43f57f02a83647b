//! Keeps the node told of its pods, and runs its errands.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use drain_core::{protocol::Fault, record::PodName, store::RunDir};
use futures_util::{StreamExt, stream};
use k8s_openapi::{
    api::core::v1::{Node as NodeObject, Pod as PodObject, Taint, Toleration},
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    runtime::watcher::{Config, Event},
};
use tokio::{sync::mpsc, task::JoinSet, time};

use super::{
    events::Recorder,
    follow, pod,
    taints::{self, Sightings},
};
use crate::{
    cli::Cluster,
    metrics::METRICS,
    node::{Errand, Notice, Shared, tolerate},
};

const SIGHTINGS_FILE: &str = "taints";

struct Follower {
    node: Shared,
    run_dir: RunDir,
    options: Cluster,
    recorder: Recorder,
    /// The UIDs that a relist has shown so far.
    listed: HashSet<String>,
    /// The pods whose owners know that a hook of theirs cannot work.
    warned: HashSet<String>,
    /// The pods that asked to be evacuated, by UID.
    candidates: HashMap<String, Vec<Toleration>>,
    taints: Vec<Taint>,
}

pub async fn follow_node(
    client: Client,
    name: String,
    options: Cluster,
    node: Shared,
    run_dir: RunDir,
    mut errands: mpsc::Receiver<Errand>,
) {
    let failed = |error| {
        METRICS.fault(Fault::Api, format_args!("holds go on without the API server: {error}"))
    };
    // Every node lists at once after an outage, so the API server's cache must do.
    let only = |field| Config::default().fields(&format!("{field}={name}")).any_semantic();
    let mut pods = follow(Api::<PodObject>::all(client.clone()), only("spec.nodeName"), failed);
    let mut nodes = match options.evacuate_after {
        Some(_) => follow(Api::<NodeObject>::all(client.clone()), only("metadata.name"), failed)
            .left_stream(),
        None => stream::pending().right_stream(),
    };
    let recorder = Recorder::new(client.clone(), Some(name));
    let (listed, warned, candidates, taints) = Default::default();
    let mut follower =
        Follower { node, run_dir, options, recorder, listed, warned, candidates, taints };
    let mut refreshes = JoinSet::new();
    let mut tick = time::interval(Duration::from_millis(250));
    tick.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(event) = pods.next() => follower.on_pod(event),
            Some(event) = nodes.next() => follower.on_node(event),
            _ = tick.tick(), if !follower.taints.is_empty() => follower.publish_candidates(),
            Some(errand) = errands.recv() => match errand {
                Errand::Notify(notice) => follower.recorder.record(notice),
                Errand::Refresh(name, done) => {
                    let api = Api::<PodObject>::namespaced(client.clone(), &name.namespace);
                    refreshes.spawn(async move { (api.get_opt(&name.pod).await, name, done) });
                }
            },
            Some(Ok((result, name, done))) = refreshes.join_next() => {
                if let Ok(object) = result {
                    follower.on_refresh(&name, object);
                    let _ = done.send(());
                }
            }
        }
    }
}

impl Follower {
    fn on_pod(&mut self, event: Event<PodObject>) {
        match event {
            Event::Init => self.listed.clear(),
            Event::InitApply(object) => {
                self.listed.insert(pod::name(&object).uid);
                self.apply(&object);
            }
            Event::InitDone => {
                let listed = std::mem::take(&mut self.listed);
                self.remove(|uid| !listed.contains(uid));
            }
            Event::Apply(object) => self.apply(&object),
            Event::Delete(object) => {
                let gone = pod::name(&object).uid;
                self.remove(|uid| uid == gone);
            }
        }
    }

    fn on_refresh(&mut self, name: &PodName, object: Option<PodObject>) {
        match object.filter(|object| pod::name(object).uid == name.uid) {
            Some(object) => self.apply(&object),
            None => self.remove(|uid| uid == name.uid),
        }
    }

    fn on_node(&mut self, event: Event<NodeObject>) {
        let (Event::Apply(object) | Event::InitApply(object)) = event else { return };
        let shelf = self.run_dir.shelf::<Sightings>("cluster");
        let stored = tolerate(shelf.get(SIGHTINGS_FILE)).flatten();
        let mut sightings = stored.clone().unwrap_or_default();
        self.taints = sightings.date(&object, Timestamp::now());
        if stored.as_ref() != Some(&sightings) {
            tolerate(shelf.put(SIGHTINGS_FILE, &sightings));
        }
        self.publish_candidates();
    }

    fn apply(&mut self, object: &PodObject) {
        let mut pod = pod::read(object, self.options.gate_port);
        if !pod.hook_problems.is_empty() && self.warned.insert(pod.name.uid.clone()) {
            let message = pod.hook_problems.join("; ");
            self.recorder.record(Notice {
                pod: pod.name.clone(),
                is_warning: true,
                reason: "GateMisconfigured",
                message,
            });
        }
        match taints::candidate(object).filter(|_| self.options.evacuate_after.is_some()) {
            Some(tolerations) => {
                pod.release = self.release(&tolerations);
                self.candidates.insert(pod.name.uid.clone(), tolerations);
            }
            None => drop(self.candidates.remove(&pod.name.uid)),
        }
        self.node.lock().set_pod(pod);
    }

    fn remove(&mut self, gone: impl Fn(&str) -> bool) {
        self.warned.retain(|uid| !gone(uid));
        let mut node = self.node.lock();
        node.remove_pods(&gone);
        // A force-deleted pod can still be held, and so can still become due.
        self.candidates.retain(|uid, _| node.knows_pod(uid));
    }

    fn publish_candidates(&self) {
        for (uid, tolerations) in &self.candidates {
            self.node.lock().set_release(uid, self.release(tolerations));
        }
    }

    fn release(&self, tolerations: &[Toleration]) -> Option<String> {
        let due = taints::due(&self.taints, tolerations, self.options.evacuate_after?)?;
        (due.at <= Timestamp::now()).then(|| format!("taint {}", due.taint))
    }
}
