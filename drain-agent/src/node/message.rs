//! All that the node's task can be told or asked.

use std::{
    collections::{BTreeSet, HashSet},
    net::{IpAddr, SocketAddr, TcpListener},
    time::Duration,
};

use drain_api::{
    drain::Drain,
    flow::State,
    gate::Route,
    record::{Clock, Key, Sandbox},
    settings::{HoldPolicy, Settings},
    status::{History, Released, SelectError, Status},
    termination::{Selection, Terminations},
    time::Uptime,
};
use drain_core::protocol::Directive;
use tokio::sync::{oneshot, watch};

use super::{counts::Due, presence::Presence};
use crate::{
    ebpf::Found,
    gate::{Admitted, Site},
    model::{Cookie, HoldId, Input, Pod, Target},
};

pub type Reply<T> = oneshot::Sender<T>;

/// It wakes when the filters' thread has done a job.
pub type Mended = oneshot::Receiver<()>;

pub type HoldRules = (Sandbox, Settings, HoldPolicy);

pub enum Message {
    Apply(Input),
    /// Answered once all earlier messages have been applied.
    Settle(Reply<()>),

    // From the plugin.
    /// Answered once the netns is counted.
    Add(Sandbox, Reply<()>),
    BeginDel(Sandbox, Reply<Directive>),
    BeginHold(HoldId, Sandbox, Uptime, watch::Sender<Directive>),
    EndHold(HoldId, Cookie),
    /// With no drain, the plugin has filed it in the run dir.
    FinishDel(Option<Drain>),
    Forget(Key),

    // From users. A string selects a pod as the command line does.
    Status(Reply<Status>),
    History(Reply<History>),
    Terminations(Selection, Reply<Terminations>),
    Metrics(Reply<String>),
    HoldRules(String, Reply<Result<Vec<HoldRules>, SelectError>>),
    Release(Option<String>, Reply<Result<Released, SelectError>>),
    MendFilters(String, Reply<Result<Option<(Site, Mended)>, SelectError>>),
    MissedCall(Cookie, Reply<Option<Mended>>),
    WereFiltersPutBack(Cookie, Reply<bool>),
    Network(String, Reply<anyhow::Result<Network>>),

    // From the agent's other tasks.
    /// The pods that exist, or have a sandbox that has outlived them.
    PodUids(Reply<HashSet<String>>),
    /// Leaves the hooks that come from now on to the next agent.
    LeaveNewHooks,
    RunningHooks(Reply<usize>),
    JanitorSilence(Reply<Duration>),
    ExpectsCall {
        cookie: Cookie,
        state: State,
        is_kubelets: bool,
        reply: Reply<Option<(Site, Target)>>,
    },
    AdmitAll(Cookie, Route, Reply<Vec<Admitted>>),

    // From the workers.
    Probed(Cookie, Presence),
    Bound(Cookie, anyhow::Result<(TcpListener, Vec<IpAddr>)>),
    AddressesRead(Cookie, anyhow::Result<Vec<IpAddr>>),
    StartMeter(Cookie),
    FiltersAttached {
        cookie: Cookie,
        ifname: String,
        was_watched: bool,
        result: anyhow::Result<Found>,
    },
    FiltersPutBack(Cookie, String),

    // From the janitor.
    /// With the batch of sandboxes whose turn it is.
    Survey(usize, Reply<Survey>),
    /// Answered with every netns that the node knows then.
    ReadRunDir(Reply<Vec<Target>>),
    Tidy(Reply<Leftovers>),
    NextDue(Reply<Option<(Target, Due)>>),
    /// With the flows that eBPF does not know, unless the netns could not be read.
    Reconciled(Cookie, Option<u32>),
    Evicted(Cookie, u32),
    Gone(Cookie),
}

pub struct Network {
    pub target: Target,
    pub gate_address: Option<SocketAddr>,
    pub pod: Option<Pod>,
}

pub struct Survey {
    /// The netns of this batch that the agent has opened before.
    pub batch: Vec<Target>,
    /// The UIDs of the pods that have no sandbox.
    pub unplaced: BTreeSet<String>,
}

pub struct Leftovers {
    /// Each with its file's stem.
    pub clocks: Vec<(String, Clock)>,
    /// The netns that have ended with flows still in the flow map.
    pub retired: HashSet<Cookie>,
}
