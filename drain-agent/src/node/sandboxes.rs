//! A sandbox's life in the agent, from ADD until it is forgotten.

use std::collections::HashSet;

use drain_core::{
    netns::{self, Netns},
    protocol::Fault,
    record::{Drain, Key, Sandbox},
    settings::{Policy, Settings},
};
use drain_ebpf::Watch;
use tokio::sync::watch;
use tracing::debug;

use super::{Counted, Node, Tracked};
use crate::{
    ebpf::Target,
    metrics::METRICS,
    views::{SandboxStatus, Status},
};

impl Node {
    pub fn add(&mut self, record: Sandbox) {
        // The plugin has started the clock anew, and an earlier DEL's result must come first.
        self.take_results();
        let (key, netns) = (record.key.clone(), record.netns_cookie);
        // An agent that was frozen reads this when the pod may have come and gone.
        if let Err(error) = self.track(record)
            && !self.has_drained(netns, &key.ifname)
        {
            let problem = format!(
                "cannot count {}: {error}; is its netns mounted where the agent runs?",
                key.id
            );
            METRICS.fault(Fault::Netns, problem);
        }
    }

    /// Takes in what the plugin has left in the run dir.
    pub fn caught_up(&mut self) -> &mut Self {
        self.take_results();
        let known: HashSet<_> = self.sandboxes.keys().map(Key::file_stem).collect();
        let records = self.run_dir.sandboxes();
        for stem in records.stems().into_iter().filter(|stem| !known.contains(stem)) {
            let Some(record) = self.read_or_discard(&records, &stem) else { continue };
            match self.track(record.clone()) {
                Ok(()) | Err(netns::Error::Io(_)) => {}
                Err(_) => {
                    self.discard(&records, &stem);
                    self.record_reaped(&record, "its netns went while the agent was away");
                }
            }
        }
        self
    }

    /// Forgets a sandbox that will get no DEL, unless one is holding it.
    pub fn reap(&mut self, key: &Key, reason: &str) {
        self.take_results();
        if let Some(tracked) = self.sandboxes.get(key).filter(|tracked| tracked.running_holds == 0)
        {
            let record = tracked.record.clone();
            self.forget(key);
            self.run_dir.sandboxes().remove(&key.file_stem());
            self.record_reaped(&record, reason);
        }
    }

    pub fn status(&self) -> Status {
        let status = |tracked: &Tracked| {
            let Sandbox { key, name, netns, netns_cookie, .. } = tracked.record.clone();
            let (gate, gate_problems) = self.gate_status(tracked);
            SandboxStatus {
                adopted: key.id == name.uid,
                key,
                name,
                netns,
                netns_cookie,
                flows: self.live_flows(netns_cookie),
                correction: self.counted.get(&netns_cookie).map_or(0, Counted::correction),
                held: tracked.running_holds > 0,
                shielded: tracked.is_shielded,
                gate,
                gate_problems,
            }
        };
        let mut sandboxes: Vec<_> = self.sandboxes.values().map(status).collect();
        sandboxes.sort_by(|a, b| a.name.cmp(&b.name));
        Status { sandboxes }
    }

    pub(super) fn live_flows(&self, netns: u64) -> u64 {
        let correction = self.counted.get(&netns).map_or(0, Counted::correction);
        (self.maps.counts(netns).live + correction).try_into().unwrap_or(0)
    }

    pub(super) fn track(&mut self, record: Sandbox) -> Result<(), netns::Error> {
        let (key, netns) = (record.key.clone(), record.netns_cookie);
        Netns::reopen(&record.netns, netns)?;
        if self.sandboxes.get(&key).is_some_and(|old| old.record.netns_cookie != netns) {
            self.forget(&key);
        }
        self.rename_adopted(&record);
        let is_first_in_netns = !self.counted.contains_key(&netns);
        self.count(netns).map_err(std::io::Error::other)?;
        if let Some(tracked) = self.sandboxes.get_mut(&key) {
            tracked.record = record;
        } else {
            debug!(pod = %record.name, id = key.id, "tracking");
            let tracked = Tracked {
                pod: self.stored_pod(&record),
                record,
                running_holds: 0,
                held_since: None,
                release: None,
                directives: watch::Sender::default(),
                bytes_lost_before_hold: None,
                // An earlier agent may have armed it, for a hold that is about to reconnect.
                is_shielded: is_first_in_netns && self.maps.watch(netns).shielded != 0,
                gate: None,
            };
            self.sandboxes.insert(key.clone(), tracked);
        }
        self.refresh_pod(&key);
        self.sync(&key);
        Ok(())
    }

    pub(super) fn forget(&mut self, key: &Key) {
        let Some(mut tracked) = self.sandboxes.remove(key) else { return };
        let netns = tracked.record.netns_cookie;
        self.close_gate(&mut tracked);
        self.pod_shelf().remove(&key.file_stem());
        if let Some(shield) = self.shield.as_ref().filter(|_| tracked.is_shielded) {
            shield.detach(&Target::of(&tracked.record));
        }
        if self.sandboxes.values().any(|other| other.record.netns_cookie == netns) {
            self.write_watch(netns);
        } else if let Some(counted) = self.counted.remove(&netns) {
            if self.maps.counts(netns).live != i64::from(counted.watch.evicted) {
                self.abandoned.insert(netns);
            }
            self.maps.unregister(netns);
        }
    }

    /// Brings the shield, the gate, the maps and any running DEL in line with what is now known.
    pub(super) fn sync(&mut self, key: &Key) {
        self.sync_shield(key);
        self.sync_gate(key);
        let Some(tracked) = self.sandboxes.get(key) else { return };
        // In this order, so that a flow which ends meanwhile is in the count or sends an event.
        self.write_watch(tracked.record.netns_cookie);
        self.send_directive(&self.sandboxes[key]);
    }

    pub(super) fn settings(&self, record: &Sandbox) -> Settings {
        self.entry.as_ref().unwrap_or(&record.entry).settings().0
    }

    pub(super) fn policy(&self, tracked: &Tracked) -> Policy {
        let annotations =
            tracked.pod.as_ref().map_or(&tracked.record.annotations, |pod| &pod.annotations);
        self.settings(&tracked.record).policy(&tracked.record.name.namespace, annotations).0
    }

    pub(super) fn write_watch(&mut self, netns: u64) {
        let Some(counted) = self.counted.get_mut(&netns) else { return };
        let mut watch = Watch { evicted: counted.watch.evicted, ..Watch::default() };
        for tracked in
            self.sandboxes.values().filter(|tracked| tracked.record.netns_cookie == netns)
        {
            watch.held |= u8::from(tracked.running_holds > 0);
            watch.shielded |= u8::from(tracked.is_shielded);
            if let Some(Ok(listener)) = &tracked.gate {
                watch.has_gate = 1;
                watch.gating |= u8::from(listener.wants_arrivals());
            }
        }
        if watch != self.maps.watch(netns)
            && let Err(error) = self.maps.set_watch(netns, watch)
        {
            METRICS.fault(Fault::Other, format_args!("cannot write drain_watches: {error}"));
        }
        counted.watch = watch;
    }

    /// Clears the maps of what belongs to sandboxes that went while no agent ran.
    pub(super) fn drop_leftovers(&mut self) {
        for netns in
            self.maps.registered().into_iter().filter(|netns| !self.counted.contains_key(netns))
        {
            self.maps.unregister(netns);
            self.abandoned.insert(netns);
        }
        self.maps.remove_gated_where(|netns| !self.counted.contains_key(&netns));
        if let Some(shield) = &self.shield {
            let shielded = self.sandboxes.values().filter(|tracked| tracked.is_shielded);
            shield.detach_all_but(shielded.map(|tracked| Target::of(&tracked.record)));
        }
    }

    fn count(&mut self, netns: u64) -> Result<(), aya::maps::MapError> {
        if self.counted.contains_key(&netns) {
            return Ok(());
        }
        if self.abandoned.remove(&netns) {
            // Their ends would take the new count below zero.
            self.maps.evict(self.maps.flows_where(|owner| owner == netns));
        }
        self.maps.register(netns)?;
        self.counted.insert(netns, Counted { watch: self.maps.watch(netns), ..Counted::default() });
        if let Some(janitor) = &self.janitor {
            janitor.unpark();
        }
        Ok(())
    }

    fn record_reaped(&mut self, record: &Sandbox, reason: &str) {
        if !self.has_drained(record.netns_cookie, &record.key.ifname) {
            METRICS.reaped.inc();
            self.record_drain(Drain::unknown(record, reason));
        }
    }
}
