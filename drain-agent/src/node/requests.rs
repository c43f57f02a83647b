//! Turns what the plugin, the gates and the command line ask into the model's inputs.

use drain_api::{
    drain::Drain,
    gate::Route,
    record::Sandbox,
    status::{Released, SelectError, Status},
    time::{Uptime, unix_millis},
};
use drain_core::protocol::{Directive, Release};
use drain_gate::Failures;
use drain_pod::hooks::GateHook;
use tokio::sync::watch;

use super::Node;
use crate::{
    gate::{Admitted, Message, Place, Request},
    heap,
    model::{Cookie, HookId, Input, note_failures, seconds_before_hold},
};

impl Node {
    pub(super) fn add(&mut self, record: Sandbox) {
        // An earlier DEL's result must come first.
        self.take_results();
        // An agent that was frozen reads this when the pod has come and gone.
        if !self.model.has_ended(&record) || self.records.has_sandbox(&record.key) {
            let cookie = record.netns_cookie;
            self.apply(Input::Added { record, was_held: false });
            self.counts.note_seen_from_start(cookie);
        }
    }

    pub(super) fn begin_del(&mut self, record: Sandbox) -> Directive {
        let cookie = record.netns_cookie;
        let bytes_cut = self.counts.maps.bytes_cut(cookie, seconds_before_hold(Uptime::now()));
        self.apply(Input::DelBegan { record: record.clone(), bytes_cut });
        self.complete(self.model.first_directive(&record), cookie)
    }

    /// Adds what is not the model's to know.
    pub(super) fn complete(&self, directive: Directive, cookie: Cookie) -> Directive {
        Directive {
            flows: self.model.target(cookie).map(|_| self.counts.live(cookie)),
            knows_tails: self.counts.knows_tails(cookie),
            gate_port: self.listeners.contains_key(&cookie).then_some(self.gate.port),
            ..directive
        }
    }

    pub(super) fn finish_del(&mut self, mut drain: Drain) {
        let cookie = drain.netns_cookie;
        drain.flows_shielded = self.counts.maps.counts(cookie).shielded;
        let tables = self.gate.maps().tables(cookie);
        if let Some(copy) = tables {
            let endings = self.gate.maps().endings(cookie).unwrap_or_default();
            if let Some(since) = self.model.earliest_sigterm(&drain) {
                endings.count_early(copy.tables().arrivals, since.as_nanos());
            }
            let scope = self.model.scope(cookie, self.gate.kubelet.cgroup());
            let failures = Failures::of(copy.tables(), &endings, &scope, drain.ended);
            note_failures(&mut drain, failures);
        }
        self.apply(Input::DelFinished(drain));
    }

    pub(super) fn note_gone(&mut self, cookie: Cookie) {
        // It may have had its DEL after all.
        self.take_results();
        self.apply(Input::NetnsGone { cookie, at: unix_millis() });
    }

    pub(super) fn status(&self) -> Status {
        let mut sandboxes = self.model.status();
        for sandbox in &mut sandboxes {
            sandbox.flows = self.counts.live(sandbox.netns_cookie);
            sandbox.correction = self.counts.correction(sandbox.netns_cookie);
        }
        Status { sandboxes }
    }

    pub(super) fn release(&mut self, pod: Option<&str>) -> Result<Released, SelectError> {
        const REASON: &str = "released by hand";

        let status = self.status();
        let chosen = match pod {
            Some(pod) => status.select(pod)?,
            None => status.sandboxes,
        };
        let mut released = Vec::new();
        for sandbox in chosen {
            let cookie = sandbox.netns_cookie;
            if sandbox.held || self.model.plan(cookie).is_some_and(|plan| !plan.hooks.is_empty()) {
                let release = Release { at: Uptime::now(), reason: REASON.to_owned() };
                self.apply(Input::ReleaseHolds { cookie: Some(cookie), release });
                self.apply(Input::ReleaseHooks { cookie, reason: REASON.to_owned() });
                released.push(sandbox.name);
            }
        }
        released.dedup();
        Ok(Released { released })
    }

    pub(super) fn on_gate(&mut self, message: Message) {
        match message {
            Message::Called { cookie, request, place, reply } => {
                // If the caller has gone, dropping the admission ends the hook.
                if let Some(admitted) = self.admit(cookie, &request, place) {
                    let _ = reply.send(Box::new(admitted));
                }
            }
            Message::FiltersMissedCall { cookie } => drop(self.note_missed_call(cookie)),
            Message::WantsShifter { cookie, reply } => self.attach_shifter(cookie, reply),
            Message::Moved { cookie, moved } => self.apply(Input::ClientsMoved { cookie, moved }),
            Message::Endpoints { cookie, endpoints } => {
                self.apply(Input::EndpointsSeen { cookie, endpoints })
            }
            Message::Ended { id, cookie, answered } => {
                self.hooks.remove(&id);
                self.apply(Input::HookEnded { id, cookie, answered });
                if self.hooks.is_empty() {
                    self.netns_worker.run(|_| heap::release_free_memory());
                }
            }
        }
    }

    /// Only the filters can keep a new hook waiting, and not one that a sidecar has accepted. The
    /// listeners of other pods stay.
    pub(super) fn leave_new_hooks(&mut self) {
        for (&cookie, listener) in &mut self.listeners {
            let has_sidecar = self.model.pod_in(cookie).is_some_and(|(_, pod)| pod.has_sidecar);
            if self.model.has_filters(cookie) && !has_sidecar {
                listener.stop_accepting();
            }
        }
    }

    fn admit(&mut self, cookie: Cookie, request: &Request, place: Place) -> Option<Admitted> {
        let pod = self.model.pod_in(cookie)?.1;
        let Some((hook, route)) = request.admitted_as(place, pod) else {
            let problem = request.why_unrecognised(place, pod)?.to_owned();
            self.apply(Input::HookUnrecognised { cookie, problem });
            return None;
        };
        self.begin_hook(cookie, hook.clone(), route)
    }

    pub(super) fn begin_hook(
        &mut self,
        cookie: Cookie,
        hook: GateHook,
        route: Route,
    ) -> Option<Admitted> {
        let (record, pod) = self.model.pod_in(cookie)?;
        let (record, pod) = (record.clone(), pod.clone());
        self.last_hook += 1;
        let (id, (sender, facts)) = (HookId(self.last_hook), watch::channel(Default::default()));
        self.hooks.insert(id, sender);
        self.apply(match route {
            Route::Proxied => Input::ProxiedCallBegan { id, cookie },
            Route::Direct | Route::Dropped => Input::HookBegan { id, cookie },
        });
        let messages = self.gate.messages.clone();
        Some(Admitted { id, record, pod, hook, route, facts, answered: None, messages })
    }
}
