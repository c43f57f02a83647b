//! Drives one hook: look at the netns on another thread, ask `wait.rs`, sleep, and look again.

use std::{collections::BTreeSet, io, sync::Arc, time::Duration};

use drain_api::gate::{GateOutcome, GateRun};
use drain_core::{
    diag,
    hook::{KeepAlive, Until},
    protocol::Fault,
    time::{Uptime, millis, unix_millis},
};
use tokio::{io::AsyncReadExt, net::TcpStream, sync::oneshot, task, time};

use super::{
    Admitted, Context, DeletionCheck,
    listener::{Caller, Place},
    sockets::Sockets,
    wait::{Next, Seen, Wait},
};
use crate::{
    journal::metrics::METRICS,
    model::{Answered, Cookie, Filter, HookFacts, Pod, Target, Traffic},
};

const API_PATIENCE: Duration = Duration::from_secs(2);

/// What a hook asks of eBPF lapses after this, unless it is renewed. So it ends with a dead agent.
const LEASE: Duration = Duration::from_secs(3);

/// Returns when the hook should be answered.
pub async fn run(
    admitted: &Admitted,
    caller: Caller,
    stream: &mut TcpStream,
    context: &Arc<Context>,
) -> Answered {
    // The time that kubelet has waited for an agent counts.
    let started = context.maps().call_began(caller.local, caller.peer).unwrap_or_else(Uptime::now);
    let filter = Filter {
        kubelet_cgroup: match caller.place {
            Place::Node { cgroup } => cgroup,
            Place::Pod | Place::Elsewhere => context.kubelet.cgroup(),
        },
        gate_port: context.port,
        left_out: Vec::new(),
        parameters: context.defaults.with_query(&admitted.hook.query).0,
    };
    let run = GateRun { is_from_pod: caller.place == Place::Pod, ..GateRun::new(&admitted.record) };
    let mut answered = Answered { run, filter, arrivals_by_then: 0 };

    let hung_up =
        async { while stream.read(&mut [0; 256]).await.is_ok_and(|length| length > 0) {} };
    let keeps_caller = async {
        loop {
            context.maps().keep_call(caller.local, caller.peer, Uptime::now() + LEASE);
            time::sleep(LEASE / 3).await;
        }
    };
    let cut_short = tokio::select! {
        result = wait(admitted, started, &mut answered, context) => result.err().map(|error| {
            let problem = format!("cannot read the pod's sockets: {error}");
            METRICS.fault(Fault::Gate, format_args!("{}: {problem}", admitted.record.name));
            (GateOutcome::Unknown, problem)
        }),
        () = hung_up => Some((GateOutcome::Deadline, "kubelet stopped waiting".to_owned())),
        never = keeps_caller => never,
    };
    let run = &mut answered.run;
    if let Some((outcome, reason)) = cut_short {
        (run.outcome, run.reason) = (outcome, Some(reason));
    }
    (run.waited_ms, run.ended_at_ms, run.ended) =
        (millis(started.elapsed()), unix_millis(), Uptime::now());
    answered
}

async fn wait(
    admitted: &Admitted,
    started: Uptime,
    answered: &mut Answered,
    context: &Arc<Context>,
) -> io::Result<()> {
    let parameters = answered.filter.parameters.clone();
    let refreshed = refresh_deletion(admitted, context);
    if let Some(refreshed) = refreshed.filter(|_| parameters.until != Until::Safe)
        && time::timeout(API_PATIENCE, refreshed).await == Ok(Ok(()))
        && !admitted.facts.borrow().is_terminating
    {
        answered.run.outcome = GateOutcome::NotDeleting;
        return Ok(());
    }
    let target =
        Target { path: admitted.record.netns.clone(), cookie: admitted.record.netns_cookie };
    let mut facts = admitted.facts.clone();
    let mut watcher = Watcher {
        closing: Closing {
            cookie: target.cookie,
            ports: BTreeSet::new(),
            context: context.clone(),
        },
        target,
        pod: admitted.pod.clone(),
        started,
        wait: Wait::new(parameters.clone()),
        first: None,
    };
    loop {
        let (began, mut latest, known) =
            (Uptime::now(), answered.clone(), facts.borrow_and_update().clone());
        let sleep = parameters.sleep_within(Duration::from_secs(known.grace_seconds));
        // A pod can have so many flows that even judging them would hold up the other tasks.
        let look = move || {
            let next = watcher.look(&mut latest, &known);
            (watcher, latest, next)
        };
        let next;
        (watcher, *answered, next) = task::spawn_blocking(look).await?;
        let by = match next {
            Ok(Next::Answer) => return Ok(()),
            Ok(Next::LookAgainBy(at)) => at,
            // Not being able to look proves nothing.
            Err(_) if started.elapsed() < sleep && facts.borrow().release.is_none() => sleep,
            Err(error) => return Err(error),
        };
        tokio::select! {
            () = time::sleep((started + by).remaining().min(diag::tick(began.elapsed()))) => {}
            Ok(()) = facts.changed() => {}
        }
    }
}

/// kubelet can hear of a deletion before our watch does, so a "no" is checked with the API server.
fn refresh_deletion(admitted: &Admitted, context: &Context) -> Option<oneshot::Receiver<()>> {
    let checks =
        context.deletion_checks.as_ref().filter(|_| !admitted.facts.borrow().is_terminating)?;
    let (reply, refreshed) = oneshot::channel();
    let _ = checks.try_send(DeletionCheck { pod: admitted.pod.name.clone(), reply });
    Some(refreshed)
}

/// What a hook keeps from one look to the next.
struct Watcher {
    target: Target,
    pod: Pod,
    started: Uptime,
    wait: Wait,
    closing: Closing,
    /// The traffic up to the first look, and the connections that were open then.
    first: Option<(Traffic, u64)>,
}

impl Watcher {
    fn look(&mut self, answered: &mut Answered, facts: &HookFacts) -> io::Result<Next> {
        let Answered { run, filter, arrivals_by_then } = answered;
        let sockets = Sockets::read(&self.target, &self.closing.context)?;
        if self.first.is_none()
            && filter.parameters.until == Until::Safe
            && filter.parameters.ports.is_empty()
        {
            filter.left_out = self.pod.ports_left_out(&sockets.tcp_ports);
        }
        let scene = sockets.into_scene(filter, &self.closing.context);
        *arrivals_by_then = scene.traffic.connections;
        let now = self.started.elapsed();
        let next = self.wait.step(&Seen { started: self.started, now, scene: &scene, facts }, run);

        let (before, open) = *self.first.get_or_insert((scene.traffic, scene.inbound.len() as u64));
        let accepted = |traffic: Traffic| traffic.connections.saturating_sub(traffic.refused);
        run.connections_served = open + accepted(scene.traffic).saturating_sub(accepted(before));
        let told = scene.traffic.told.saturating_sub(before.told);
        // A pod that lives on could otherwise keep it up for ever, by calling again and again.
        let is_allowed = !facts.is_opted_out && (facts.is_terminating || !run.is_from_pod);
        if filter.parameters.keep_alive == KeepAlive::Close && is_allowed {
            run.not_moved = scene.not_moved(now);
            run.connections_not_moved = run.not_moved.total();
            run.connections_moved = told.saturating_sub(run.not_moved.ignored);
            if next != Next::Answer {
                self.closing.renew(&scene.tcp_ports);
            }
        }
        Ok(next)
    }
}

/// While this is renewed, and until it is dropped, responses from these ports say `close`.
struct Closing {
    cookie: Cookie,
    ports: BTreeSet<u16>,
    context: Arc<Context>,
}

impl Closing {
    fn renew(&mut self, ports: &BTreeSet<u16>) {
        self.ports.extend(ports);
        self.set(Uptime::now() + LEASE);
    }

    /// A failure leaves clients where they are, and the gate's report then says so.
    fn set(&self, until: Uptime) {
        for &port in &self.ports {
            let _ = self.context.maps().set_closing(self.cookie, port, until);
        }
    }
}

/// Another hook of the pod's that is still running renews the ports at its next look.
impl Drop for Closing {
    fn drop(&mut self) {
        self.set(Uptime::default());
    }
}
