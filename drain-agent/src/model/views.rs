//! Questions to the model. None changes it.

use std::{collections::HashSet, net::IpAddr};

use drain_api::{
    record::{Key, Sandbox},
    settings::{HoldPolicy, Settings},
    status::{GateState, SandboxStatus},
};

use super::{Cookie, Model, Part, Pod, Target, netns::Netns, parts::Progress};

impl Model {
    /// With no counts of flows, which are not the model's to know.
    pub fn status(&self) -> Vec<SandboxStatus> {
        let mut sandboxes = Vec::new();
        for (&cookie, netns) in &self.netns {
            let is_shielded = self.plan(cookie).is_some_and(|plan| plan.is_shielded);
            let (gate, gate_problems) = self.gate_status(netns);
            let workload = self.pods.get(&netns.pod).map(|pod| &pod.workload);
            let problem = |part: &Part| Some(netns.parts.get(part)?.problem()?.to_owned());
            for (ifname, attachment) in &netns.attachments {
                let Sandbox { key, name, netns: path, netns_cookie, .. } =
                    attachment.record.clone();
                let shield = Part::Shield { ifname: ifname.clone() };
                sandboxes.push(SandboxStatus {
                    key,
                    name,
                    netns: path,
                    netns_cookie,
                    flows: 0,
                    correction: 0,
                    held: attachment.is_held(),
                    workload: workload.cloned().unwrap_or_default(),
                    shielded: is_shielded && netns.parts.get(&shield) == Some(&Progress::Done),
                    gate,
                    gate_problems: gate_problems.clone(),
                    adopted: attachment.is_adopted(),
                    unreachable: problem(&Part::Access),
                    shield_problem: problem(&shield),
                });
            }
        }
        sandboxes.sort_by(|a, b| (&a.name, &a.key).cmp(&(&b.name, &b.key)));
        sandboxes
    }

    /// A sandbox's record, and what its DEL would go by.
    pub fn rules(&self, key: &Key) -> Option<(Sandbox, Settings, HoldPolicy)> {
        let netns = &self.netns[self.by_attachment.get(key)?];
        let record = &netns.attachments.get(&key.ifname)?.record;
        let policy = self.policy(record, self.pods.get(&netns.pod));
        Some((record.clone(), self.settings(record), policy))
    }

    /// One record of the netns, and its pod.
    pub fn pod_in(&self, cookie: Cookie) -> Option<(&Sandbox, &Pod)> {
        let netns = self.netns.get(&cookie)?;
        Some((&netns.attachments.values().next()?.record, self.pods.get(&netns.pod)?))
    }

    pub fn target(&self, cookie: Cookie) -> Option<Target> {
        Some(Target { path: self.netns.get(&cookie)?.path.clone(), cookie })
    }

    pub fn targets(&self) -> impl Iterator<Item = Target> {
        self.netns.iter().map(|(&cookie, netns)| Target { path: netns.path.clone(), cookie })
    }

    /// Whether the agent has opened this netns.
    pub fn has_opened(&self, cookie: Cookie) -> bool {
        self.netns.get(&cookie).is_some_and(|netns| netns.has_done(&Part::Access))
    }

    pub fn has_ended(&self, record: &Sandbox) -> bool {
        self.ended
            .get(record.netns_cookie, &record.key.ifname)
            .is_some_and(|end| end.id == record.key.id)
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.by_attachment.keys()
    }

    /// The pods that exist, or have a sandbox that has outlived them.
    pub fn pod_uids(&self) -> HashSet<String> {
        self.pods.uids().cloned().collect()
    }

    /// A pod that may configure its own network could give itself a neighbour's address.
    pub fn is_anothers_address(&self, cookie: Cookie, address: &IpAddr) -> bool {
        let has_it = |netns: &Netns| {
            self.pods.get(&netns.pod).is_some_and(|pod| pod.addresses.contains(address))
        };
        !self.netns.get(&cookie).is_some_and(has_it) && self.netns.values().any(has_it)
    }

    pub fn has_filters(&self, cookie: Cookie) -> bool {
        self.netns.get(&cookie).is_some_and(Netns::has_filters)
    }

    /// The interfaces to which the gate's filters have been attached.
    pub fn filtered_interfaces(&self, cookie: Cookie) -> Vec<String> {
        let parts = self.netns.get(&cookie).into_iter().flat_map(|netns| &netns.parts);
        let ifname = |part: (&Part, &Progress)| match part {
            (Part::Filters { ifname }, Progress::Done) => Some(ifname.clone()),
            _ => None,
        };
        parts.filter_map(ifname).collect()
    }

    /// What may add a qdisc to the pod's interface, and would fail if ours were there.
    pub fn qdisc_user(&self, cookie: Cookie) -> Option<&'static str> {
        let pod = self.pod_in(cookie)?.1;
        let class = pod.runtime_class.as_ref();
        if class.is_some_and(|class| !self.setup.runtime_classes.contains(class)) {
            return Some("the pod's runtime, whose class is not in gate.runtimeClasses");
        }
        pod.may_add_qdisc.then_some("a container that has NET_ADMIN")
    }

    pub fn has_running_hook(&self, cookie: Cookie) -> bool {
        self.netns.get(&cookie).is_some_and(|netns| !netns.hooks.is_empty())
    }

    pub fn running_hooks(&self) -> usize {
        self.netns.values().map(|netns| self.hooks_in(netns)).sum()
    }

    /// A proxied call is likely a hook only where one is due, or has no other way to come.
    fn hooks_in(&self, netns: &Netns) -> usize {
        let pod = self.pods.get(&netns.pod);
        let may_be_hooks = pod.is_some_and(|pod| pod.is_terminating || pod.has_sidecar);
        netns.hooks.len() + if may_be_hooks { netns.proxied_calls.len() } else { 0 }
    }

    fn gate_status(&self, netns: &Netns) -> (GateState, Vec<String>) {
        let mut problems = self.pods.get(&netns.pod).map(Pod::problems).unwrap_or_default();
        let listener = netns.parts.get(&Part::Listener);
        problems.extend(netns.gate_problems());
        let state = match listener {
            Some(Progress::Done) if self.hooks_in(netns) == 0 => GateState::Listening,
            Some(Progress::Done) => GateState::Holding,
            Some(Progress::Trying(None)) => GateState::None,
            None if problems.is_empty() => GateState::None,
            _ => GateState::Failed,
        };
        (state, problems)
    }
}
