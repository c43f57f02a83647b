//! Checks eBPF's count against sock_diag, which sees what `sock_ops` cannot: sockets older than
//! their sandbox's registration, flows that found the map full, and flows whose callbacks another
//! program switched off.

use std::{collections::HashSet, io, path::PathBuf, time::Duration};

use drain_core::{diag::Diag, netns::Netns, time::Uptime};
use tracing::debug;

use super::{Node, Shared};
use crate::{ebpf::Maps, metrics::METRICS};

const PERIOD: Duration = Duration::from_secs(5);

/// No event tells when an unseen flow ends, so a count that includes one goes stale sooner.
const PERIOD_WITH_UNSEEN: Duration = Duration::from_secs(1);

pub struct Job {
    netns: PathBuf,
    cookie: u64,
    evicted: u32,
    pub is_first: bool,
}

struct Finding {
    unseen: u32,
    evicted: u32,
}

impl Node {
    /// The netns that is longest overdue.
    pub(super) fn next_reconcile(&self) -> Option<Job> {
        let due = |counted: &super::Counted| {
            counted
                .reconciled
                .map(|at| at + if counted.unseen > 0 { PERIOD_WITH_UNSEEN } else { PERIOD })
        };
        let (&cookie, counted) = self.counted.iter().min_by_key(|(_, counted)| due(counted))?;
        let netns = self
            .sandboxes
            .values()
            .find(|tracked| tracked.record.netns_cookie == cookie)?
            .record
            .netns
            .clone();
        let job = Job {
            netns,
            cookie,
            evicted: counted.watch.evicted,
            is_first: counted.reconciled.is_none(),
        };
        (due(counted) <= Some(Uptime::now())).then_some(job)
    }
}

impl Job {
    pub fn run(self, shared: &Shared, maps: &mut Maps) {
        // A netns that cannot be read is the reaper's business.
        let finding = Netns::reopen(&self.netns, self.cookie).ok().and_then(|netns| {
            netns.enter(Diag::open).and_then(|mut diag| self.compare(&mut diag, maps)).ok()
        });

        let mut node = shared.lock();
        let Some(counted) = node.counted.get_mut(&self.cookie) else { return };
        counted.reconciled = Some(Uptime::now());
        let Some(Finding { unseen, evicted }) = finding else { return };
        let moved = counted.unseen.abs_diff(unseen) + evicted;
        if moved > 0 {
            debug!(netns = ?self.netns, unseen, evicted, "corrected a count");
            METRICS.corrections.inc_by(moved.into());
            counted.unseen = unseen;
            counted.watch.evicted = counted.watch.evicted.saturating_add(evicted);
            node.write_watch(self.cookie);
        }
    }

    /// Flows come and go meanwhile, so a flow counts as wrong only if a later snapshot agrees.
    fn compare(&self, diag: &mut Diag, maps: &mut Maps) -> io::Result<Finding> {
        let mut live = || -> io::Result<HashSet<u64>> {
            Ok(diag
                .snapshot(&[])?
                .iter()
                .filter(|flow| flow.is_live())
                .map(|flow| flow.cookie)
                .collect())
        };
        let before = maps.counts(self.cookie);
        let first = live()?;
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
        let second = live()?;
        Ok(Finding {
            unseen: unknown.iter().filter(|socket| second.contains(socket)).count() as u32,
            evicted: maps.evict(suspects.into_iter().filter(|socket| !second.contains(socket)))
                as u32,
        })
    }
}
