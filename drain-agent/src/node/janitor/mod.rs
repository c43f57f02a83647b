//! The background thread, and when it does each of its jobs. They look in bounded batches, and tell
//! the node what they saw.

mod adopt;
mod faults;
mod reconcile;
mod sweep;

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    path::PathBuf,
    thread::{self, Thread},
    time::Duration,
};

use drain_api::time::Uptime;
use drain_core::store::RunDir;

use self::{adopt::Adopter, reconcile::Reconciler};
use super::{
    Handle, Node,
    message::{Leftovers, Message, Survey},
};
use crate::{
    ebpf::{Maps, Pins},
    model::Target,
};

const TICK: Duration = Duration::from_secs(1);

/// In this many ticks every sandbox is looked at once, and the run dir twice.
const ROUND: usize = 16;

/// A tick's work takes milliseconds when all is well.
const PATIENCE: Duration = Duration::from_secs(30);

/// Unparking the thread has it count a new netns at once.
pub fn spawn(
    node: Handle,
    maps: Maps,
    run_dir: RunDir,
    pins: Option<Pins>,
    netns_dir: PathBuf,
) -> io::Result<Thread> {
    let mut faults = maps.faults();
    let (mut reconciler, mut adopter) = (Reconciler::new(maps), Adopter::new(netns_dir));
    // A job gives `None` if the agent is exiting.
    let tick = move |step| {
        let next = Uptime::now() + TICK;
        faults::count_new(&mut faults, &node.gate.flows, &node.gate.metrics);
        let Survey { batch, unplaced } = node.ask_blocking(|reply| Message::Survey(step, reply))?;
        sweep::sandboxes(&node, &batch);
        adopter.search(&node, unplaced, step == 0)?;
        if step % (ROUND / 2) == 0 {
            let known = node.ask_blocking(Message::ReadRunDir)?;
            let Leftovers { clocks, retired } = node.ask_blocking(Message::Tidy)?;
            sweep::clocks(&run_dir, clocks);
            pins.iter().for_each(|pins| sweep::shield_links(pins, &known));
            reconciler.evict_flows_of(&node, &retired);
        }
        reconciler.run_until(&node, next)
    };
    let run = || (0..ROUND).cycle().try_for_each(tick);
    Ok(thread::Builder::new().name("janitor".to_owned()).spawn(run)?.thread().clone())
}

impl Handle {
    /// Fails if the janitor is stuck. How long to wait for the node's task is the prober's choice.
    pub async fn health(&self) -> Result<(), String> {
        match self.ask(Message::JanitorSilence).await {
            silence if silence < PATIENCE => Ok(()),
            silence => Err(format!("the janitor has been stuck for {} s", silence.as_secs())),
        }
    }
}

impl Node {
    /// It also retries failed writes, and puts back the filters that the batch has lost.
    pub(super) fn survey(&mut self, step: usize) -> Survey {
        // The kernel may hand out cookies in strides, which a plain remainder would put in one batch.
        let spread = |cookie| BuildHasherDefault::<DefaultHasher>::new().hash_one(cookie) as usize;
        self.janitor_seen = Uptime::now();
        self.counts.retry_writes();
        let is_due = |target: &Target| spread(target.cookie) % ROUND == step;
        let mut batch = Vec::from_iter(self.model.targets().filter(is_due));
        batch.iter().for_each(|target| drop(self.put_filters_back(target.cookie)));
        batch.retain(|target| self.model.has_opened(target.cookie));
        let unplaced = self.model.pods_without_sandbox().map(|pod| pod.name.uid.clone()).collect();
        Survey { batch, unplaced }
    }

    pub(super) fn tidy(&mut self) -> Leftovers {
        self.gate.maps().forget_abandoned_calls();
        self.records.tidy(self.model.keys());
        Leftovers { clocks: self.records.clocks(), retired: self.counts.retired() }
    }
}
