//! What the agent knows of this node's sandboxes. One lock guards it, and nothing slow happens
//! under that lock.

mod explain;
mod files;
mod gates;
mod history;
mod holds;
pub mod janitor;
mod pods;
mod reconcile;
mod results;
mod sandboxes;
mod shields;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use drain_core::{
    protocol::{Directive, Release},
    record::{Drain, Key, Sandbox},
    settings::Entry,
    store::RunDir,
    time::Uptime,
};
use drain_ebpf::Watch;
pub use explain::explain_flows;
pub use files::tolerate;
pub use gates::Gated;
pub use holds::HoldGuard;
pub use pods::{Errand, Hook, Notice, Pod};
use tokio::sync::{mpsc, watch};

use self::history::History;
use crate::{
    ebpf::{Maps, Shield},
    gate::{self, GateRun},
};

pub struct Node {
    this: Weak<Mutex<Node>>,
    run_dir: RunDir,
    maps: Maps,
    shield: Option<Shield>,
    /// The plugin's keys, if the agent was given them. They are newer than those in a record.
    entry: Option<Entry>,
    gate_config: gate::Config,
    errands: Option<mpsc::Sender<Errand>>,
    janitor: Option<std::thread::Thread>,

    sandboxes: BTreeMap<Key, Tracked>,
    /// By netns cookie. A pod with several attachments has several sandboxes in one netns.
    counted: HashMap<u64, Counted>,
    /// Netns that were dropped while they had entries in the flow map.
    abandoned: HashSet<u64>,
    /// By UID.
    pods: HashMap<String, Pod>,
    has_new_pods: bool,
    drains: History<Drain>,
    gate_runs: History<GateRun>,
    /// Files that cannot be used or removed, so that each is reported once.
    skipped_files: HashSet<std::path::PathBuf>,
}

struct Tracked {
    record: Sandbox,
    /// Kept after the API object has gone, as it does before a forced delete's DEL.
    pod: Option<Pod>,
    running_holds: usize,
    held_since: Option<Uptime>,
    release: Option<Release>,
    directives: watch::Sender<Directive>,
    bytes_lost_before_hold: Option<u64>,
    is_shielded: bool,
    gate: Option<Result<gate::Listener, String>>,
}

#[derive(Default)]
struct Counted {
    /// What the map holds.
    watch: Watch,
    /// Live flows that eBPF does not know.
    unseen: u32,
    reconciled: Option<Uptime>,
}

impl Counted {
    fn correction(&self) -> i64 {
        i64::from(self.unseen) - i64::from(self.watch.evicted)
    }
}

pub struct Parts {
    pub run_dir: RunDir,
    pub maps: Maps,
    pub shield: Option<Shield>,
    pub entry: Option<Entry>,
    pub gate_config: gate::Config,
    /// `None` when the agent runs with no cluster.
    pub errands: Option<mpsc::Sender<Errand>>,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Node>>);

impl Shared {
    /// Takes up where the last agent left off, from the run dir and the pinned maps.
    pub fn restore(Parts { run_dir, maps, shield, entry, gate_config, errands }: Parts) -> Self {
        let shared = Self(Arc::new_cyclic(|this| {
            Mutex::new(Node {
                this: this.clone(),
                drains: History::open(run_dir.shelf("history")),
                gate_runs: History::open(run_dir.shelf("gates")),
                run_dir,
                maps,
                shield,
                entry,
                gate_config,
                errands,
                janitor: None,
                sandboxes: BTreeMap::new(),
                counted: HashMap::new(),
                abandoned: HashSet::new(),
                pods: HashMap::new(),
                has_new_pods: false,
                skipped_files: HashSet::new(),
            })
        }));
        shared.lock().caught_up().drop_leftovers();
        shared
    }

    pub fn lock(&self) -> MutexGuard<'_, Node> {
        // A panic ends the process, so nobody meets the poison.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
