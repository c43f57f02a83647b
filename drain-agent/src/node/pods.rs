//! What a cluster tells the node about its pods, and what the node asks of it. No type here is
//! Kubernetes's own.

use std::{collections::HashSet, net::IpAddr, path::PathBuf};

use drain_core::{
    attachment::InterfaceAddress,
    protocol::{Directive, Release},
    record::{Key, PodName, Sandbox},
    settings::Annotations,
    store::Shelf,
    time::Uptime,
};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{Node, Tracked, tolerate};

/// Kept in the run dir too, so that gates come back after a restart with the API server away.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pod {
    #[serde(flatten)]
    pub name: PodName,
    pub annotations: Annotations,
    /// Empty for a pod that has no netns of its own, or none any more.
    pub addresses: Vec<IpAddr>,
    pub is_terminating: bool,
    pub grace_seconds: u64,
    pub hooks: Vec<Hook>,
    /// What is wrong with the hooks as they are written.
    pub hook_problems: Vec<String>,
    /// Why nothing may wait for this pod any more.
    pub release: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    pub query: String,
    /// Set if the hook replaces kubelet's own.
    pub user_agent: Option<String>,
}

/// Something for the pod's owner to read.
pub struct Notice {
    pub pod: PodName,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

pub enum Errand {
    Notify(Notice),
    /// Fetch the pod afresh. The sender is dropped if the cluster cannot be asked.
    Refresh(PodName, oneshot::Sender<()>),
}

impl Pod {
    pub(super) fn directive(&self) -> Directive {
        Directive {
            annotations: Some(self.annotations.clone()),
            release: self.release.clone().map(|reason| Release { at: Uptime::default(), reason }),
            ..Directive::default()
        }
    }
}

impl Node {
    pub fn set_pod(&mut self, mut pod: Pod) {
        let old = self.pods.get(&pod.name.uid);
        // A watch can lag behind a direct read, and a deletion is never undone.
        pod.is_terminating |= old.is_some_and(|old| old.is_terminating);
        if old == Some(&pod) {
            return;
        }
        self.has_new_pods |= old.is_none_or(|old| old.addresses != pod.addresses);
        let keys = self.keys_where(|name| is_same_pod(name, &pod.name));
        self.pods.insert(pod.name.uid.clone(), pod);
        for key in keys {
            self.refresh_pod(&key);
            self.sync(&key);
        }
    }

    /// Takes every pod whose UID is `gone` as deleted.
    pub fn remove_pods(&mut self, gone: impl Fn(&str) -> bool) {
        self.pods.retain(|uid, _| !gone(uid));
        for key in self.keys_where(|name| gone(&name.uid)) {
            self.change_pod(&key, |pod| pod.is_terminating = true);
        }
    }

    /// Whether the pod exists, or has a sandbox that has outlived it.
    pub fn knows_pod(&self, uid: &str) -> bool {
        self.pods.contains_key(uid) || !self.keys_where(|name| name.uid == uid).is_empty()
    }

    pub fn set_release(&mut self, uid: &str, release: Option<String>) {
        if let Some(pod) = self.pods.get_mut(uid) {
            pod.release.clone_from(&release);
        }
        for key in self.keys_where(|name| name.uid == uid) {
            self.change_pod(&key, |pod| pod.release.clone_from(&release));
        }
    }

    pub fn notify(&self, notice: Notice) {
        if !notice.pod.uid.is_empty() {
            self.send_errand(Errand::Notify(notice));
        }
    }

    /// With no cluster, or one that is far behind, the errand is dropped.
    pub fn send_errand(&self, errand: Errand) {
        if let Some(errands) = &self.errands {
            let _ = errands.try_send(errand);
        }
    }

    pub(super) fn pod_named(&self, name: &PodName) -> Option<&Pod> {
        self.pods
            .get(&name.uid)
            .or_else(|| self.pods.values().find(|pod| is_same_pod(name, &pod.name)))
    }

    pub(super) fn pod_shelf(&self) -> Shelf<Pod> {
        self.run_dir.shelf("pods")
    }

    pub(super) fn stored_pod(&mut self, record: &Sandbox) -> Option<Pod> {
        self.read_or_discard(&self.pod_shelf(), &record.key.file_stem())
            .filter(|pod| is_same_pod(&record.name, &pod.name))
    }

    pub(super) fn refresh_pod(&mut self, key: &Key) {
        let Some(tracked) = self.sandboxes.get(key) else { return };
        let Some(pod) = self
            .pod_named(&tracked.record.name)
            .filter(|&pod| Some(pod) != tracked.pod.as_ref())
            .cloned()
        else {
            return;
        };
        if tracked.pod.is_none() {
            for problem in self.hook_warnings(&pod) {
                self.notify(Notice {
                    pod: pod.name.clone(),
                    is_warning: true,
                    reason: "GateMisconfigured",
                    message: problem,
                });
            }
        }
        tolerate(self.pod_shelf().put(&key.file_stem(), &pod));
        self.sandboxes.entry(key.clone()).and_modify(|tracked| tracked.pod = Some(pod));
    }

    /// If a pod has turned up with no sandbox, the netns paths that need no looking into.
    pub(super) fn search_for_older_pods(&mut self) -> Option<HashSet<PathBuf>> {
        let is_needed = std::mem::take(&mut self.has_new_pods)
            && self.caught_up().pods_without_sandbox().next().is_some();
        is_needed
            .then(|| self.sandboxes.values().map(|tracked| tracked.record.netns.clone()).collect())
    }

    /// Makes a record for a pod that is older than the install, if this netns has its address.
    /// The runtime's id is not known until DEL, so the pod's UID stands in.
    pub(super) fn adopt(
        &mut self,
        netns: PathBuf,
        netns_cookie: u64,
        addresses: &[InterfaceAddress],
    ) {
        let found = self.caught_up().pods_without_sandbox().find_map(|pod| {
            let address = addresses
                .iter()
                .find(|address| address.is_up && pod.addresses.contains(&address.ip))?;
            Some((pod.name.clone(), address.ifname.clone()))
        });
        let Some((name, ifname)) = found else { return };
        if self.counted.contains_key(&netns_cookie) || self.has_drained(netns_cookie, &ifname) {
            return;
        }
        let record = Sandbox {
            key: Key { id: name.uid.clone(), ifname },
            name,
            netns,
            netns_cookie,
            ..Sandbox::default()
        };
        if self.track(record.clone()).is_ok() {
            tolerate(self.run_dir.sandboxes().put(&record.key.file_stem(), &record));
        }
    }

    /// Gives an adopted sandbox the id by which the runtime calls it.
    pub(super) fn rename_adopted(&mut self, record: &Sandbox) {
        let adopted = Key { id: record.name.uid.clone(), ifname: record.key.ifname.clone() };
        if adopted != record.key
            && self
                .sandboxes
                .get(&adopted)
                .is_some_and(|tracked| tracked.record.netns_cookie == record.netns_cookie)
            && let Some(mut tracked) = self.sandboxes.remove(&adopted)
        {
            self.run_dir.sandboxes().remove(&adopted.file_stem());
            self.pod_shelf().remove(&adopted.file_stem());
            tracked.record = record.clone();
            self.sandboxes.insert(record.key.clone(), tracked);
        }
    }

    fn change_pod(&mut self, key: &Key, change: impl FnOnce(&mut Pod)) {
        let shelf = self.pod_shelf();
        let Some(pod) = self.sandboxes.get_mut(key).and_then(|tracked| tracked.pod.as_mut()) else {
            return;
        };
        let before = pod.clone();
        change(pod);
        if *pod != before {
            tolerate(shelf.put(&key.file_stem(), pod));
            self.sync(key);
        }
    }

    fn pods_without_sandbox(&self) -> impl Iterator<Item = &Pod> {
        let has_sandbox = |pod: &Pod| {
            self.sandboxes.values().any(|tracked| is_same_pod(&tracked.record.name, &pod.name))
        };
        self.pods.values().filter(move |pod| !pod.addresses.is_empty() && !has_sandbox(pod))
    }

    fn keys_where(&self, wanted: impl Fn(&PodName) -> bool) -> Vec<Key> {
        let is_wanted = |tracked: &Tracked| {
            wanted(tracked.pod.as_ref().map_or(&tracked.record.name, |pod| &pod.name))
        };
        self.sandboxes
            .iter()
            .filter(|(_, tracked)| is_wanted(tracked))
            .map(|(key, _)| key.clone())
            .collect()
    }
}

/// Not every runtime passes the UID.
fn is_same_pod(from_runtime: &PodName, from_cluster: &PodName) -> bool {
    if from_runtime.uid.is_empty() {
        (&from_runtime.namespace, &from_runtime.pod) == (&from_cluster.namespace, &from_cluster.pod)
    } else {
        from_runtime.uid == from_cluster.uid
    }
}
