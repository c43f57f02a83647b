//! The model's entry for one netns.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use drain_api::{
    gate::GateRun,
    record::{PodName, Sandbox},
    termination::Moved,
    time::Uptime,
};
use drain_core::protocol::Release;
use drain_gate::Answered;
use drain_pod::destination::Endpoints;

use super::{HoldId, HookId, Part, parts::Progress};

#[derive(Debug, Default)]
pub struct Netns {
    pub path: PathBuf,
    /// The pod's name, as the runtime gave it.
    pub name: PodName,
    /// The UID under which the model has its pod's facts.
    pub pod: Option<String>,
    /// By interface name. Never empty. Boxed, because the map makes room for eleven at once.
    pub attachments: BTreeMap<String, Box<Attachment>>,
    /// The hooks that are running, each with why it was released, if it was.
    pub hooks: BTreeMap<HookId, Option<String>>,
    /// Proxied calls are kept apart. They may be a stranger's, and so have no effect on the hooks.
    pub proxied_calls: BTreeMap<HookId, Option<String>>,
    /// The hooks that were answered while the pod was being deleted.
    pub answered: Vec<Answered>,
    /// A hook from the label has been answered, and others still run.
    pub has_twin_ended: bool,
    /// The hooks that have ended while another still runs.
    pub unreported: Vec<GateRun>,
    pub moved: Option<Box<Moved>>,
    /// Of its Services, since its deletion. `None` until the cluster has said.
    pub endpoints: Option<Endpoints>,
    /// Why a call that may have been meant as a hook was answered at once, if one was.
    pub unrecognised: Option<String>,
    /// What is said of it, if something in the pod has been refused the gate's port.
    pub port_conflict: Option<String>,
    pub parts: BTreeMap<Part, Progress>,
}

#[derive(Debug, Default)]
pub struct Attachment {
    pub record: Sandbox,
    /// What closed sockets had dropped when its first DEL began.
    pub bytes_cut: Option<u64>,
    /// Set once a DEL has waited. It stays if that DEL is killed, because the runtime will retry.
    pub hold: Option<HoldState>,
}

#[derive(Debug, Default)]
pub struct HoldState {
    /// `None` until a DEL says, if an earlier agent saw it begin.
    pub since: Option<Uptime>,
    pub waiting: BTreeSet<HoldId>,
    pub release: Option<Release>,
}

impl Netns {
    pub fn end_hold(&mut self, id: HoldId) {
        for hold in self.holds_mut() {
            hold.waiting.remove(&id);
        }
    }

    /// A time with no endpoint is not forgotten.
    pub fn note_endpoints(&mut self, endpoints: Endpoints) {
        if endpoints != Endpoints::Unknown && !matches!(self.endpoints, Some(Endpoints::Lacking(_)))
        {
            self.endpoints = Some(endpoints);
        }
    }

    pub fn holds_mut(&mut self) -> impl Iterator<Item = &mut HoldState> {
        self.attachments.values_mut().filter_map(|attachment| attachment.hold.as_mut())
    }

    pub fn is_held(&self) -> bool {
        self.attachments.values().any(|attachment| attachment.is_held())
    }

    pub fn has_done(&self, part: &Part) -> bool {
        self.parts.get(part) == Some(&Progress::Done)
    }

    /// What is wrong with its gate's port, listener and filters.
    pub fn gate_problems(&self) -> impl Iterator<Item = String> {
        let has_gate = self.parts.contains_key(&Part::Listener);
        let of_gate = (self.parts.iter()).filter(move |(part, _)| {
            has_gate && matches!(part, Part::Listener | Part::Filters { .. })
        });
        let of_parts = of_gate.filter_map(|(_, progress)| Some(progress.problem()?.to_owned()));
        self.port_conflict.clone().into_iter().chain(of_parts)
    }

    /// Whether the gate's filters are on every interface.
    pub fn has_filters(&self) -> bool {
        self.attachments
            .keys()
            .all(|ifname| self.has_done(&Part::Filters { ifname: ifname.clone() }))
    }
}

impl Attachment {
    /// Whether a DEL is waiting at this moment.
    pub fn is_held(&self) -> bool {
        self.hold.as_ref().is_some_and(|hold| !hold.waiting.is_empty())
    }

    /// Whether the agent made the record, with the pod's UID in place of the runtime's id.
    pub fn is_adopted(&self) -> bool {
        self.record.key.id == self.record.name.uid
    }
}
