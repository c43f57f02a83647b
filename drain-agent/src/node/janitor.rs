//! The background thread: it reconciles counts, reaps dead sandboxes and adopts older pods.
//! It works in bounded batches, and holds the node's lock only to read a list or apply a result.

use std::{
    collections::HashSet,
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    path::PathBuf,
    thread,
    time::Duration,
};

use drain_core::{
    attachment, netns::Netns, protocol::Fault, record::Key, store::RunDir, time::Uptime,
};
use drain_ebpf::Faults;
use nix::time::{ClockId, clock_gettime};

use super::Shared;
use crate::{ebpf::Maps, metrics::METRICS};

const TICK: Duration = Duration::from_secs(1);

/// In this many ticks every sandbox is looked at once, and the run dir twice.
const ROUND: usize = 16;

/// A snapshot walks the whole node's socket table. So that a full node costs no more than a
/// small one, reconciling earns this much CPU time a tick, and waits when it has spent it.
const EARNED: Duration = Duration::from_millis(2);
const MOST_SAVED: Duration = Duration::from_millis(40);

struct Janitor {
    node: Shared,
    maps: Maps,
    run_dir: RunDir,
    netns_dir: PathBuf,
    faults: Faults,
    earned: Duration,
    spent: Duration,
}

pub fn spawn(node: &Shared, maps: Maps, netns_dir: PathBuf) -> io::Result<()> {
    let run_dir = node.lock().run_dir.clone();
    let faults = maps.faults();
    let janitor = Janitor {
        node: node.clone(),
        maps,
        run_dir,
        netns_dir,
        faults,
        earned: MOST_SAVED,
        spent: Duration::ZERO,
    };
    let runtime = tokio::runtime::Handle::current();
    let handle = thread::Builder::new().name("janitor".to_owned()).spawn(move || {
        // Tracking a sandbox can open its gate, which is a task.
        let _context = runtime.enter();
        janitor.run();
    })?;
    node.lock().janitor = Some(handle.thread().clone());
    Ok(())
}

impl Janitor {
    fn run(mut self) {
        for step in (0..ROUND).cycle() {
            let next = Uptime::now() + TICK;
            self.earned = (self.earned + EARNED).min(self.spent + MOST_SAVED);
            self.count_kernel_faults();
            self.reap(step);
            self.adopt_older_pods();
            if step % (ROUND / 2) == 0 {
                self.tidy();
            }
            // A new sandbox unparks the thread, to have its first count at once.
            while Uptime::now() < next {
                if !self.reconcile_one() {
                    thread::park_timeout(next.remaining());
                }
            }
        }
    }

    fn reconcile_one(&mut self) -> bool {
        let job = self.node.lock().next_reconcile();
        let Some(job) = job.filter(|job| job.is_first || self.spent < self.earned) else {
            return false;
        };
        let (is_free, began) = (job.is_first, thread_cpu_time());
        job.run(&self.node, &mut self.maps);
        if !is_free {
            self.spent += thread_cpu_time().saturating_sub(began);
        }
        true
    }

    /// The programs log their faults themselves.
    fn count_kernel_faults(&mut self) {
        let new = self.maps.faults();
        let old = std::mem::replace(&mut self.faults, new);
        if new != old {
            METRICS.count_faults(
                Fault::FlowMapFull,
                new.flow_map_full.saturating_sub(old.flow_map_full),
            );
            METRICS.count_faults(
                Fault::SandboxFull,
                new.sandbox_full.saturating_sub(old.sandbox_full),
            );
            METRICS.count_faults(Fault::RingFull, new.ring_full.saturating_sub(old.ring_full));
        }
    }

    /// containerd never calls GC, so a sandbox whose DEL did not reach us is found here.
    fn reap(&self, step: usize) {
        let batch: Vec<_> = (self.node.lock().sandboxes.values())
            .filter(|tracked| spread(tracked.record.netns_cookie) % ROUND == step)
            .map(|tracked| {
                (
                    tracked.record.key.clone(),
                    tracked.record.netns.clone(),
                    tracked.record.netns_cookie,
                )
            })
            .collect();
        for (key, _, cookie) in
            batch.into_iter().filter(|(_, path, cookie)| Netns::is_gone(path, *cookie))
        {
            let mut node = self.node.lock();
            if node.sandboxes.get(&key).is_some_and(|tracked| tracked.record.netns_cookie == cookie)
            {
                node.reap(&key, "its netns went with no DEL");
            }
        }
    }

    fn adopt_older_pods(&self) {
        let Some(known) = self.node.lock().search_for_older_pods() else { return };
        let paths =
            fs::read_dir(&self.netns_dir).into_iter().flatten().flatten().map(|entry| entry.path());
        for path in paths.filter(|path| !known.contains(path)) {
            if let Ok(netns) = Netns::open(&path)
                && let Ok(addresses) = netns.enter(attachment::addresses)
            {
                self.node.lock().adopt(path, netns.cookie(), &addresses);
            }
        }
    }

    fn tidy(&mut self) {
        let (clocks, pods) = (self.run_dir.clocks(), self.node.lock().caught_up().pod_shelf());
        for stem in clocks.stems() {
            let clock = self.node.lock().read_or_discard(&clocks, &stem);
            if clock.is_some_and(|clock| Netns::is_gone(&clock.netns, clock.netns_cookie)) {
                clocks.remove(&stem);
            }
        }
        let stored = pods.stems();
        if !stored.is_empty() {
            let tracked: HashSet<_> =
                self.node.lock().sandboxes.keys().map(Key::file_stem).collect();
            stored
                .iter()
                .filter(|stem| !tracked.contains(*stem))
                .for_each(|stem| pods.remove(stem));
        }
        clocks.remove_stale_drafts();
        pods.remove_stale_drafts();
        self.run_dir.sandboxes().remove_stale_drafts();
        self.run_dir.results().remove_stale_drafts();
        self.node.lock().skipped_files.retain(|path| path.exists());
        self.evict_abandoned_flows();
    }

    /// Most such entries leave with their sockets. Those whose callbacks were switched off do not.
    fn evict_abandoned_flows(&mut self) {
        let abandoned = self.node.lock().abandoned.clone();
        if abandoned.is_empty() {
            return;
        }
        let sockets = self.maps.flows_where(|netns| abandoned.contains(&netns));
        let mut node = self.node.lock();
        // A netns that was registered again meanwhile has left the set.
        let is_abandoned = |socket: &u64| {
            node.maps.flow(*socket).is_some_and(|flow| node.abandoned.contains(&flow.netns_cookie))
        };
        self.maps.evict(sockets.into_iter().filter(is_abandoned));
        node.abandoned.retain(|netns| !abandoned.contains(netns));
    }
}

/// The kernel may hand out cookies in strides, which a plain remainder would put in one batch.
fn spread(cookie: u64) -> usize {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(cookie) as usize
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}
