//! The agent's part in a DEL: it wakes the hold, and can end it.

use std::time::Duration;

use drain_core::{
    protocol::{Directive, Release},
    record::{Key, Sandbox},
    time::Uptime,
};
use drain_ebpf::{CUT_WINDOW_NS, Event};
use tokio::sync::watch;

use super::{Node, Shared, Tracked};
use crate::{metrics::METRICS, views::Released};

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
        let directives = tracked.directives.subscribe();
        node.sync(&key);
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
            None => Directive {
                entry: self.entry.clone(),
                ..self.pod_named(&sandbox.name).map(super::Pod::directive).unwrap_or_default()
            },
        }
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

    pub(super) fn send_directive(&self, tracked: &Tracked) {
        if tracked.running_holds > 0 {
            tracked.directives.send_replace(self.directive(tracked));
        }
    }

    fn directive(&self, tracked: &Tracked) -> Directive {
        let from_pod = tracked.pod.as_ref().map(super::Pod::directive).unwrap_or_default();
        Directive {
            flows: Some(self.live_flows(tracked.record.netns_cookie)),
            held_since: tracked.held_since,
            release: from_pod.release.or_else(|| tracked.release.clone()),
            entry: self.entry.clone(),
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
}
