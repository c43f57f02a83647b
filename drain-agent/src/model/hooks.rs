//! The hooks that are running in a netns. All that concerns one hook goes when it ends.

use drain_api::{
    drain::Drain,
    gate::{GateOutcome, GateRun},
    time::Uptime,
};
use drain_gate::Answered;

use super::{Cookie, Effect, HookId, LastHook, Model};

impl Model {
    pub(super) fn begin_hook(&mut self, id: HookId, cookie: Cookie) {
        self.change(cookie, |netns| drop(netns.hooks.insert(id, None)));
    }

    pub(super) fn begin_proxied_call(&mut self, id: HookId, cookie: Cookie) {
        self.change(cookie, |netns| drop(netns.proxied_calls.insert(id, None)));
    }

    /// A proxied call is taken for the pod's hook if it is the first while the pod terminates, and
    /// kubelet has made none of its own.
    fn end_proxied_call(&mut self, id: HookId, cookie: Cookie) -> bool {
        let Some(netns) = self.netns.get_mut(&cookie) else { return false };
        netns.proxied_calls.remove(&id);
        self.changes.netns.insert(cookie);
        let is_ending = self.pods.get(&netns.pod).is_some_and(|pod| pod.is_terminating);
        let is_the_hook = is_ending && netns.hooks.is_empty() && netns.answered.is_empty();
        netns.hooks.extend(is_the_hook.then_some((id, None)));
        is_the_hook
    }

    pub(super) fn end_hook(
        &mut self,
        id: HookId,
        cookie: Cookie,
        answered: Option<Answered>,
        now: Uptime,
    ) {
        let is_proxied =
            self.netns.get(&cookie).is_some_and(|netns| netns.proxied_calls.contains_key(&id));
        if is_proxied && !self.end_proxied_call(id, cookie) {
            return;
        }
        let run = answered.as_ref().map(|answered| answered.run.clone());
        if let Some(run) = &run {
            self.emit(Effect::GateOpened(run.clone()));
        }
        let Some(netns) = self.netns.get_mut(&cookie) else { return };
        if netns.hooks.remove(&id).is_none() {
            return;
        }
        self.changes.netns.insert(cookie);
        // To a pod that lives on, no connection comes too late.
        let is_ending = self.pods.get(&netns.pod).is_some_and(|pod| pod.is_terminating);
        netns.has_twin_ended |= answered.as_ref().is_some_and(|hook| hook.ends_twins(is_ending));
        netns.has_twin_ended &= !netns.hooks.is_empty();
        netns.answered.extend(answered.filter(|hook| is_ending && hook.run.outcome.ends_the_pod()));
        // What a running pod asks of its own gate says nothing of how it stops.
        let run = run.filter(|run| is_ending || !run.is_from_pod);
        let last = netns.pod.clone().zip(run.as_ref().map(LastHook::from));
        netns.unreported.extend(run);
        if netns.hooks.is_empty() && !netns.unreported.is_empty() {
            let runs = std::mem::take(&mut netns.unreported);
            self.emit(Effect::HooksEnded(runs));
        }
        if let Some((uid, last)) = last {
            self.change_pod(&uid, |pod| pod.last_hook = Some(LastHook { ended: now, ..last }));
        }
    }

    pub(super) fn release_hooks(&mut self, cookie: Cookie, reason: &str) {
        self.change(cookie, |netns| {
            let all = netns.hooks.values_mut().chain(netns.proxied_calls.values_mut());
            all.for_each(|release| *release = Some(reason.to_owned()));
        });
    }

    /// Once for a netns, so that a stranger can cause no flood.
    pub(super) fn note_unrecognised(&mut self, cookie: Cookie, problem: String) {
        let Some(netns) = self.netns.get_mut(&cookie) else { return };
        if netns.hooks.is_empty() && netns.unrecognised.is_none() {
            netns.unrecognised = Some(problem.clone());
            let pod = self.pods.get(&netns.pod).map_or(&netns.name, |pod| &pod.name).clone();
            self.emit(Effect::Misconfigured { pod, problem });
        }
    }

    pub(super) fn note_port_wanted(&mut self, cookie: Cookie) {
        let netns = self.netns.get_mut(&cookie).filter(|netns| netns.port_conflict.is_none());
        let Some(netns) = netns else { return };
        let port = self.setup.gate_port;
        let problem = format!(
            "a process in the pod was refused port {port}, because cni-drain's gate listens there; if its container fails, the gate gives the port up and the hook no longer waits: declare port {port} in that container's ports and do without the gate, or set the chart's gate.port to one that no app uses"
        );
        netns.port_conflict = Some(problem.clone());
        let pod = self.pods.get(&netns.pod).map_or(&netns.name, |pod| &pod.name).clone();
        self.changes.netns.insert(cookie);
        self.emit(Effect::Misconfigured { pod, problem });
    }

    /// Records a hook that kubelet must have called before this DEL, and that no agent answered.
    pub(super) fn note_missed(&mut self, drain: &Drain) {
        let netns = self.netns.get(&drain.netns_cookie);
        let Some(pod) = self.pod_of(drain).filter(|pod| pod.expects_hook) else { return };
        let was_answered =
            pod.last_hook.as_ref().is_some_and(|hook| pod.is_of_last_stop(hook, drain.ended));
        if was_answered || netns.is_some_and(|netns| !netns.hooks.is_empty()) {
            return;
        }
        let reason = netns
            .and_then(|netns| netns.unrecognised.clone().or_else(|| netns.gate_problems().next()))
            .or_else(|| pod.hook_problems.first().filter(|_| pod.hooks.is_empty()).cloned())
            .unwrap_or_else(|| "no agent answered the hook".to_owned());
        let run = GateRun {
            key: drain.key.clone(),
            name: pod.name.clone(),
            outcome: GateOutcome::Missed,
            reason: Some(reason),
            ended: drain.ended,
            ended_at_ms: drain.ended_at_ms,
            ..GateRun::default()
        };
        // Once for a pod, which may have more attachments.
        self.change_pod(&run.name.uid, |pod| pod.last_hook = Some(LastHook::from(&run)));
        self.emit(Effect::GateOpened(run.clone()));
        self.emit(Effect::HooksEnded(vec![run]));
    }
}
