//! What the agent knows of its node, and what should be true of each netns. Pure.
//!
//! [`Model::apply`] takes one [`Input`] and says what changed. [`Model::plan`] derives everything
//! else from the facts, so no flag can outlive its cause. `node/` makes the plan true.

mod attachments;
mod cost;
mod cuts;
mod ended;
mod hooks;
mod input;
mod netns;
mod parts;
mod plan;
mod pod;
mod pods;
mod views;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use drain_api::{
    record::{Key, Outcome},
    settings::Entry,
    time::Uptime,
};
use drain_pod::parameters::Parameters;

pub use self::{
    cost::note_failures,
    cuts::seconds_before_hold,
    input::{Changes, Effect, HoldId, HookId, Input, Target},
    parts::Part,
    plan::Plan,
    pod::{LastHook, Pod},
};
use self::{ended::Ended, netns::Netns, pods::Pods};

/// The kernel's number for a netns. Unlike a path or an inode number, it is never used again.
pub type Cookie = u64;

/// What is fixed for as long as the agent runs.
#[derive(Debug, Default)]
pub struct Setup {
    /// The plugin's keys, if the agent was given them. They are newer than those in a record.
    pub entry: Option<Entry>,
    pub gate_defaults: Parameters,
    pub gate_port: u16,
    /// The runtime classes whose pods are ordinary containers.
    pub runtime_classes: Vec<String>,
    /// Their pods get the filters with no gate.
    pub follow_namespaces: Vec<String>,
    /// What the kernel has loaded.
    pub has_shield: bool,
    pub has_filters: bool,
}

#[derive(Debug, Default)]
pub struct Model {
    setup: Setup,
    netns: BTreeMap<Cookie, Netns>,
    by_attachment: HashMap<Key, Cookie>,
    /// By the namespace and name that the runtime gave. Not every runtime gives the UID.
    by_pod_name: HashMap<(String, String), BTreeSet<Cookie>>,
    pods: Pods,
    /// `None` until the cluster has said.
    namespace_labels: Option<HashMap<String, String>>,
    ended: Ended,
    /// What the input that is being applied has changed so far.
    changes: Changes,
}

impl Model {
    pub fn new(setup: Setup) -> Self {
        Self { setup, ..Self::default() }
    }

    pub fn apply(&mut self, input: Input, now: Uptime) -> Changes {
        match input {
            Input::Recalled(drain) => {
                self.ended.note(&drain, drain.outcome != Outcome::Unknown, now)
            }
            Input::Added { record, was_held } => self.add(record, was_held),
            Input::NetnsFound { path, cookie, addresses } => self.adopt(path, cookie, &addresses),
            Input::DelBegan { record, bytes_cut } => self.begin_del(record, bytes_cut),
            Input::HoldBegan { id, record, started } => self.begin_hold(id, record, started),
            Input::HoldEnded { id, cookie } => self.change(cookie, |netns| netns.end_hold(id)),
            Input::DelFinished(drain) => self.finish_del(drain, now),
            Input::Dropped { key, at } => self.drop_attachment(&key, at, now),
            Input::NetnsGone { cookie, at } => self.reap(cookie, at, now),
            Input::PodSeen(pod) => self.see_pod(*pod),
            Input::PodDeleted { uid } => self.lose_pod(&uid, true),
            Input::PodsListed { uids } => self.keep_listed(&uids),
            Input::NamespacesLabelled(labels) => self.label_namespaces(labels),
            Input::ClientsMoved { cookie, moved } => {
                self.change(cookie, |netns| netns.moved = Some(moved))
            }
            Input::EndpointsSeen { cookie, endpoints } => {
                self.change(cookie, |netns| netns.note_endpoints(endpoints))
            }
            Input::PodDue { uid, reason } => self.change_pod(&uid, |pod| pod.release = reason),
            Input::HookBegan { id, cookie } => self.begin_hook(id, cookie),
            Input::ProxiedCallBegan { id, cookie } => self.begin_proxied_call(id, cookie),
            Input::GatePortWanted { cookie } => self.note_port_wanted(cookie),
            Input::HookEnded { id, cookie, answered } => {
                self.end_hook(id, cookie, answered.map(|boxed| *boxed), now)
            }
            Input::HookUnrecognised { cookie, problem } => self.note_unrecognised(cookie, problem),
            Input::ReleaseHolds { cookie, release } => self.release_holds(cookie, &release),
            Input::ReleaseHooks { cookie, reason } => self.release_hooks(cookie, &reason),
            Input::Tried { cookie, part, result } => self.note_attempt(cookie, part, result, now),
            Input::Tick => self.retry_due(now),
        }
        for cookie in self.changes.netns.clone() {
            self.converge(cookie, now);
        }
        std::mem::take(&mut self.changes)
    }

    fn change(&mut self, cookie: Cookie, change: impl FnOnce(&mut Netns)) {
        if let Some(netns) = self.netns.get_mut(&cookie) {
            change(netns);
            self.changes.netns.insert(cookie);
        }
    }

    fn emit(&mut self, effect: Effect) {
        self.changes.effects.push(effect);
    }
}

#[cfg(test)]
mod tests;
