//! What should be true of a netns now. It is derived afresh from the facts each time.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use drain_api::{
    record::Sandbox,
    settings::{HoldPolicy, Settings},
    time::Uptime,
};
use drain_core::protocol::{Directive, Release};
use drain_gate::HookFacts;
use drain_pod::{
    hooks::GateHook,
    limits::{Grace, Limits},
};
use drain_wire::http1::ScrapePath;

use super::{
    Cookie, HoldId, HookId, Model, Part, Pod,
    netns::{Attachment, HoldState},
    parts::Progress,
};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub parts: BTreeSet<Part>,
    /// Whether eBPF should say when a flow ends.
    pub wakes_holds: bool,
    pub is_shielded: bool,
    /// For how long the filters should keep a hook waiting when no agent answers it.
    pub fallback_sleep: Option<Duration>,
    pub scrape_path: Option<ScrapePath>,
    /// For each DEL that is waiting. The count of flows is not the model's to know.
    pub directives: BTreeMap<HoldId, Directive>,
    pub hooks: BTreeMap<HookId, HookFacts>,
}

impl Plan {
    pub fn counts_arrivals(&self) -> bool {
        self.reads_requests() || self.parts.contains(&Part::Meter)
    }

    pub fn reads_requests(&self) -> bool {
        self.parts.contains(&Part::Listener) || self.parts.contains(&Part::Follow)
    }
}

impl Model {
    /// `None` for a netns that the model does not know, or no longer does.
    pub fn plan(&self, cookie: Cookie) -> Option<Plan> {
        let netns = self.netns.get(&cookie)?;
        let pod = self.pods.get(&netns.pod);
        let mut plan =
            Plan { parts: [Part::Access].into(), wakes_holds: netns.is_held(), ..Plan::default() };
        let has_given_up_port = |pod: &Pod| netns.port_conflict.is_some() && pod.has_crashed;
        let has_gate = pod.is_some_and(|pod| pod.has_gate() && !has_given_up_port(pod));
        let is_ambient = pod.is_some_and(|pod| pod.hints.is_ambient);
        if has_gate {
            plan.parts.insert(Part::Listener);
        }
        for (ifname, attachment) in &netns.attachments {
            let ifnames = [ifname.clone()].into_iter().chain(is_ambient.then(|| "lo".to_owned()));
            let is_opted_in = self.policy(&attachment.record, pod) != HoldPolicy::OptedOut;
            let is_followed = !has_gate && is_opted_in && pod.is_some_and(|pod| self.follows(pod));
            if (has_gate || is_followed) && self.setup.has_filters {
                plan.parts.extend(is_followed.then_some(Part::Follow));
                plan.parts.extend(ifnames.clone().map(|ifname| Part::Filters { ifname }));
            }
            let is_metered = is_opted_in && pod.is_some_and(|pod| pod.is_terminating);
            plan.parts.extend(is_metered.then_some(Part::Meter));
            let is_shielded = self.wants_shield(attachment, pod);
            plan.is_shielded |= is_shielded;
            if is_shielded || (is_metered && self.setup.has_shield) {
                plan.parts.extend(ifnames.map(|ifname| Part::Shield { ifname }));
            }
            // Attaches wait their turn, and where many pods go at once their shields come first.
            if is_metered && netns.has_done(&Part::Shield { ifname: ifname.clone() }) {
                plan.parts.extend(pod.map(|pod| pod.refusals(ifname)));
            }
            let Some(hold) = &attachment.hold else { continue };
            plan.directives
                .extend(hold.waiting.iter().map(|&id| (id, self.direct(pod, Some(hold)))));
        }
        if let Some((pod, attachment)) = pod.zip(netns.attachments.values().next()) {
            let is_opted_out = self.policy(&attachment.record, Some(pod)) == HoldPolicy::OptedOut;
            // With no listener of ours, the port may be the pod's own.
            let has_port = netns.parts.get(&Part::Listener).and_then(Progress::problem).is_none();
            if has_gate && has_port && !is_opted_out && pod.release.is_none() {
                let (seconds, probe_seconds) = (pod.grace_seconds, pod.probe_grace_seconds);
                let grace = Grace { seconds, probe_seconds, is_deletion: pod.is_terminating };
                let of = |hook: &GateHook| {
                    let parameters = self.setup.gate_defaults.with_query(&hook.query).0;
                    Limits::new(&parameters, grace).fallback_sleep
                };
                plan.fallback_sleep = pod.hooks.iter().map(of).max();
            }
            // A script may call the gate, which then moves the clients itself.
            let has_called_gate = !netns.hooks.is_empty() || !netns.answered.is_empty();
            let is_stopping = pod.is_terminating && !netns.is_held() && pod.release.is_none();
            let can_be_moved = pod.is_labelled() && pod.kept_hooks.is_some() && netns.has_filters();
            if can_be_moved && is_stopping && !has_called_gate && !is_opted_out {
                plan.parts.insert(Part::Mover);
            }
            if plan.parts.contains(&Part::Meter) && plan.reads_requests() {
                plan.parts.insert(Part::Endpoints);
            }
            plan.scrape_path = pod.scrape_path.as_deref().and_then(ScrapePath::new);
            let facts = |release: &Option<String>| HookFacts {
                is_terminating: pod.is_terminating,
                is_opted_out,
                is_forced: pod.is_forced,
                has_filters: netns.has_filters(),
                grace_seconds: pod.grace_seconds,
                probe_grace_seconds: pod.probe_grace_seconds,
                has_twin_ended: netns.has_twin_ended,
                release: release.clone().or_else(|| pod.release.clone()),
            };
            plan.hooks.extend(netns.hooks.iter().map(|(&id, release)| (id, facts(release))));
            let alone = |release| HookFacts { has_twin_ended: false, ..facts(release) };
            plan.hooks
                .extend(netns.proxied_calls.iter().map(|(&id, release)| (id, alone(release))));
        }
        Some(plan)
    }

    /// For a DEL that has just begun, whether or not the model knows its sandbox.
    pub fn first_directive(&self, record: &Sandbox) -> Directive {
        let known =
            self.netns.get(&record.netns_cookie).and_then(|netns| self.pods.get(&netns.pod));
        let attachment = self.attachment(record.netns_cookie, &record.key.ifname);
        let hold = attachment.and_then(|attachment| attachment.hold.as_ref());
        self.direct(known.or_else(|| self.pods.find(&record.name)), hold)
    }

    pub(super) fn settings(&self, record: &Sandbox) -> Settings {
        self.setup.entry.as_ref().unwrap_or(&record.entry).settings().0
    }

    pub(super) fn policy(&self, record: &Sandbox, pod: Option<&Pod>) -> HoldPolicy {
        let annotations = pod.map_or(&record.annotations, |pod| &pod.annotations);
        self.settings(record).policy(&record.name.namespace, annotations).0
    }

    /// The pod's own annotation wins.
    fn follows(&self, pod: &Pod) -> bool {
        let is_listed = || self.setup.follow_namespaces.contains(&pod.name.namespace);
        pod.follow.unwrap_or_else(|| pod.is_labelled() || is_listed())
    }

    /// It is armed as soon as the pod terminates, to cover the time from the server's close to DEL.
    fn wants_shield(&self, attachment: &Attachment, pod: Option<&Pod>) -> bool {
        let will_hold = || {
            pod.is_some_and(|pod| pod.is_terminating)
                && matches!(self.policy(&attachment.record, pod), HoldPolicy::Hold { .. })
        };
        self.setup.has_shield
            && (attachment.hold.is_some() || will_hold())
            && self.settings(&attachment.record).shield
    }

    fn direct(&self, pod: Option<&Pod>, hold: Option<&HoldState>) -> Directive {
        let at_once = |reason| Release { at: Uptime::default(), reason };
        let for_pod = pod.and_then(|pod| pod.release.clone()).map(at_once);
        Directive {
            annotations: pod.map(|pod| pod.annotations.clone()),
            held_since: hold.and_then(|hold| hold.since),
            release: for_pod.or_else(|| hold?.release.clone()),
            entry: self.setup.entry.clone(),
            ..Directive::default()
        }
    }
}
