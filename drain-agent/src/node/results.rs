//! Takes a finished DEL into history, metrics and a notice for the pod's owner.

use drain_core::record::{Drain, Outcome, label};
use tracing::info;

use super::{Node, Notice, Tracked};
use crate::{metrics::METRICS, views::History};

impl Node {
    pub fn finish_del(&mut self, drain: Drain, is_filed: bool) {
        if is_filed { self.take_results() } else { self.take_result(drain) }
    }

    pub fn history(&self) -> History {
        History {
            drains: self.drains.newest_first().cloned().collect(),
            gates: self.gate_runs.newest_first().cloned().collect(),
        }
    }

    pub(super) fn take_results(&mut self) {
        let results = self.run_dir.results();
        for stem in results.stems() {
            if let Some(drain) = self.read_or_discard(&results, &stem) {
                self.take_result(drain);
                self.discard(&results, &stem);
            }
        }
    }

    pub(super) fn has_drained(&self, netns: u64, ifname: &str) -> bool {
        self.drains
            .newest_first()
            .any(|drain| drain.netns_cookie == netns && drain.key.ifname == ifname)
    }

    pub(super) fn record_drain(&mut self, drain: Drain) {
        info!(
            pod = %drain.name,
            id = drain.key.id,
            outcome = label(drain.outcome),
            waited_ms = drain.waited_ms,
            bytes_queued = drain.bytes_queued,
            bytes_lost = drain.bytes_lost,
            reason = drain.reason,
            "sandbox finished"
        );
        METRICS.count_drain(&drain);
        if let Some(notice) = notice(&drain) {
            self.notify(notice);
        }
        self.drains.put(drain);
    }

    fn take_result(&mut self, mut drain: Drain) {
        // An agent that was killed may have taken this one already.
        if self
            .drains
            .newest_first()
            .any(|taken| taken.key == drain.key && taken.ended == drain.ended)
        {
            return;
        }
        let netns = drain.netns_cookie;
        drain.flows_shielded = self.maps.counts(netns).shielded;
        let is_attachment = |tracked: &&Tracked| {
            tracked.record.netns_cookie == netns && tracked.record.key.ifname == drain.key.ifname
        };
        if let Some(tracked) = self.sandboxes.values().find(is_attachment) {
            drain.bytes_lost_before_hold = tracked.bytes_lost_before_hold;
            let key = tracked.record.key.clone();
            self.forget(&key);
            if key != drain.key {
                self.run_dir.sandboxes().remove(&key.file_stem());
            }
        } else if drain.outcome == Outcome::Idle && self.has_drained(netns, &drain.key.ifname) {
            // The runtime repeated a DEL.
            return;
        }
        self.record_drain(drain);
    }
}

fn notice(drain: &Drain) -> Option<Notice> {
    let lost_before = drain.bytes_lost_before_hold.unwrap_or(0);
    let has_lost = drain.bytes_lost.is_some_and(|bytes| bytes > 0) || lost_before > 0;
    if drain.waited_ms == 0 && !has_lost {
        return None;
    }
    let mut message = format!(
        "outcome {}: waited {:.1}s, {} bytes queued, {} lost",
        label(drain.outcome),
        drain.waited_ms as f64 / 1000.0,
        drain.bytes_queued,
        drain.bytes_lost.map_or("an unknown number".to_owned(), |bytes| bytes.to_string()),
    );
    if let Some(reason) = &drain.reason {
        message += &format!(" ({reason})");
    }
    if lost_before > 0 {
        message += &format!(
            "; {lost_before} bytes were lost before the hold, on sockets that closed with unread input or were reset"
        );
    }
    let is_warning = has_lost || drain.outcome != Outcome::Drained;
    let reason = if is_warning { "DrainIncomplete" } else { "Drained" };
    Some(Notice { pod: drain.name.clone(), is_warning, reason, message })
}
