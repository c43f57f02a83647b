//! The one task that owns the model. It receives a message, applies it, and brings each netns
//! that changed in line with its plan. Whatever can wait is done on another thread.

mod allowance;
mod checks;
mod counts;
mod dispatch;
mod effects;
mod explain;
mod filters;
mod handle;
mod janitor;
mod message;
mod presence;
mod records;
mod requests;
mod stranded;
mod worker;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    path::PathBuf,
    pin::pin,
    sync::Arc,
    thread::Thread,
    time::Duration,
};

use aya::maps::{MapData, RingBuf};
use drain_api::{settings::Entry, time::Uptime};
use drain_core::{
    protocol::{Directive, Fault},
    store::RunDir,
};
use drain_ebpf::Event;
use drain_gate::HookFacts;
use drain_pod::parameters::Parameters;
use tokio::{
    sync::{Notify, mpsc, watch},
    time,
};

use self::{counts::Counts, records::Records, worker::Worker};
pub use self::{
    handle::{Handle, WaitingDel},
    message::Message,
};
use crate::{
    blocking::Share,
    ebpf::{Attachable, BindWatch, Filters, Pins, Programs, Shield},
    gate::{self, Listener, OwnCalls, Questions},
    journal::{Journal, Notice, metrics::Metrics},
    kubelet::Kubelet,
    memory::Memory,
    model::{Cookie, HoldId, HookId, Input, Model, Part, Setup},
    readable::Readable,
};

/// Whoever writes to an empty ring pays for waking us. In a DEL that resets thousands of flows, a
/// wake-up for each would be a quarter of its work.
const BETWEEN_READS: Duration = Duration::from_millis(1);

pub struct Config {
    pub run_dir: RunDir,
    pub pins: Option<Pins>,
    pub memory: Memory,
    /// Whether any DEL is waiting.
    pub is_holding: watch::Sender<bool>,
    pub netns_dir: PathBuf,
    pub entry: Option<Entry>,
    pub gate_port: u16,
    pub gate_defaults: Parameters,
    pub runtime_classes: Vec<String>,
    pub follow_namespaces: Vec<String>,
    pub kubelet: Arc<Kubelet>,
    pub metrics: Arc<Metrics>,
    /// This and `cluster` are `None` when the agent runs with no cluster.
    pub notices: Option<mpsc::Sender<Notice>>,
    pub cluster: Option<Questions>,
}

struct Node {
    model: Model,
    records: Records,
    counts: Counts,
    journal: Journal,
    metrics: Arc<Metrics>,
    handle: Handle,
    ring: RingBuf<MapData>,
    gate: Arc<gate::Context>,
    /// The node has dialled a gate, or a listener is new.
    gate_dialled: Arc<Notify>,
    listeners: HashMap<Cookie, Listener>,
    tasks: HashMap<(Cookie, Part), effects::Task>,
    had_filters_put_back: HashSet<Cookie>,
    holds: HashMap<HoldId, watch::Sender<Directive>>,
    is_holding: watch::Sender<bool>,
    hooks: HashMap<HookId, watch::Sender<HookFacts>>,
    last_hook: u64,
    /// Opens netns and binds listeners. It never queues behind the slower work of the other two.
    netns_worker: Worker<Option<BindWatch>>,
    filter_worker: Option<Worker<Filters>>,
    shield_worker: Option<Worker<Shield>>,
    janitor: Thread,
    janitor_seen: Uptime,
}

/// Takes up where the last agent left off, from the run dir and the maps. The future is the
/// node's task, and ends only by an error.
pub fn start(
    config: Config,
    programs: &Programs,
    Attachable { bind_watch, shield, filters }: Attachable,
    ring: RingBuf<MapData>,
) -> anyhow::Result<(Handle, impl Future<Output = io::Result<()>> + use<>)> {
    let (messages, from_gates) = mpsc::unbounded_channel();
    let gate = Arc::new(gate::Context {
        port: config.gate_port,
        defaults: config.gate_defaults.clone(),
        kubelet: config.kubelet,
        metrics: config.metrics.clone(),
        flows: programs.maps()?,
        maps: programs.gate_maps()?.into(),
        connections: programs.connections()?,
        memory: config.memory.clone(),
        looks: Share::for_hooks(),
        own_calls: OwnCalls::default(),
        messages,
        cluster: config.cluster,
    });
    let (handle, inbox) = Handle::new(gate.clone());
    let renewal = allowance::renew(config.memory, programs.maps()?, config.metrics.clone());
    let mut node = Node {
        model: Model::new(Setup {
            entry: config.entry,
            gate_defaults: config.gate_defaults,
            gate_port: config.gate_port,
            runtime_classes: config.runtime_classes,
            follow_namespaces: config.follow_namespaces,
            has_shield: shield.is_some(),
            has_filters: filters.is_some(),
        }),
        counts: Counts::new(programs.maps()?, config.metrics.clone()),
        journal: Journal::open(&config.run_dir, config.metrics.clone(), config.notices),
        records: Records::new(config.run_dir.clone(), config.metrics.clone()),
        metrics: config.metrics,
        handle: handle.clone(),
        ring,
        gate,
        gate_dialled: Arc::default(),
        listeners: HashMap::new(),
        tasks: HashMap::new(),
        had_filters_put_back: HashSet::new(),
        holds: HashMap::new(),
        is_holding: config.is_holding,
        hooks: HashMap::new(),
        last_hook: 0,
        netns_worker: Worker::spawn("netns", bind_watch)?,
        filter_worker: filters.map(|filters| Worker::spawn("filters", filters)).transpose()?,
        shield_worker: shield.map(|shield| Worker::spawn("shield", shield)).transpose()?,
        janitor: janitor::spawn(
            handle.clone(),
            programs.maps()?,
            config.run_dir,
            config.pins,
            config.netns_dir,
        )?,
        janitor_seen: Uptime::now(),
    };
    node.restore();
    let both = async {
        tokio::select! {
            ended = node.run(inbox, from_gates) => ended,
            never = renewal => match never {},
        }
    };
    Ok((handle, both))
}

impl Node {
    async fn run(
        mut self,
        mut inbox: mpsc::UnboundedReceiver<Message>,
        mut from_gates: mpsc::UnboundedReceiver<gate::Message>,
    ) -> io::Result<()> {
        let has_events = Readable::new(&self.ring)?;
        let mut stranded = pin!(stranded::watch(self.handle.clone(), self.gate_dialled.clone()));
        let mut next_read = time::Instant::now();
        loop {
            let retry = self.model.next_retry().map(Uptime::remaining);
            let events = async {
                time::sleep_until(next_read).await;
                has_events.wait().await
            };
            tokio::select! {
                Some(message) = inbox.recv() => self.dispatch(message),
                Some(message) = from_gates.recv() => self.on_gate(message),
                ready = events => {
                    ready.map(|()| self.read_events())?;
                    next_read = time::Instant::now() + BETWEEN_READS;
                }
                () = &mut stranded => {}
                () = time::sleep(retry.unwrap_or_default()), if retry.is_some() => self.apply(Input::Tick),
            }
        }
    }

    fn apply(&mut self, input: Input) {
        let changes = self.model.apply(input, Uptime::now());
        changes.netns.into_iter().for_each(|cookie| self.follow_plan(cookie));
        changes.effects.into_iter().for_each(|effect| self.carry_out(effect));
    }

    /// Brings the maps, and each DEL and hook that is running, in line with a netns's plan.
    fn follow_plan(&mut self, cookie: Cookie) {
        let Some(plan) = self.model.plan(cookie) else { return self.counts.retire(cookie) };
        // The watch before the count, so that a flow which ends meanwhile is in one or the other.
        if self.counts.follow(cookie, &plan) {
            self.janitor.unpark();
        }
        if plan.reads_requests() {
            let mut maps = self.gate.maps();
            if let Err(error) = maps.set_fallback_sleep(cookie, plan.fallback_sleep) {
                self.metrics
                    .fault(Fault::Gate, format_args!("a hook will not wait for an agent: {error}"));
            }
            // Without it those scrapes count as traffic, which errs towards the sleep.
            let _ = maps.set_scrape_path(cookie, plan.scrape_path);
        }
        for (id, directive) in plan.directives {
            if let Some(hold) = self.holds.get(&id) {
                hold.send_replace(self.complete(directive, cookie));
            }
        }
        for (id, facts) in plan.hooks {
            if let Some(hook) = self.hooks.get(&id).filter(|hook| *hook.borrow() != facts) {
                hook.send_replace(facts);
            }
        }
    }

    fn read_events(&mut self) {
        let mut events = BTreeSet::new();
        while let Some(bytes) = self.ring.next() {
            events.extend(Event::from_bytes(&bytes).map(|event| (event.kind, event.netns_cookie)));
        }
        for (kind, cookie) in events {
            match kind {
                Event::FLOW_ENDED => {
                    self.metrics.wakeups.inc();
                    self.follow_plan(cookie);
                }
                Event::GATE_DIALLED => self.gate_dialled.notify_one(),
                Event::GATE_PORT_WANTED if self.listeners.contains_key(&cookie) => {
                    self.apply(Input::GatePortWanted { cookie });
                }
                _ => {}
            }
        }
    }

    fn restore(&mut self) {
        for drain in self.journal.history().drains.into_iter().rev() {
            self.apply(Input::Recalled(drain));
        }
        // Before the records, so that no terminating pod has its shield turned off for a moment.
        for pod in self.records.pods() {
            self.apply(Input::PodSeen(pod.into()));
        }
        self.read_run_dir();
        self.counts.retire_leftovers();
        self.gate.maps().remove_where(|netns| self.model.target(netns).is_none());
    }

    /// Takes in what the plugin could not tell the agent, because that was away.
    fn read_run_dir(&mut self) {
        self.take_results();
        for record in self.records.sandboxes_other_than(self.model.keys()) {
            // Its DEL may be about to connect again, and must not lose the shield meanwhile.
            let was_held =
                self.counts.was_held(record.netns_cookie) || self.records.has_clock(&record);
            self.apply(Input::Added { record, was_held });
        }
    }

    fn take_results(&mut self) {
        for (stem, drain) in self.records.results() {
            self.finish_del(drain);
            self.records.remove_result(&stem);
        }
    }
}
