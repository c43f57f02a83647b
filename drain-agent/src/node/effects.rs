//! Carries out the model's effects. Slow ones go to a worker, which sends the result back.

use std::{
    io,
    net::{IpAddr, TcpListener},
    sync::Arc,
};

use anyhow::{Context, bail};
use drain_api::{record::PodName, time::unix_millis};
use drain_core::{netns::Netns, protocol::Fault};
use drain_gate::Answered;
use tokio::task::AbortHandle;

use super::{
    Message, Node,
    presence::{self, Presence},
};
use crate::{
    ebpf::BindWatch,
    gate::{self, Listener, Site},
    journal::Notice,
    model::{Cookie, Effect, Input, Part, Pod, Target},
};

/// It ends when this is dropped.
pub struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Node {
    pub(super) fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Start(target, Part::Access) => self.probe(target),
            Effect::Start(target, Part::Listener) => self.listen(target),
            Effect::Start(target, Part::Follow) => self.follow(target),
            Effect::Start(target, part @ (Part::Shield { .. } | Part::Refusals { .. })) => {
                self.attach_shield(target, part);
            }
            Effect::Start(target, Part::Filters { ifname }) => self.attach_filters(target, ifname),
            // The tc programs go with their interface, and are idle once the maps ask for nothing.
            Effect::Stop(
                _,
                Part::Access | Part::Filters { .. } | Part::Shield { .. } | Part::Refusals { .. },
            ) => {}
            Effect::Stop(cookie, Part::Listener) => {
                self.listeners.remove(&cookie);
                self.had_filters_put_back.remove(&cookie);
                self.stop_counting_arrivals(cookie);
            }
            Effect::Start(target, Part::Mover) => {
                self.start_task(target.cookie, Part::Mover, |pod, context| async move {
                    gate::move_clients(target, &pod, &context).await
                })
            }
            Effect::Start(Target { cookie, .. }, Part::Endpoints) => {
                self.start_task(cookie, Part::Endpoints, |pod, context| async move {
                    gate::follow_endpoints(cookie, &pod, &context).await
                })
            }
            Effect::Stop(cookie, part @ (Part::Mover | Part::Endpoints)) => {
                drop(self.tasks.remove(&(cookie, part)))
            }
            Effect::Start(target, Part::Meter) => {
                self.handle.tell(Message::StartMeter(target.cookie))
            }
            Effect::Stop(cookie, Part::Meter | Part::Follow) => self.stop_counting_arrivals(cookie),
            Effect::Failed { pod, part, problem } => self.report_failure(pod, &part, problem),
            Effect::SaveRecord(record) => self.records.save_sandbox(&record),
            Effect::RemoveRecord(key) => self.records.remove_sandbox(&key),
            Effect::SavePod(key, pod) => self.records.save_pod(&key, &pod),
            Effect::RemovePod(key) => self.records.remove_pod(&key),
            Effect::Drained(drain) => self.journal.record_drain(drain),
            Effect::PodEnded { uid, was_killed, is_gone } => {
                self.journal.record_pod_end(&uid, was_killed, is_gone.then(unix_millis))
            }
            Effect::Reaped(drain) => {
                self.metrics.reaped.inc();
                self.journal.record_drain(drain);
            }
            Effect::GateOpened(run) => self.journal.record_gate(run),
            Effect::HooksEnded(runs) => self.journal.record_hooks_ended(runs),
            Effect::Misconfigured { pod, problem } => {
                self.metrics.fault(Fault::Gate, format_args!("{pod}: {problem}"));
                self.journal.notify(Notice::BadHooks { pod, problems: vec![problem] });
            }
            Effect::CountLate(cookie, answered) => self.count_late(cookie, answered),
        }
    }

    fn probe(&self, target: Target) {
        let handle = self.handle.clone();
        self.netns_worker.run(move |_| {
            handle.tell(Message::Probed(target.cookie, presence::probe(&target, false)))
        });
    }

    pub(super) fn on_probed(&mut self, cookie: Cookie, presence: Presence) {
        let result = match presence {
            Presence::Open => Ok(()),
            Presence::Unreachable(problem) => Err(problem),
            Presence::Gone => {
                self.note_gone(cookie);
                // Only a sandbox that a DEL is holding is still there to hear this.
                Err("its netns has gone".to_owned())
            }
        };
        self.apply(Input::Tried { cookie, part: Part::Access, result });
    }

    fn listen(&self, target: Target) {
        let (handle, port, cookie) = (self.handle.clone(), self.gate.port, target.cookie);
        self.netns_worker.run(move |bind_watch| {
            // The pod's cgroup is older than its netns.
            bind_watch.iter_mut().for_each(BindWatch::renew);
            let bound = open(&target).and_then(|netns| match gate::bind(&netns, port) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => bail!(
                    "{error}; if the app needs it, declare it in the container's ports and do without the gate, or set the chart's gate.port to one that no app uses"
                ),
                bound => Ok(bound?),
            });
            handle.tell(Message::Bound(cookie, bound));
        });
    }

    pub(super) fn on_bound(
        &mut self,
        cookie: Cookie,
        bound: anyhow::Result<(TcpListener, Vec<IpAddr>)>,
    ) {
        let port = self.gate.port;
        let result = bound
            .and_then(|(socket, addresses)| self.serve(cookie, socket, addresses))
            .map_err(|error| format!("cannot listen on port {port} in the pod: {error:#}"));
        self.apply(Input::Tried { cookie, part: Part::Listener, result });
    }

    fn serve(
        &mut self,
        cookie: Cookie,
        socket: TcpListener,
        mut addresses: Vec<IpAddr>,
    ) -> anyhow::Result<()> {
        self.read_requests(cookie, &mut addresses)?;
        let address = addresses.first().map(|&ip| (ip, self.gate.port).into());
        // The agent's own bind is among them, and must not be taken for an app's.
        self.read_events();
        let site = Site { cookie, address };
        self.listeners.insert(cookie, Listener::serve(socket, site, self.gate.clone())?);
        // A hook may have been waiting since before this agent.
        self.gate_dialled.notify_one();
        Ok(())
    }

    fn follow(&self, target: Target) {
        let (handle, cookie) = (self.handle.clone(), target.cookie);
        self.netns_worker.run(move |_| {
            let addresses = open(&target).and_then(|netns| Ok(netns.enter(gate::own_addresses)?));
            handle.tell(Message::AddressesRead(cookie, addresses));
        });
    }

    pub(super) fn on_addresses(&mut self, cookie: Cookie, addresses: anyhow::Result<Vec<IpAddr>>) {
        let result = addresses
            .and_then(|mut addresses| self.read_requests(cookie, &mut addresses))
            .map_err(|error| format!("cannot follow its requests: {error:#}"));
        self.apply(Input::Tried { cookie, part: Part::Follow, result });
    }

    /// Makes the entries that the filters need. It drops the addresses that are not the pod's to have.
    fn read_requests(&self, cookie: Cookie, addresses: &mut Vec<IpAddr>) -> anyhow::Result<()> {
        addresses.retain(|address| !self.model.is_anothers_address(cookie, address));
        let (is_new, mut maps) = (self.counts.is_unused(cookie), self.gate.maps());
        maps.add_clients(cookie, is_new)?;
        maps.add_endings(cookie)?;
        Ok(maps.add(cookie, addresses, is_new)?)
    }

    /// It needs no worker, and takes the addresses that the cluster gave: SIGTERM may be moments away.
    pub(super) fn start_meter(&mut self, cookie: Cookie) {
        let addresses = self.model.pod_in(cookie).map(|(_, pod)| pod.addresses.as_slice());
        let is_new = self.counts.is_unused(cookie);
        let result = self.gate.maps().add(cookie, addresses.unwrap_or_default(), is_new);
        let result = result.and_then(|()| self.gate.maps().add_endings(cookie));
        let result = result.map_err(|error| format!("cannot count its failed requests: {error}"));
        self.apply(Input::Tried { cookie, part: Part::Meter, result });
    }

    fn start_task<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        cookie: Cookie,
        part: Part,
        run: impl FnOnce(Box<Pod>, Arc<gate::Context>) -> F,
    ) {
        if let Some((_, pod)) = self.model.pod_in(cookie) {
            let task = tokio::spawn(run(Box::new(pod.clone()), self.gate.clone()));
            self.tasks.insert((cookie, part.clone()), Task(task.abort_handle()));
        }
        self.handle.send(Input::Tried { cookie, part, result: Ok(()) });
    }

    fn stop_counting_arrivals(&self, cookie: Cookie) {
        let is_wanted = self.model.plan(cookie).is_some_and(|plan| plan.counts_arrivals());
        if !is_wanted {
            self.gate.maps().remove_where(|netns| netns == cookie);
        }
    }

    fn attach_shield(&self, target: Target, part: Part) {
        let (Some(worker), handle) = (&self.shield_worker, self.handle.clone()) else { return };
        worker.run(move |shield| {
            let attached = open(&target).and_then(|netns| match &part {
                Part::Shield { ifname } => shield
                    .attach(&netns, ifname)
                    .with_context(|| format!("cannot attach the shield to {ifname}")),
                Part::Refusals { ifname } => shield
                    .count_refusals(&netns, ifname)
                    .with_context(|| format!("cannot attach the counter of refusals to {ifname}")),
                _ => Ok(()),
            });
            let result = attached.map_err(|error| format!("{error:#}"));
            handle.send(Input::Tried { cookie: target.cookie, part, result });
        });
    }

    fn count_late(&mut self, cookie: Cookie, answered: Vec<Answered>) {
        let Some(copy) = self.gate.maps().tables(cookie) else { return };
        let late = answered.into_iter().filter_map(|hook| hook.with_late(copy.tables()));
        self.journal.record_late(late.collect());
    }

    fn report_failure(&self, pod: PodName, part: &Part, problem: String) {
        let fault = match part {
            Part::Access => Fault::Netns,
            Part::Listener | Part::Filters { .. } => Fault::Gate,
            Part::Shield { .. } => Fault::Shield,
            Part::Meter | Part::Follow | Part::Mover | Part::Endpoints | Part::Refusals { .. } => {
                Fault::Other
            }
        };
        self.metrics.fault(fault, format_args!("{pod}: {problem}; trying again"));
        if fault == Fault::Gate {
            self.journal.notify(Notice::GateFailed { pod, problem });
        }
    }
}

pub(super) fn open(target: &Target) -> anyhow::Result<Netns> {
    Netns::reopen(&target.path, target.cookie).ok().context("the agent cannot open its netns")
}
