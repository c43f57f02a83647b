//! Opens and closes each sandbox's gate, and gives a running hook what it needs from the node.

use std::net::SocketAddr;

use drain_core::{
    flow::Flow,
    protocol::Fault,
    record::{Key, Sandbox},
    settings::Policy,
};
use drain_ebpf::{Event, Origin};

use super::{Node, Pod, Shared, Tracked};
use crate::{
    gate::{Answered, Config, Listener},
    metrics::METRICS,
    views::GateState,
};

/// What a hook needs to know of its sandbox.
pub struct Gated {
    pub record: Sandbox,
    pub pod: Pod,
    pub is_opted_out: bool,
}

impl Node {
    pub fn gate_config(&self) -> &Config {
        &self.gate_config
    }

    pub fn gated(&self, netns: u64) -> Option<Gated> {
        let tracked = self.sandboxes.values().find(|tracked| {
            tracked.record.netns_cookie == netns && matches!(tracked.gate, Some(Ok(_)))
        })?;
        let is_opted_out = self.policy(tracked) == Policy::OptedOut;
        Some(Gated { record: tracked.record.clone(), pod: tracked.pod.clone()?, is_opted_out })
    }

    pub fn listener(&mut self, netns: u64) -> Option<&mut Listener> {
        let in_netns =
            self.sandboxes.values_mut().filter(|tracked| tracked.record.netns_cookie == netns);
        in_netns.filter_map(|tracked| tracked.gate.as_mut()?.as_mut().ok()).next()
    }

    /// Changes the listener, and then tells eBPF whether arrivals are wanted.
    pub fn update_listener(&mut self, netns: u64, change: impl FnOnce(&mut Listener)) {
        self.listener(netns).map(change);
        self.write_watch(netns);
    }

    pub fn running_gates(&self) -> usize {
        self.sandboxes
            .values()
            .filter_map(|tracked| Some(tracked.gate.as_ref()?.as_ref().ok()?.running))
            .sum()
    }

    pub fn origin(&self, local: SocketAddr, peer: SocketAddr) -> Option<Origin> {
        self.maps.origin(local, peer)
    }

    pub fn origin_cgroup(&self, flow: &Flow) -> u64 {
        self.maps.flow(flow.cookie).map_or(0, |entry| entry.origin_cgroup)
    }

    pub fn events_lost(&self) -> u64 {
        self.maps.faults().ring_full
    }

    pub fn record_gate(&mut self, netns: u64, answered: Answered) {
        let run = &answered.run;
        run.log();
        METRICS.count_gate(run);
        if let Some(notice) = run.notice() {
            self.notify(notice);
        }
        self.gate_runs.put(run.clone());
        if run.outcome.ends_the_pod() {
            self.update_listener(netns, |listener| listener.answered.push(answered));
        }
    }

    pub(super) fn sync_gate(&mut self, key: &Key) {
        let Some(tracked) = self.sandboxes.get(key) else { return };
        let record = tracked.record.clone();
        let is_wanted =
            tracked.gate.is_none() && tracked.pod.as_ref().is_some_and(|pod| !pod.hooks.is_empty());
        let Some(shared) = self
            .this
            .upgrade()
            .filter(|_| is_wanted && self.listener(record.netns_cookie).is_none())
        else {
            return;
        };
        let opened = Listener::open(Shared(shared), &record, self.gate_config.port).and_then(
            |(listener, addresses)| {
                addresses
                    .into_iter()
                    .try_for_each(|ip| self.maps.add_gated(ip, record.netns_cookie))?;
                Ok(listener)
            },
        );
        let opened = opened.map_err(|error| {
            format!("cannot listen on port {} in the pod: {error:#}", self.gate_config.port)
        });
        if let Err(problem) = &opened {
            METRICS.fault(Fault::Gate, format_args!("{}: {problem}", record.name));
            self.notify(super::Notice {
                pod: record.name,
                is_warning: true,
                reason: "GateFailed",
                message: problem.clone(),
            });
        }
        self.sandboxes.entry(key.clone()).and_modify(|tracked| tracked.gate = Some(opened));
    }

    pub(super) fn close_gate(&mut self, tracked: &mut Tracked) {
        let Some(opened) = tracked.gate.take() else { return };
        self.maps.remove_gated_where(|netns| netns == tracked.record.netns_cookie);
        let Ok(listener) = opened else { return };
        let late = listener.runs_with_late_arrivals();
        // Each container's hook saw the same connections.
        if let Some(worst) = late.iter().max_by_key(|run| run.late_connections) {
            METRICS.gate_late_connections.inc_by(worst.late_connections);
            self.notify(worst.late_notice());
        }
        late.into_iter().for_each(|run| self.gate_runs.amend(run));
    }

    pub(super) fn release_gate(&mut self, key: &Key, reason: &str) -> bool {
        match self.sandboxes.get_mut(key).and_then(|tracked| tracked.gate.as_mut()) {
            Some(Ok(listener)) if listener.running > 0 => {
                listener.release = Some(reason.to_owned());
                true
            }
            _ => false,
        }
    }

    pub(super) fn note_arrival(&mut self, event: &Event) {
        if let Some(listener) = self.listener(event.netns_cookie) {
            listener.arrivals.note(event.origin_cgroup, event.port as u16);
        }
    }

    pub(super) fn hook_warnings(&self, pod: &Pod) -> Vec<String> {
        let bad_parameters =
            pod.hooks.iter().flat_map(|hook| self.gate_config.defaults.with_query(&hook.query).1);
        bad_parameters.map(|warning| format!("preStop hook: {warning}")).collect()
    }

    pub(super) fn gate_status(&self, tracked: &Tracked) -> (GateState, Vec<String>) {
        let mut problems = tracked.pod.as_ref().map_or(Vec::new(), |pod| {
            [pod.hook_problems.clone(), self.hook_warnings(pod)].concat()
        });
        let state = match &tracked.gate {
            Some(Ok(listener)) if listener.running > 0 => GateState::Holding,
            Some(Ok(_)) => GateState::Listening,
            Some(Err(problem)) => {
                problems.push(problem.clone());
                GateState::Failed
            }
            None if problems.is_empty() => GateState::None,
            None => GateState::Failed,
        };
        (state, problems)
    }
}
