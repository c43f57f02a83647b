//! The one copy of each pod's facts, and which netns each belongs to.

use std::collections::{BTreeMap, HashMap, HashSet};

use drain_api::record::PodName;

use super::{Cookie, Effect, Model, Pod};

#[derive(Debug)]
struct Known {
    pod: Pod,
    /// If not, it is kept only for a sandbox that has outlived its API object.
    is_listed: bool,
}

/// By UID.
#[derive(Debug, Default)]
pub struct Pods(BTreeMap<String, Known>);

impl Pods {
    pub fn get(&self, uid: &Option<String>) -> Option<&Pod> {
        Some(&self.0.get(uid.as_ref()?)?.pod)
    }

    /// The pod that the runtime means by this name.
    pub fn find(&self, from_runtime: &PodName) -> Option<&Pod> {
        if !from_runtime.uid.is_empty() {
            return Some(&self.0.get(&from_runtime.uid)?.pod);
        }
        self.listed().find(|pod| is_same_pod(from_runtime, &pod.name))
    }

    pub fn uids(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    fn listed(&self) -> impl Iterator<Item = &Pod> {
        self.0.values().filter(|known| known.is_listed).map(|known| &known.pod)
    }
}

impl Model {
    pub(super) fn see_pod(&mut self, mut pod: Pod) {
        let uid = pod.name.uid.clone();
        let old = self.pods.0.get(&uid).map(|known| &known.pod);
        // A list can be older than what we have seen, and a deletion is never undone.
        pod.is_terminating |= !pod.is_static && old.is_some_and(|old| old.is_terminating);
        pod.last_hook = pod.last_hook.or(old.and_then(|old| old.last_hook.clone()));
        pod.namespace_label = match &self.namespace_labels {
            Some(labels) => labels.get(&pod.name.namespace).cloned(),
            None => pod.namespace_label.or(old.and_then(|old| old.namespace_label.clone())),
        };
        pod.deleted_at_ms = old.and_then(|old| old.deleted_at_ms).or(pod.deleted_at_ms);
        if pod.was_killed.is_some() && old.is_none_or(|old| old.was_killed.is_none()) {
            let (uid, was_killed) = (uid.clone(), pod.was_killed);
            self.changes.effects.push(Effect::PodEnded { uid, was_killed, is_gone: false });
        }
        // Its containers stop after their hooks.
        if let Some(old) = old.filter(|old| old.is_terminating) {
            pod.expects_hook = old.expects_hook && pod.grace_seconds > 0;
        }
        let mut is_news = old != Some(&pod);
        for cookie in self.by_pod_name.get(&name_of(&pod.name)).into_iter().flatten() {
            let netns = self.netns.get_mut(cookie).filter(|netns| netns.pod.is_none());
            if let Some(netns) = netns.filter(|netns| is_same_pod(&netns.name, &pod.name)) {
                (netns.pod, is_news) = (Some(uid.clone()), true);
            }
        }
        self.pods.0.insert(uid.clone(), Known { pod, is_listed: true });
        if is_news {
            self.publish_pod(&uid);
        }
    }

    /// Only a deletion that was seen means that the pod is terminating. Absence from a list does not.
    pub(super) fn lose_pod(&mut self, uid: &str, was_deleted: bool) {
        if was_deleted {
            self.emit(Effect::PodEnded { uid: uid.to_owned(), was_killed: None, is_gone: true });
        }
        self.change_pod(uid, |pod| pod.is_terminating |= was_deleted && !pod.is_static);
        self.pods.0.entry(uid.to_owned()).and_modify(|known| known.is_listed = false);
        self.forget_pod_if_unused(uid);
    }

    pub(super) fn label_namespaces(&mut self, labels: HashMap<String, String>) {
        for uid in Vec::from_iter(self.pods.uids().cloned()) {
            self.change_pod(&uid, |pod| {
                pod.namespace_label = labels.get(&pod.name.namespace).cloned()
            });
        }
        self.namespace_labels = Some(labels);
    }

    pub(super) fn keep_listed(&mut self, listed: &HashSet<String>) {
        let missing = self.pods.uids().filter(|uid| !listed.contains(*uid)).cloned();
        Vec::from_iter(missing).iter().for_each(|uid| self.lose_pod(uid, false));
    }

    pub(super) fn change_pod(&mut self, uid: &str, change: impl FnOnce(&mut Pod)) {
        let Some(Known { pod, .. }) = self.pods.0.get_mut(uid) else { return };
        let before = pod.clone();
        change(pod);
        if *pod != before {
            self.publish_pod(uid);
        }
    }

    pub(super) fn forget_pod_if_unused(&mut self, uid: &str) {
        let is_unused =
            |known: &Known| !known.is_listed && self.netns_of(&known.pod).next().is_none();
        if self.pods.0.get(uid).is_some_and(is_unused) {
            self.pods.0.remove(uid);
        }
    }

    /// The pods that have an address, but no netns that the model knows of.
    pub fn pods_without_sandbox(&self) -> impl Iterator<Item = &Pod> {
        let has_address = self.pods.listed().filter(|pod| !pod.addresses.is_empty());
        has_address.filter(|pod| self.netns_of(pod).next().is_none())
    }

    fn publish_pod(&mut self, uid: &str) {
        let Some(Known { pod, .. }) = self.pods.0.get(uid) else { return };
        for cookie in Vec::from_iter(self.netns_of(pod)) {
            self.changes.netns.insert(cookie);
            let attachments = self.netns[&cookie].attachments.values();
            let saves = attachments
                .map(|known| Effect::SavePod(known.record.key.clone(), pod.clone().into()));
            self.changes.effects.extend(saves);
        }
    }

    fn netns_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = Cookie> + 'a {
        let named = self.by_pod_name.get(&name_of(&pod.name)).into_iter().flatten().copied();
        named.filter(|cookie| self.netns[cookie].pod.as_ref() == Some(&pod.name.uid))
    }
}

pub fn name_of(name: &PodName) -> (String, String) {
    (name.namespace.clone(), name.pod.clone())
}

fn is_same_pod(from_runtime: &PodName, from_cluster: &PodName) -> bool {
    if from_runtime.uid.is_empty() {
        (&from_runtime.namespace, &from_runtime.pod) == (&from_cluster.namespace, &from_cluster.pod)
    } else {
        from_runtime.uid == from_cluster.uid
    }
}
