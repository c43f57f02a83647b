//! One run of a hook, from kubelet's request to the answer.

use std::{collections::HashSet, io, time::Duration};

use drain_core::{
    diag::{self, Diag},
    flow::{Flow, State},
    gate::{Blocker, Gate, is_busy},
    netns::Netns,
    protocol::Fault,
    record::Sandbox,
    time::{Uptime, millis, unix_millis},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::oneshot,
    time,
};

use super::{
    Answered, GateOutcome, GateRun,
    arrivals::Filter,
    run::{Connection, HeldBy},
};
use crate::{
    metrics::METRICS,
    node::{Errand, Gated, Hook, Shared},
};

const API_PATIENCE: Duration = Duration::from_secs(2);

struct Session<'a> {
    node: &'a Shared,
    netns: u64,
    filter: Filter,
    started: Uptime,
    run: GateRun,
}

/// Waits for the gate to open, and then writes `answer`.
pub async fn run(
    node: &Shared,
    netns: u64,
    hook: &Hook,
    kubelet_cgroup: u64,
    stream: &mut TcpStream,
    answer: &[u8],
) {
    let Some(mut session) = Session::begin(node, netns, hook, kubelet_cgroup) else { return };
    let hung_up =
        async { while stream.read(&mut [0; 256]).await.is_ok_and(|length| length > 0) {} };
    let (outcome, reason) = tokio::select! {
        end = session.wait() => end,
        () = hung_up => (GateOutcome::Deadline, Some("kubelet stopped waiting".to_owned())),
    };
    // The answer goes first: an agent that is stopping exits when its last session ends.
    let _ = stream.write_all(answer).await;
    session.record(outcome, reason);
}

impl<'a> Session<'a> {
    fn begin(shared: &'a Shared, netns: u64, hook: &Hook, kubelet_cgroup: u64) -> Option<Self> {
        let mut node = shared.lock();
        let run = GateRun::new(&node.gated(netns)?.record);
        let config = node.gate_config();
        let filter = Filter {
            kubelet_cgroup,
            gate_port: config.port,
            parameters: config.defaults.with_query(&hook.query).0,
        };
        node.update_listener(netns, |listener| listener.running += 1);
        Some(Self { node: shared, netns, filter, started: Uptime::now(), run })
    }

    async fn wait(&mut self) -> (GateOutcome, Option<String>) {
        if self.is_surely_not_deleting().await {
            return (GateOutcome::NotDeleting, None);
        }
        let parameters = self.filter.parameters.clone();
        let mut gate = Gate::new(parameters.clone());
        let mut last_arrival = self.started;
        let mut events_lost = self.node.lock().events_lost();
        loop {
            let Some(gated) = self.node.lock().gated(self.netns) else {
                return (GateOutcome::Unknown, None);
            };
            if gated.is_opted_out {
                return (GateOutcome::OptedOut, None);
            }
            let began = Uptime::now();
            let inbound = match self.inbound_flows(gated.record.clone()).await {
                Ok(flows) => flows,
                Err(error) => {
                    let problem = format!("cannot read the pod's sockets: {error}");
                    METRICS.fault(Fault::Gate, format_args!("{}: {problem}", gated.record.name));
                    return (GateOutcome::Unknown, Some(problem));
                }
            };
            self.run.set_busy(inbound.iter().filter(|flow| is_busy(flow, &parameters)));

            let release = {
                let mut node = self.node.lock();
                // An event that found the ring full may have been an arrival here.
                if std::mem::replace(&mut events_lost, node.events_lost()) != events_lost {
                    last_arrival = Uptime::now();
                }
                node.listener(self.netns).and_then(|listener| {
                    last_arrival = last_arrival.max(listener.arrivals.tally(&self.filter).last);
                    listener.release.clone()
                })
            };
            if let Some(reason) = release.or(gated.pod.release) {
                return (GateOutcome::Released, Some(reason));
            }
            let Some(blocker) =
                gate.blocker(self.started.elapsed(), last_arrival.since(self.started), &inbound)
            else {
                return (
                    if self.run.busy_connections == 0 {
                        GateOutcome::Drained
                    } else {
                        GateOutcome::Busy
                    },
                    None,
                );
            };
            (self.run.held_by, self.run.held_by_flow) = match blocker {
                Blocker::Arrivals => (Some(HeldBy::Arrivals), None),
                Blocker::Min => (Some(HeldBy::Min), None),
                Blocker::Request(flow) => (Some(HeldBy::Request), Some(Connection::of(flow))),
            };

            let timeout = self.started
                + parameters.timeout_within(Duration::from_secs(gated.pod.grace_seconds));
            if timeout.remaining().is_zero() {
                return (GateOutcome::Deadline, None);
            }
            let milestones =
                [timeout, last_arrival + parameters.quiet, self.started + parameters.min];
            time::sleep(
                milestones
                    .map(Uptime::remaining)
                    .into_iter()
                    .filter(|left| !left.is_zero())
                    .fold(diag::tick(began.elapsed()), Duration::min),
            )
            .await;
        }
    }

    /// kubelet can hear of a deletion before our watch does, so a "no" is checked with the API
    /// server. In doubt the gate holds: a late restart costs less than failed requests.
    async fn is_surely_not_deleting(&self) -> bool {
        let running = |gated: Gated| (!gated.pod.is_terminating).then_some(gated.pod.name);
        let Some(name) = self.node.lock().gated(self.netns).and_then(running) else { return false };
        let (refreshed, done) = oneshot::channel();
        self.node.lock().send_errand(Errand::Refresh(name, refreshed));
        matches!(time::timeout(API_PATIENCE, done).await, Ok(Ok(())))
            && self.node.lock().gated(self.netns).and_then(running).is_some()
    }

    async fn inbound_flows(&self, record: Sandbox) -> io::Result<Vec<Flow>> {
        let snapshot = move || {
            let netns =
                Netns::reopen(&record.netns, record.netns_cookie).map_err(io::Error::other)?;
            netns.enter(Diag::open)?.snapshot(&[State::Listen])
        };
        let mut flows = tokio::task::spawn_blocking(snapshot).await??;
        let listening: HashSet<_> = flows
            .iter()
            .filter(|flow| flow.state == State::Listen)
            .map(|flow| flow.local.port())
            .collect();
        let node = self.node.lock();
        flows.retain(|flow| {
            let port = flow.local.port();
            flow.is_live()
                && listening.contains(&port)
                && self.filter.counts(node.origin_cgroup(flow), port)
        });
        Ok(flows)
    }

    fn record(&self, outcome: GateOutcome, reason: Option<String>) {
        let waited_ms = millis(self.started.elapsed());
        let run = GateRun {
            outcome,
            reason,
            waited_ms,
            ended_at_ms: unix_millis(),
            ended: Uptime::now(),
            ..self.run.clone()
        };
        let mut node = self.node.lock();
        let arrivals_by_then = node
            .listener(self.netns)
            .map_or(0, |listener| listener.arrivals.tally(&self.filter).connections);
        node.record_gate(
            self.netns,
            Answered { run, filter: self.filter.clone(), arrivals_by_then },
        );
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.node.lock().update_listener(self.netns, |listener| {
            listener.running = listener.running.saturating_sub(1)
        });
    }
}
