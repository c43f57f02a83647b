//! The background thread: it reconciles counts, finds netns that have gone, and adopts older pods.
//! It looks, in bounded batches, and tells the node what it saw.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    path::PathBuf,
    thread::{self, Thread},
    time::Duration,
};

use drain_core::{attachment, netns::Netns, protocol::Fault, store::RunDir, time::Uptime};
use drain_ebpf::Faults;
use nix::time::{ClockId, clock_gettime};

use super::{
    Handle,
    access::{self, Access},
};
use crate::{
    ebpf::{Maps, Pins},
    model::{Input, Target},
};

const TICK: Duration = Duration::from_secs(1);

/// In this many ticks every sandbox is looked at once, and the run dir twice.
const ROUND: usize = 16;

/// A snapshot walks the whole node's socket table. So that a full node costs no more than a
/// small one, reconciling earns this much CPU time a tick, and waits when it has spent it.
const EARNED: Duration = Duration::from_millis(2);
const MOST_SAVED: Duration = Duration::from_millis(40);

struct Janitor {
    node: Handle,
    maps: Maps,
    run_dir: RunDir,
    pins: Option<Pins>,
    netns_dir: PathBuf,
    faults: Faults,
    /// The UIDs of the pods whose netns was last searched for.
    sought: BTreeSet<String>,
    earned: Duration,
    spent: Duration,
}

/// Unparking the thread has it count a new netns at once.
pub fn spawn(
    node: Handle,
    maps: Maps,
    run_dir: RunDir,
    pins: Option<Pins>,
    netns_dir: PathBuf,
) -> io::Result<Thread> {
    let janitor = Janitor {
        faults: maps.faults(),
        node,
        maps,
        run_dir,
        pins,
        netns_dir,
        sought: BTreeSet::new(),
        earned: MOST_SAVED,
        spent: Duration::ZERO,
    };
    Ok(thread::Builder::new().name("janitor".to_owned()).spawn(|| janitor.run())?.thread().clone())
}

/// Each step gives `None` if the agent is exiting.
impl Janitor {
    fn run(mut self) -> Option<()> {
        for step in (0..ROUND).cycle() {
            let next = Uptime::now() + TICK;
            self.earned = (self.earned + EARNED).min(self.spent + MOST_SAVED);
            self.node.tell(|node| {
                node.janitor_seen = Uptime::now();
                node.counts.retry_writes();
            });
            self.count_kernel_faults();
            self.look_at_batch(step)?;
            self.adopt_older_pods(step == 0)?;
            if step % (ROUND / 2) == 0 {
                self.tidy()?;
            }
            while Uptime::now() < next {
                if !self.reconcile_one()? {
                    thread::park_timeout(next.remaining());
                }
            }
        }
        None
    }

    fn reconcile_one(&mut self) -> Option<bool> {
        let job = self.node.ask_blocking(|node| {
            node.counts.next_due().and_then(|due| Some((node.model.target(due.cookie)?, due)))
        })?;
        let Some((target, due)) = job.filter(|(_, due)| due.is_first || self.spent < self.earned)
        else {
            return Some(false);
        };
        let began = thread_cpu_time();
        let finding = due.reconcile(&target, &mut self.maps);
        if !due.is_first {
            self.spent += thread_cpu_time().saturating_sub(began);
        }
        self.node.tell(move |node| {
            node.counts.note_reconciled(due.cookie, finding.as_ref().map(|found| found.unseen));
            node.counts.note_evicted(due.cookie, finding.map_or(0, |found| found.evicted));
        });
        Some(true)
    }

    /// The programs log their faults themselves.
    fn count_kernel_faults(&mut self) {
        let new = self.maps.faults();
        let old = std::mem::replace(&mut self.faults, new);
        let counts = [
            (Fault::FlowMapFull, new.flow_map_full.saturating_sub(old.flow_map_full)),
            (Fault::SandboxFull, new.sandbox_full.saturating_sub(old.sandbox_full)),
            (Fault::RingFull, new.ring_full.saturating_sub(old.ring_full)),
        ];
        for (fault, times) in counts.into_iter().filter(|&(_, times)| times > 0) {
            self.node.tell(move |node| node.metrics.count_faults(fault, times));
        }
    }

    /// containerd never calls GC, so a sandbox whose DEL did not reach us is found here. Filters
    /// that were removed are too.
    fn look_at_batch(&self, step: usize) -> Option<()> {
        let batch: Vec<_> = self.node.ask_blocking(move |node| {
            let is_due = |target: &Target| spread(target.cookie) % ROUND == step;
            node.model
                .targets()
                .filter(is_due)
                .for_each(|one| drop(node.put_filters_back(one.cookie)));
            node.model
                .targets()
                .filter(is_due)
                .filter(|one| node.model.has_opened(one.cookie))
                .collect()
        })?;
        for target in batch.into_iter().filter(|target| access::probe(target, true) == Access::Gone)
        {
            self.node.tell(move |node| node.note_gone(target.cookie));
        }
        Some(())
    }

    /// Searches when a pod turns up with no sandbox, and again each round while it has none.
    fn adopt_older_pods(&mut self, is_new_round: bool) -> Option<()> {
        let unplaced: BTreeSet<_> = self.node.ask_blocking(|node| {
            node.model.pods_without_sandbox().map(|pod| pod.name.uid.clone()).collect()
        })?;
        let has_news = !unplaced.is_subset(&self.sought);
        self.sought = unplaced;
        if self.sought.is_empty() || !(has_news || is_new_round) {
            return Some(());
        }
        let known: HashSet<_> = self.node.ask_blocking(|node| {
            node.read_run_dir();
            node.model.targets().map(|target| target.path).collect()
        })?;
        let entries = fs::read_dir(&self.netns_dir).into_iter().flatten().flatten();
        for path in entries.map(|entry| entry.path()).filter(|path| !known.contains(path)) {
            if let Ok(netns) = Netns::open(&path)
                && let Ok(addresses) = netns.enter(attachment::addresses)
            {
                self.node.send(Input::NetnsFound { path, cookie: netns.cookie(), addresses });
            }
        }
        Some(())
    }

    fn tidy(&mut self) -> Option<()> {
        let (clocks, retired, known) = self.node.ask_blocking(|node| {
            node.read_run_dir();
            node.gate.maps().forget_abandoned_calls();
            node.records.tidy(node.model.keys());
            let known: HashSet<_> = node.model.targets().map(|target| target.cookie).collect();
            (node.records.clocks(), node.counts.retired(), known)
        })?;
        if let Some(pins) = &self.pins {
            pins.remove_shield_links(|netns| !known.contains(&netns));
        }
        for (stem, clock) in clocks {
            let is_over = clock.outcome.is_some() && clock.expires < Uptime::now();
            match access::probe(&Target { path: clock.netns, cookie: clock.netns_cookie }, is_over)
            {
                Access::Gone => self.run_dir.clocks().remove(&stem),
                Access::Open | Access::Unreachable(_) => {}
            }
        }
        if !retired.is_empty() {
            self.evict_flows_of(&retired);
        }
        Some(())
    }

    /// Most entries leave with their sockets. Those whose callbacks were switched off do not.
    fn evict_flows_of(&mut self, retired: &HashSet<u64>) {
        let mut evicted: HashMap<_, u32> = retired.iter().map(|&cookie| (cookie, 0)).collect();
        for (socket, cookie) in self.maps.flows_where(|netns| retired.contains(&netns)) {
            *evicted.entry(cookie).or_default() += self.maps.evict([socket]) as u32;
        }
        self.node.tell(|node| {
            evicted.into_iter().for_each(|(cookie, flows)| node.counts.note_evicted(cookie, flows));
        });
    }
}

/// The kernel may hand out cookies in strides, which a plain remainder would put in one batch.
fn spread(cookie: u64) -> usize {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(cookie) as usize
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}
