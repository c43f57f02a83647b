//! What a termination cost: eBPF's counts, and what the model knows of the pod.

use std::time::Duration;

use drain_api::{
    doubt::Doubt,
    drain::Drain,
    gate::GateOutcome,
    termination::{Cost, PreStop, SleepUse, Timeline},
    time::{Uptime, millis},
};
use drain_gate::{Failures, Scope};
use drain_pod::{destination::Endpoints, hooks::GateHook};

use super::{Cookie, Model, Part, Pod, netns::Netns};

/// Puts eBPF's counts into the record, before it is given to the model.
pub fn note_failures(drain: &mut Drain, failures: Failures) {
    drain.cost.timeline.last_arrival_at_ms = failures.last_used.map(|last| wall_clock(drain, last));
    drain.cost.requests_cut = Some(failures.requests_cut);
    drain.cost.requests_dropped = failures.requests_dropped;
    drain.cost.connections_refused = Some(failures.connections_refused);
    drain.cost.refusals_in_doubt = failures.refusals_in_doubt;
    drain.cost.doubts = Some(failures.doubts);
    drain.cost.connections_cut = Some(failures.connections_cut);
    (drain.cost.protocols, drain.cost.cut_protocols) = (failures.protocols, failures.cut_protocols);
}

fn wall_clock(drain: &Drain, at: Uptime) -> u64 {
    drain.ended_at_ms.saturating_sub(millis(drain.ended.since(at)))
}

impl Model {
    pub fn scope(&self, cookie: Cookie, kubelet_cgroup: u64) -> Scope {
        let scope = Scope { kubelet_cgroup, gate_port: self.setup.gate_port, ..Scope::default() };
        let Some((_, pod)) = self.pod_in(cookie) else { return scope };
        let ports_of = |hook: &GateHook| self.setup.gate_defaults.with_query(&hook.query).0.ports;
        let named = Vec::from_iter(pod.hooks.iter().chain(&pod.inner_hook).map(ports_of));
        let hook_ports = if named.iter().any(Vec::is_empty) { Vec::new() } else { named.concat() };
        Scope { hints: pod.hints.clone(), hook_ports, ..scope }
    }

    /// A deletion's time may be when we heard of it, which is up to 2 s after kubelet did.
    pub fn earliest_sigterm(&self, drain: &Drain) -> Option<Uptime> {
        const LEAD_MS: u64 = 2000;

        let since_deletion = drain.ended_at_ms.saturating_sub(self.pod_of(drain)?.deleted_at_ms?);
        Some(drain.ended - Duration::from_millis(since_deletion + LEAD_MS))
    }

    /// The pod whose sandbox this was, also if no agent ran when it ended.
    pub(super) fn pod_of(&self, drain: &Drain) -> Option<&Pod> {
        let netns = self.netns.get(&drain.netns_cookie);
        netns.and_then(|netns| self.pods.get(&netns.pod)).or_else(|| self.pods.find(&drain.name))
    }

    /// To be called while the attachment is still tracked.
    pub(super) fn complete_cost(&self, drain: &mut Drain) {
        let counted = std::mem::take(&mut drain.cost);
        let (netns, pod) = (self.netns.get(&drain.netns_cookie), self.pod_of(drain));
        let others =
            |netns: &Netns| netns.attachments.keys().any(|ifname| *ifname != drain.key.ifname);
        let workload = pod.map(|pod| pod.workload.clone()).unwrap_or_default();
        if netns.is_some_and(others) {
            return *drain.cost = Cost { workload, is_partial: true, ..Cost::default() };
        }
        let mut timeline = Timeline {
            containers_ended_at_ms: Some(drain.ended_at_ms.saturating_sub(drain.waited_ms)),
            hold_ended_at_ms: Some(drain.ended_at_ms),
            ..Timeline::default()
        };
        let Some(pod) = pod else { return drain.cost.timeline = timeline };
        let hook = pod.last_hook.as_ref().filter(|hook| pod.is_of_last_stop(hook, drain.ended));
        (timeline.deleted_at_ms, timeline.sigkill) = (pod.deleted_at_ms, pod.was_killed);
        timeline.last_arrival_at_ms = counted.timeline.last_arrival_at_ms;
        timeline.hook_answered_at_ms = hook
            .filter(|hook| hook.summary.outcome != GateOutcome::Missed)
            .map(|hook| wall_clock(drain, hook.ended));

        // With no netns, the agent before this one did the counting.
        let has_done = |part: Part| netns.is_none_or(|netns| netns.has_done(&part));
        let was_counted = pod.is_terminating && has_done(Part::Meter) && self.setup.has_shield;
        let saw_refusals = was_counted && has_done(pod.refusals(&drain.key.ifname));
        let gate = hook.map(|hook| hook.summary.clone());
        let sleep = pod.sleep_ms.zip(pod.deleted_at_ms).filter(|_| gate.is_none() && was_counted);
        let sleep = sleep.map(|(sleep_ms, deleted)| {
            timeline.hook_answered_at_ms =
                timeline.containers_ended_at_ms.min(deleted.checked_add(sleep_ms));
            SleepUse::new(
                sleep_ms,
                timeline.last_arrival_at_ms.unwrap_or(0).saturating_sub(deleted),
            )
        });
        drain.name.uid.clone_from(&pod.name.uid);
        *drain.cost = Cost {
            workload,
            is_partial: false,
            requests_cut: counted.requests_cut.filter(|_| was_counted),
            requests_dropped: counted.requests_dropped,
            connections_refused: counted.connections_refused.filter(|_| saw_refusals),
            connections_cut: counted.connections_cut.filter(|_| was_counted),
            protocols: counted.protocols,
            cut_protocols: counted.cut_protocols,
            was_followed: netns.is_some_and(Netns::has_filters),
            was_forced: pod.is_forced,
            do_hooks_differ: pod.do_hooks_differ,
            left_alone_because: pod.left_alone_because.clone(),
            grace_seconds: pod.spec_grace_seconds,
            gate_port: Some(self.setup.gate_port),
            timeline,
            pre_stop: if gate.is_some() { PreStop::Gate } else { pod.pre_stop },
            label: pod.label.clone(),
            sleep,
            moved: netns
                .and_then(|netns| netns.moved.as_deref().cloned())
                .filter(|_| gate.is_none()),
            gate,
            refusals_in_doubt: counted.refusals_in_doubt,
            doubts: counted.doubts,
            template: pod.template.clone(),
        };
        let has_never_served = drain.connections_accepted == Some(0) && !pod.declares_udp;
        let endpoints = netns.and_then(|netns| netns.endpoints.as_ref());
        drain.cost.doubts = Some(doubts(&drain.cost, has_never_served, endpoints));
    }
}

/// Adds what the model knows to the doubts that the traffic has left in `cost`.
fn doubts(cost: &Cost, has_never_served: bool, endpoints: Option<&Endpoints>) -> Vec<Doubt> {
    /// SIGTERM comes a little after the hook's end, whose time is not exact for a sleep.
    const MARGIN_MS: u64 = 1000;

    let Timeline { deleted_at_ms, hook_answered_at_ms, last_arrival_at_ms, .. } = cost.timeline;
    if has_never_served && last_arrival_at_ms.is_none() {
        return Vec::new();
    }
    if cost.requests_cut.and(cost.connections_refused).is_none() {
        return vec![Doubt::NotMeasured];
    }
    let mut doubts = cost.doubts.clone().unwrap_or_default();
    // A server that has not been told to stop closes a connection only when that is done.
    let sigterm_at_ms = hook_answered_at_ms.or(deleted_at_ms).unwrap_or(0);
    if cost.connections_cut == Some(0) && last_arrival_at_ms < sigterm_at_ms.checked_sub(MARGIN_MS)
    {
        doubts.retain(|doubt| *doubt != Doubt::Unreadable);
    }
    doubts.extend(match endpoints {
        _ if !cost.was_followed => Some(Doubt::NotFollowed),
        _ if last_arrival_at_ms.is_none() => None,
        Some(Endpoints::Ready) => None,
        Some(Endpoints::Lacking(service)) => Some(Doubt::NoEndpoint { service: service.clone() }),
        Some(Endpoints::Unknown) | None => Some(Doubt::EndpointsUnknown),
    });
    doubts.sort();
    doubts.dedup();
    doubts
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_count_is_exact_only_if_all_that_clients_tried_was_seen() {
        let unreadable = json!([{"why": "unreadable"}]);
        let used_at = |at_ms: u64| json!({"hookAnsweredAtMs": 9000, "lastArrivalAtMs": at_ms});
        let (ready, lacking) = (Some(&Endpoints::Ready), Endpoints::Lacking("web".to_owned()));
        let outage = Doubt::NoEndpoint { service: "web".to_owned() };
        for (fields, has_never_served, endpoints, expected) in [
            (json!({}), false, ready, None),
            (json!({}), false, None, Some(Doubt::EndpointsUnknown)),
            (json!({}), false, Some(&lacking), Some(outage)),
            (json!({"timeline": {}}), false, Some(&lacking), None),
            (json!({"followed": false}), true, ready, Some(Doubt::NotFollowed)),
            (json!({"followed": false, "timeline": {}}), false, None, Some(Doubt::NotFollowed)),
            (json!({"requestsCut": null, "timeline": {}}), true, None, None),
            (json!({"connectionsRefused": null}), false, ready, Some(Doubt::NotMeasured)),
            (json!({"doubts": unreadable}), false, ready, None),
            (
                json!({"doubts": unreadable, "connectionsCut": 1}),
                false,
                ready,
                Some(Doubt::Unreadable),
            ),
            (
                json!({"doubts": unreadable, "timeline": used_at(9000)}),
                false,
                ready,
                Some(Doubt::Unreadable),
            ),
        ] {
            let mut all = json!({"requestsCut": 0, "connectionsRefused": 0, "connectionsCut": 0, "followed": true, "timeline": used_at(1000)});
            let (Value::Object(entries), Value::Object(more)) = (&mut all, fields.clone()) else {
                panic!()
            };
            entries.extend(more);
            let found = doubts(&serde_json::from_value(all).unwrap(), has_never_served, endpoints);
            assert_eq!(found, Vec::from_iter(expected), "{fields}");
        }
    }

    #[test]
    fn the_plugin_and_ebpf_agree_on_what_is_no_loss() {
        assert_eq!(drain_core::verdict::TLS_ALERTS, drain_wire::endings::TLS_ALERTS);
    }
}
