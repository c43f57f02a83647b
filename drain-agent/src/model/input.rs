//! What goes into the model, and what comes out.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    path::PathBuf,
};

use drain_api::{
    drain::Drain,
    gate::GateRun,
    record::{Key, PodName, Sandbox},
    termination::Moved,
    time::Uptime,
};
use drain_core::{attachment::InterfaceAddress, protocol::Release};
use drain_gate::Answered;
use drain_pod::destination::Endpoints;

use super::{Cookie, Part, Pod};

/// One DEL's connection to the agent, for as long as it waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HoldId(pub u64);

/// One call of kubelet's to a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HookId(pub u64);

/// `at` is Unix time in milliseconds, for history.
#[derive(Clone, Debug)]
pub enum Input {
    /// An earlier agent recorded this.
    Recalled(Drain),
    /// From an ADD, or from the run dir. `was_held` says that a DEL had begun to wait.
    Added {
        record: Sandbox,
        was_held: bool,
    },
    /// A netns that no record names. It may be that of a pod older than the install.
    NetnsFound {
        path: PathBuf,
        cookie: Cookie,
        addresses: Vec<InterfaceAddress>,
    },
    /// `bytes_cut` is what closed sockets have dropped lately.
    DelBegan {
        record: Sandbox,
        bytes_cut: u64,
    },
    HoldBegan {
        id: HoldId,
        record: Sandbox,
        started: Uptime,
    },
    /// The DEL hung up. It may have finished, or been killed.
    HoldEnded {
        id: HoldId,
        cookie: Cookie,
    },
    DelFinished(Drain),
    /// The runtime has no use for the attachment any more.
    Dropped {
        key: Key,
        at: u64,
    },
    /// There is evidence that it is gone. That it cannot be opened is no evidence.
    NetnsGone {
        cookie: Cookie,
        at: u64,
    },

    PodSeen(Box<Pod>),
    /// The API object was seen to go.
    PodDeleted {
        uid: String,
    },
    /// All the pods that a list showed. It may be out of date.
    PodsListed {
        uids: HashSet<String>,
    },
    /// The value of the label on each namespace that has it.
    NamespacesLabelled(HashMap<String, String>),
    /// Why nothing may wait for the pod, or `None` once something may again.
    PodDue {
        uid: String,
        reason: Option<String>,
    },

    HookBegan {
        id: HookId,
        cookie: Cookie,
    },
    /// It ends as a hook does.
    ProxiedCallBegan {
        id: HookId,
        cookie: Cookie,
    },
    /// `None` if it was cut off before it had an outcome.
    HookEnded {
        id: HookId,
        cookie: Cookie,
        answered: Option<Box<Answered>>,
    },

    /// What has become of a pod's clients so far, beside its own hook.
    ClientsMoved {
        cookie: Cookie,
        moved: Box<Moved>,
    },

    EndpointsSeen {
        cookie: Cookie,
        endpoints: Endpoints,
    },

    /// A call that may be meant as a hook was answered at once.
    HookUnrecognised {
        cookie: Cookie,
        problem: String,
    },

    /// Something in the pod was refused the port on which its gate listens.
    GatePortWanted {
        cookie: Cookie,
    },

    /// Ends the holds that are running in one netns, or in all.
    ReleaseHolds {
        cookie: Option<Cookie>,
        release: Release,
    },
    ReleaseHooks {
        cookie: Cookie,
        reason: String,
    },

    /// How an [`Effect::Start`] went.
    Tried {
        cookie: Cookie,
        part: Part,
        result: Result<(), String>,
    },
    /// Time has passed.
    Tick,
}

/// What it takes to open a netns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub path: PathBuf,
    pub cookie: Cookie,
}

/// Something to do once.
#[derive(Clone, Debug)]
pub enum Effect {
    /// Set the part up, and answer with [`Input::Tried`].
    Start(Target, Part),
    Stop(Cookie, Part),
    /// A part has failed. It is retried, and further failures in a row are not reported.
    Failed {
        pod: PodName,
        part: Part,
        problem: String,
    },
    SaveRecord(Sandbox),
    RemoveRecord(Key),
    SavePod(Key, Box<Pod>),
    RemovePod(Key),
    Drained(Drain),
    /// What the cluster says of a pod's end, which is usually after its DEL.
    PodEnded {
        uid: String,
        was_killed: Option<bool>,
        is_gone: bool,
    },
    /// The sandbox went with no DEL.
    Reaped(Drain),
    GateOpened(GateRun),
    /// The last of a pod's hooks that ran together has ended. Each was a `GateOpened` too.
    HooksEnded(Vec<GateRun>),
    Misconfigured {
        pod: PodName,
        problem: String,
    },
    /// Count the connections that came after these answers.
    CountLate(Cookie, Vec<Answered>),
}

#[derive(Debug, Default)]
pub struct Changes {
    /// The netns whose plan may be different now, or gone.
    pub netns: BTreeSet<Cookie>,
    pub effects: Vec<Effect>,
}
