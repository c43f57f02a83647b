//! Checks eBPF's count against sock_diag, which sees what `sock_ops` cannot: sockets older than
//! their sandbox's registration, flows that found the map full, and flows whose callbacks another
//! program switched off.

use std::{
    collections::{HashMap, HashSet},
    io, thread,
    time::Duration,
};

use drain_api::time::Uptime;
use drain_core::{diag::Diag, netns::Netns};
use nix::time::{ClockId, clock_gettime};

use crate::{
    ebpf::Maps,
    model::{Cookie, Target},
    node::{Handle, Message, counts::Due},
};

/// A snapshot walks the whole node's socket table. So that a full node costs no more than a
/// small one, reconciling earns this much CPU time a tick, and waits when it has spent it.
const EARNED: Duration = Duration::from_millis(2);
const MOST_SAVED: Duration = Duration::from_millis(40);

pub struct Reconciler {
    maps: Maps,
    earned: Duration,
    spent: Duration,
}

struct Finding {
    unseen: u32,
    evicted: u32,
}

impl Reconciler {
    pub fn new(maps: Maps) -> Self {
        Self { maps, earned: MOST_SAVED, spent: Duration::ZERO }
    }

    /// Checks the netns that are due, for the rest of a tick.
    pub fn run_until(&mut self, node: &Handle, end: Uptime) -> Option<()> {
        self.earned = (self.earned + EARNED).min(self.spent + MOST_SAVED);
        while Uptime::now() < end {
            let job = node.ask_blocking(Message::NextDue)?;
            let Some((target, due)) =
                job.filter(|(_, due)| due.is_first || self.spent < self.earned)
            else {
                thread::park_timeout(end.remaining());
                continue;
            };
            let began = thread_cpu_time();
            let finding = due.reconcile(&target, &mut self.maps);
            if !due.is_first {
                self.spent += thread_cpu_time().saturating_sub(began);
            }
            node.tell(Message::Reconciled(due.cookie, finding.as_ref().map(|found| found.unseen)));
            node.tell(Message::Evicted(due.cookie, finding.map_or(0, |found| found.evicted)));
        }
        Some(())
    }

    /// Most entries leave with their sockets. Flows whose callbacks were switched off do not.
    pub fn evict_flows_of(&mut self, node: &Handle, retired: &HashSet<Cookie>) {
        if retired.is_empty() {
            return;
        }
        let mut evicted: HashMap<_, u32> = retired.iter().map(|&cookie| (cookie, 0)).collect();
        for (socket, cookie) in self.maps.flows_where(|netns| retired.contains(&netns)) {
            *evicted.entry(cookie).or_default() += self.maps.evict([socket]) as u32;
        }
        evicted.into_iter().for_each(|(cookie, flows)| node.tell(Message::Evicted(cookie, flows)));
    }
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

impl Due {
    /// `None` if the netns cannot be read, which is reported elsewhere.
    fn reconcile(&self, target: &Target, maps: &mut Maps) -> Option<Finding> {
        let netns = Netns::reopen(&target.path, target.cookie).ok()?;
        netns.enter(Diag::open).and_then(|mut diag| self.compare(&mut diag, maps)).ok()
    }

    /// Flows come and go meanwhile, so a flow counts as wrong only if a later snapshot agrees.
    fn compare(&self, diag: &mut Diag, maps: &mut Maps) -> io::Result<Finding> {
        let before = maps.counts(self.cookie);
        let first = diag.live_cookies()?;
        let entries = |counted: i64| counted - i64::from(self.evicted);
        if maps.counts(self.cookie) == before && entries(before.live) == first.len() as i64 {
            return Ok(Finding { unseen: 0, evicted: 0 });
        }

        let unknown: Vec<u64> =
            first.iter().copied().filter(|&socket| maps.flow(socket).is_none()).collect();
        let after = maps.counts(self.cookie);
        let explained = (first.len() - unknown.len()) as i64
            + after.opened.wrapping_sub(before.opened).cast_signed();
        let suspects = if entries(after.live) > explained {
            maps.flows_where(|netns| netns == self.cookie)
        } else {
            Vec::new()
        };
        if unknown.is_empty() && suspects.is_empty() {
            return Ok(Finding { unseen: 0, evicted: 0 });
        }
        let second = diag.live_cookies()?;
        let unseen = unknown.iter().filter(|socket| second.contains(socket)).count() as u32;
        let stale = suspects
            .into_iter()
            .map(|(socket, _)| socket)
            .filter(|socket| !second.contains(socket));
        Ok(Finding { unseen, evicted: maps.evict(stale) as u32 })
    }
}
