//! Which of this node's pods are due for evacuation, so that nothing may wait for them any more.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use drain_core::store::{RecordDir, RunDir};
use k8s_openapi::{
    api::core::v1::{Node, Pod, Taint, Toleration},
    jiff::Timestamp,
};

use super::taints::{self, EvacuateAfter, Sightings};
use crate::{journal::metrics::Metrics, model::Input};

const SIGHTINGS_FILE: &str = "taints";

pub struct DuePods {
    after: EvacuateAfter,
    sightings: RecordDir<Sightings>,
    metrics: Arc<Metrics>,
    /// The pods that asked to be evacuated, by UID.
    candidates: HashMap<String, Vec<Toleration>>,
    taints: Vec<Taint>,
}

impl DuePods {
    pub fn new(after: EvacuateAfter, run_dir: &RunDir, metrics: Arc<Metrics>) -> Self {
        let (sightings, (candidates, taints)) = (run_dir.record_dir("cluster"), Default::default());
        Self { after, sightings, metrics, candidates, taints }
    }

    pub fn note_node(&mut self, node: &Node) {
        let stored = self.metrics.tolerate(self.sightings.get(SIGHTINGS_FILE)).flatten();
        let mut sightings = stored.clone().unwrap_or_default();
        self.taints = sightings.date(node, Timestamp::now());
        if stored.as_ref() != Some(&sightings) {
            self.metrics.tolerate(self.sightings.put(SIGHTINGS_FILE, &sightings));
        }
    }

    /// Says why the pod is due, if it is.
    pub fn note_pod(&mut self, uid: &str, pod: &Pod) -> Option<String> {
        self.candidates.remove(uid);
        self.candidates.insert(uid.to_owned(), taints::candidate(pod)?);
        self.reason(uid)
    }

    pub fn keep_only(&mut self, uids: &HashSet<String>) {
        self.candidates.retain(|uid, _| uids.contains(uid));
    }

    /// Whether time alone can make a pod due.
    pub fn is_tainted(&self) -> bool {
        !self.taints.is_empty()
    }

    pub fn inputs(&self) -> impl Iterator<Item = Input> {
        self.candidates
            .keys()
            .map(|uid| Input::PodDue { uid: uid.clone(), reason: self.reason(uid) })
    }

    fn reason(&self, uid: &str) -> Option<String> {
        let due = taints::due(&self.taints, self.candidates.get(uid)?, self.after)?;
        (due.at <= Timestamp::now()).then(|| format!("taint {}", due.taint))
    }
}
