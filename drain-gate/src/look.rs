//! What a rule is given at each look, and what it gives back.

use std::time::Duration;

use drain_api::{
    flow::Connection,
    gate::{GateOutcome, HeldBy, HeldOn, PeerKind, Unproved},
    tcp::Flow,
    time::Uptime,
};
use drain_pod::{limits::Limits, parameters::Parameters};
use drain_wire::arrivals::Source;

use crate::{HookFacts, snapshot::Snapshot};

pub struct Look<'a> {
    pub parameters: &'a Parameters,
    pub limits: Limits,
    pub started: Uptime,
    /// Durations are counted from the start of the hook.
    pub now: Duration,
    pub snapshot: &'a Snapshot,
    pub facts: &'a HookFacts,
    /// Whether the filters saw the hook's SYN. `None` if there are none, or it never came their way.
    pub filters_saw_hook: Option<bool>,
    /// Whether a GOAWAY or a header may be inserted.
    pub may_insert: bool,
    pub has_cloud_balancer: bool,
}

impl Look<'_> {
    pub fn since_start(&self, at: Uptime) -> Duration {
        at.since(self.started)
    }

    /// When nothing will have arrived for `quiet`, if nothing more does.
    pub fn quiet_at(&self) -> Duration {
        let last = self.snapshot.traffic.last;
        last.map_or(Duration::ZERO, |last| self.since_start(last + self.parameters.quiet))
    }

    /// The next moment at which time alone could end the wait.
    pub fn next_milestone(&self) -> Duration {
        let (traffic, quiet) = (&self.snapshot.traffic, self.parameters.quiet);
        let ends =
            [traffic.last_connection + quiet, traffic.last_new + quiet, traffic.expected_until];
        let others = [self.quiet_at(), quiet, self.limits.min, self.limits.sleep];
        let milestones = ends.map(|at| self.since_start(at)).into_iter().chain(others);
        milestones.filter(|&at| at > self.now).fold(self.limits.timeout, Duration::min)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Judgement {
    /// `None` while the wait goes on.
    pub outcome: Option<GateOutcome>,
    pub unproved: Vec<Unproved>,
    pub held: Option<Held>,
    pub busy_connections: usize,
    /// The first few busy connections.
    pub busy: Vec<Connection>,
}

impl Judgement {
    /// For a hook that can prove nothing.
    pub fn of_sleep(look: &Look<'_>, why: Unproved) -> Self {
        let outcome = (look.now >= look.limits.sleep).then_some(GateOutcome::Slept);
        Self { outcome, unproved: vec![why], ..Self::default() }
    }

    /// Adds a reason not to end before the sleep, and the flow that gives it.
    pub fn doubt(&mut self, why: Unproved, flow: Option<&Flow>, look: &Look<'_>) {
        if let Some(flow) = flow.filter(|_| self.unproved.is_empty()) {
            self.held = Some(Held::new(HeldBy::Connection, Some((flow, why))));
        }
        self.unproved.push(why);
        self.outcome = match self.outcome {
            _ if look.now < look.limits.sleep => None,
            Some(GateOutcome::Drained) => Some(GateOutcome::Slept),
            same => same,
        };
    }

    pub fn with_busy<'a>(flows: impl Iterator<Item = &'a Flow>) -> Self {
        let mut connections = flows.map(Flow::connection);
        let busy = Vec::from_iter(connections.by_ref().take(Connection::LISTED));
        Self { busy_connections: busy.len() + connections.count(), busy, ..Self::default() }
    }
}

/// What a hook is waiting for.
#[derive(Clone, Copy, Debug)]
pub struct Held {
    pub by: HeldBy,
    pub flow: Option<Connection>,
    /// The flow's socket, and why it is not settled.
    pub unsettled: Option<(u64, Unproved)>,
}

impl Held {
    pub fn new(by: HeldBy, flow: Option<(&Flow, Unproved)>) -> Self {
        let unsettled = flow.map(|(flow, why)| (flow.cookie, why));
        Self { by, flow: flow.map(|(flow, _)| flow.connection()), unsettled }
    }

    /// `None` unless traffic to one port is the cause.
    pub fn on(&self, snapshot: &Snapshot, unproved: &[Unproved]) -> Option<HeldOn> {
        let (source, why) = match self.flow.zip(self.unsettled) {
            Some((flow, (cookie, why))) => {
                (Source::tcp(snapshot.from_node.contains(&cookie).into(), flow.local.port()), why)
            }
            None => {
                let of_arrivals = [Unproved::Arrivals, Unproved::SparseArrivals];
                let why = of_arrivals.into_iter().find(|why| unproved.contains(why))?;
                (snapshot.traffic.expected_at?, why)
            }
        };
        let served = snapshot.tcp_ports.iter().chain(&snapshot.udp_ports).copied();
        let others =
            std::collections::BTreeSet::from_iter(served.filter(|&port| port != source.port));
        Some(HeldOn {
            port: source.port,
            is_udp: source.is_udp,
            peer: if source.cgroup == 0 { PeerKind::Network } else { PeerKind::Node },
            why,
            has_other_port: !others.is_empty(),
            other_port: others.first().copied().filter(|_| others.len() == 1),
        })
    }
}
