//! The agent's part in a DEL: it wakes the hold, can end it, and keeps its result.

use std::time::Duration;

use drain_core::{
    protocol::{Directive, Release},
    record::{Drain, Key, Outcome, Sandbox, label},
    time::Uptime,
};
use drain_ebpf::{CUT_WINDOW_NS, Event};
use tokio::sync::watch;
use tracing::info;

use super::{Node, Notice, Shared, Tracked};
use crate::{
    metrics::METRICS,
    views::{History, Released},
};

/// A running hold. Dropping it tells the node that the DEL has gone.
pub struct HoldGuard {
    node: Shared,
    key: Key,
    netns: u64,
}

impl HoldGuard {
    pub fn begin(
        shared: &Shared,
        sandbox: Sandbox,
        started: Uptime,
    ) -> Option<(Self, watch::Receiver<Directive>)> {
        let (key, netns) = (sandbox.key.clone(), sandbox.netns_cookie);
        let mut node = shared.lock();
        node.add(sandbox);
        let tracked = node.sandboxes.get_mut(&key)?;
        tracked.running_holds += 1;
        tracked.held_since.get_or_insert(started);
        let mut directives = tracked.directives.subscribe();
        directives.mark_changed();
        node.sync(&key);
        // A flow may have ended before eBPF knew to send an event.
        node.send_directive(node.sandboxes.get(&key)?);
        Some((Self { node: shared.clone(), key, netns }, directives))
    }
}

impl Drop for HoldGuard {
    fn drop(&mut self) {
        let mut node = self.node.lock();
        if let Some(tracked) = node.sandboxes.get_mut(&self.key) {
            tracked.running_holds = tracked.running_holds.saturating_sub(1);
            node.write_watch(self.netns);
        }
    }
}

impl Node {
    pub fn begin_del(&mut self, sandbox: &Sandbox) -> Directive {
        self.rename_adopted(sandbox);
        let counts = self.maps.counts(sandbox.netns_cookie);
        let is_recent = Uptime::from_nanos(counts.cut_since_ns).elapsed()
            < 2 * Duration::from_nanos(CUT_WINDOW_NS);
        match self
            .sandboxes
            .get_mut(&sandbox.key)
            .filter(|tracked| tracked.record.netns_cookie == sandbox.netns_cookie)
        {
            Some(tracked) => {
                tracked.bytes_lost_before_hold.get_or_insert(if is_recent {
                    counts.cut_bytes
                } else {
                    0
                });
                self.directive(&self.sandboxes[&sandbox.key])
            }
            None => self.pod_named(&sandbox.name).map(super::Pod::directive).unwrap_or_default(),
        }
    }

    pub fn finish_del(&mut self, drain: Drain, is_filed: bool) {
        if is_filed { self.take_results() } else { self.take_result(drain) }
    }

    /// Handles a batch from the ring buffer.
    pub fn on_events(&mut self, events: &[Event]) {
        let mut woken = Vec::new();
        for event in events {
            match event.kind {
                Event::ARRIVAL => self.note_arrival(event),
                _ if woken.contains(&event.netns_cookie) => {}
                _ => woken.push(event.netns_cookie),
            }
        }
        for tracked in
            self.sandboxes.values().filter(|tracked| woken.contains(&tracked.record.netns_cookie))
        {
            METRICS.wakeups.inc();
            self.send_directive(tracked);
        }
    }

    pub fn release(&mut self, pod: Option<&str>) -> Result<Released, String> {
        const REASON: &str = "released by hand";

        let status = self.status();
        let mut released = Vec::new();
        for sandbox in match pod {
            Some(pod) => status.select(pod)?,
            None => status.sandboxes,
        } {
            let had_hold = self.end_hold(&sandbox.key, Uptime::now(), REASON);
            if self.release_gate(&sandbox.key, REASON) || had_hold {
                released.push(sandbox.name);
            }
        }
        Ok(Released { released })
    }

    pub fn end_all_holds(&mut self, at: Uptime, reason: &str) {
        for key in self.sandboxes.keys().cloned().collect::<Vec<_>>() {
            self.end_hold(&key, at, reason);
        }
    }

    pub fn history(&self) -> History {
        History {
            drains: self.drains.newest_first().cloned().collect(),
            gates: self.gate_runs.newest_first().cloned().collect(),
        }
    }

    pub(super) fn send_directive(&self, tracked: &Tracked) {
        if tracked.running_holds > 0 {
            tracked.directives.send_replace(self.directive(tracked));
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

    fn directive(&self, tracked: &Tracked) -> Directive {
        let from_pod = tracked.pod.as_ref().map(super::Pod::directive).unwrap_or_default();
        Directive {
            flows: Some(self.live_flows(tracked.record.netns_cookie)),
            held_since: tracked.held_since,
            release: from_pod.release.or_else(|| tracked.release.clone()),
            ..from_pod
        }
    }

    fn end_hold(&mut self, key: &Key, at: Uptime, reason: &str) -> bool {
        let Some(tracked) = self.sandboxes.get_mut(key).filter(|tracked| tracked.running_holds > 0)
        else {
            return false;
        };
        if tracked.release.as_ref().is_none_or(|earlier| at < earlier.at) {
            tracked.release = Some(Release { at, reason: reason.to_owned() });
            self.sync(key);
        }
        true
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
