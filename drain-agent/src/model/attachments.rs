//! An attachment's life, from ADD until it is recorded.

use std::path::PathBuf;

use drain_api::{
    drain::Drain,
    record::{Key, Outcome, Sandbox},
    termination::Cost,
    time::Uptime,
};
use drain_core::{attachment::InterfaceAddress, protocol::Release};

use super::{
    Cookie, Effect, HoldId, Model,
    netns::{Attachment, HoldState},
    pods::name_of,
};

impl Model {
    pub(super) fn add(&mut self, record: Sandbox, was_held: bool) {
        let attachment = self.track(record);
        if was_held && attachment.hold.is_none() {
            (attachment.hold, attachment.bytes_cut) = (Some(HoldState::default()), None);
        }
    }

    /// Makes a record for a pod that is older than the install, if this netns has its address.
    pub(super) fn adopt(&mut self, path: PathBuf, cookie: Cookie, addresses: &[InterfaceAddress]) {
        let found = self.pods_without_sandbox().find_map(|pod| {
            let is_its =
                |address: &&InterfaceAddress| address.is_up && pod.addresses.contains(&address.ip);
            Some((pod.name.clone(), addresses.iter().find(is_its)?.ifname.clone()))
        });
        let Some((name, ifname)) = found else { return };
        if self.netns.contains_key(&cookie) || self.ended.get(cookie, &ifname).is_some() {
            return;
        }
        // The runtime's id is not known until DEL.
        let key = Key { id: name.uid.clone(), ifname };
        let record = Sandbox { key, name, netns: path, netns_cookie: cookie, ..Sandbox::default() };
        self.emit(Effect::SaveRecord(record.clone()));
        self.track(record);
    }

    /// A sandbox that is not known stays so: this may be a repeat of a DEL that has finished.
    pub(super) fn begin_del(&mut self, record: Sandbox, bytes_cut: u64) {
        if self.attachment(record.netns_cookie, &record.key.ifname).is_some() {
            self.track(record).bytes_cut.get_or_insert(bytes_cut);
        }
    }

    pub(super) fn begin_hold(&mut self, id: HoldId, record: Sandbox, started: Uptime) {
        // An agent that was frozen reads this after the result.
        let end = self.ended.get(record.netns_cookie, &record.key.ifname);
        if end.is_some_and(|end| end.was_seen && started <= end.at) {
            return;
        }
        let hold = self.track(record).hold.get_or_insert_default();
        hold.since.get_or_insert(started);
        hold.waiting.insert(id);
    }

    pub(super) fn release_holds(&mut self, only: Option<Cookie>, release: &Release) {
        let is_chosen = |cookie: &Cookie| only.is_none_or(|only| only == *cookie);
        for (&cookie, netns) in self.netns.iter_mut().filter(|(cookie, _)| is_chosen(cookie)) {
            for hold in netns.holds_mut().filter(|hold| !hold.waiting.is_empty()) {
                if hold.release.as_ref().is_none_or(|earlier| release.at < earlier.at) {
                    hold.release = Some(release.clone());
                    self.changes.netns.insert(cookie);
                }
            }
        }
    }

    pub(super) fn finish_del(&mut self, mut drain: Drain, now: Uptime) {
        let (cookie, ifname) = (drain.netns_cookie, drain.key.ifname.clone());
        let earlier =
            self.ended.get(cookie, &ifname).filter(|end| end.was_seen || end.at == drain.ended);
        // An agent that was killed may have taken this very result, and not removed its file.
        if earlier.as_ref().is_some_and(|end| drain.ended <= end.at) {
            return;
        }
        self.note_missed(&drain);
        self.complete_cost(&mut drain);
        if let Some(attachment) = self.untrack(cookie, &ifname) {
            drain.bytes_lost_before_hold = attachment.bytes_cut;
            // The plugin removes its own record, and a new ADD may have written that one again.
            if attachment.record.key != drain.key {
                self.emit(Effect::RemoveRecord(attachment.record.key));
            }
        } else if earlier.is_some() && drain.waited_ms == 0 && drain.flows_reset == 0 {
            // The runtime repeated a DEL.
            return;
        }
        self.ended.note(&drain, true, now);
        self.emit(Effect::Drained(drain));
    }

    pub(super) fn drop_attachment(&mut self, key: &Key, at: u64, now: Uptime) {
        const REASON: &str = "the runtime dropped it with no DEL that had a netns";

        if let Some(&cookie) = self.by_attachment.get(key) {
            self.end_unseen(cookie, &key.ifname, REASON, at, now);
        }
    }

    pub(super) fn reap(&mut self, cookie: Cookie, at: u64, now: Uptime) {
        let attachments = self.netns.get(&cookie).map(|netns| netns.attachments.keys().cloned());
        for ifname in Vec::from_iter(attachments.into_iter().flatten()) {
            self.end_unseen(cookie, &ifname, "its netns went with no DEL", at, now);
        }
    }

    /// Forgets an attachment that will get no DEL, unless one is holding it.
    fn end_unseen(&mut self, cookie: Cookie, ifname: &str, reason: &str, at: u64, now: Uptime) {
        if self.attachment(cookie, ifname).is_none_or(Attachment::is_held) {
            return;
        }
        let workload = self.pod_in(cookie).map(|(_, pod)| pod.workload.clone()).unwrap_or_default();
        let Some(Attachment { record, .. }) = self.untrack(cookie, ifname) else { return };
        if self.ended.get(cookie, ifname).is_none() {
            let reason = Some(reason.to_owned());
            let cost = Box::new(Cost { workload, ..Cost::default() });
            let drain = Drain { reason, cost, ..Drain::at(&record, Outcome::Unknown, now, at) };
            self.ended.note(&drain, false, now);
            self.emit(Effect::Reaped(drain));
        }
        self.emit(Effect::RemoveRecord(record.key));
    }

    pub(super) fn attachment(&self, cookie: Cookie, ifname: &str) -> Option<&Attachment> {
        self.netns.get(&cookie)?.attachments.get(ifname).map(Box::as_ref)
    }

    /// Makes `record` that of its attachment. One that is known already keeps the state of its DEL.
    fn track(&mut self, record: Sandbox) -> &mut Attachment {
        let (key, cookie) = (record.key.clone(), record.netns_cookie);
        // The runtime has used the id again, for another netns.
        if let Some(other) = self.by_attachment.get(&key).copied().filter(|&known| known != cookie)
        {
            self.untrack(other, &key.ifname);
        }
        let former = self.attachment(cookie, &key.ifname).map(|known| known.record.key.clone());
        // An adopted sandbox gets the id by which the runtime calls it.
        if let Some(former) = former.clone().filter(|former| *former != key) {
            self.by_attachment.remove(&former);
            self.emit(Effect::RemoveRecord(former.clone()));
            self.emit(Effect::RemovePod(former));
        }
        self.by_attachment.insert(key.clone(), cookie);

        self.unindex_name(cookie);
        let netns = self.netns.entry(cookie).or_default();
        netns.path.clone_from(&record.netns);
        if !record.name.pod.is_empty() || netns.name.pod.is_empty() {
            netns.name = record.name.clone();
        }
        if netns.pod.is_none() {
            netns.pod = self.pods.find(&netns.name).map(|pod| pod.name.uid.clone());
        }
        self.by_pod_name.entry(name_of(&netns.name)).or_default().insert(cookie);
        if let Some(pod) = self.pods.get(&netns.pod).filter(|_| former.as_ref() != Some(&key)) {
            self.changes.effects.push(Effect::SavePod(key.clone(), pod.clone().into()));
        }
        self.changes.netns.insert(cookie);
        let attachment = netns.attachments.entry(key.ifname).or_default();
        attachment.record = record;
        attachment
    }

    fn untrack(&mut self, cookie: Cookie, ifname: &str) -> Option<Attachment> {
        let netns = self.netns.get_mut(&cookie)?;
        let attachment = *netns.attachments.remove(ifname)?;
        let (was_last, had_pod) = (netns.attachments.is_empty(), netns.pod.is_some());
        self.by_attachment.remove(&attachment.record.key);
        self.changes.netns.insert(cookie);
        if had_pod {
            self.emit(Effect::RemovePod(attachment.record.key.clone()));
        }
        if was_last {
            self.unindex_name(cookie);
            let netns = self.netns.remove(&cookie)?;
            if !netns.answered.is_empty() {
                self.emit(Effect::CountLate(cookie, netns.answered));
            }
            netns.parts.into_keys().for_each(|part| self.emit(Effect::Stop(cookie, part)));
            netns.pod.iter().for_each(|uid| self.forget_pod_if_unused(uid));
        }
        Some(attachment)
    }

    fn unindex_name(&mut self, cookie: Cookie) {
        let Some(name) = self.netns.get(&cookie).map(|netns| name_of(&netns.name)) else { return };
        let Some(named) = self.by_pod_name.get_mut(&name) else { return };
        named.remove(&cookie);
        if named.is_empty() {
            self.by_pod_name.remove(&name);
        }
    }
}
