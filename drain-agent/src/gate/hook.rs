//! Drives one hook: look at the netns on another thread, ask `wait.rs`, sleep, and look again.

use std::{io, time::Duration};

use drain_api::gate::{GateOutcome, GateRun};
use drain_core::{
    diag,
    protocol::Fault,
    time::{Uptime, millis, unix_millis},
};
use tokio::{io::AsyncReadExt, net::TcpStream, sync::oneshot, task, time};

use super::{
    Admitted, Context, DeletionCheck,
    sockets::{read_arrivals, read_inbound},
    wait::{Next, Seen, Wait},
};
use crate::{
    journal::metrics::METRICS,
    model::{Answered, Filter, Target},
};

const API_PATIENCE: Duration = Duration::from_secs(2);

/// Returns when the hook should be answered.
pub async fn run(
    admitted: &Admitted,
    kubelet_cgroup: u64,
    stream: &mut TcpStream,
    context: &Context,
) -> Answered {
    let started = Uptime::now();
    let parameters = context.defaults.with_query(&admitted.hook.query).0;
    let filter = Filter { kubelet_cgroup, gate_port: context.port, parameters };
    let mut answered =
        Answered { run: GateRun::new(&admitted.record), filter, arrivals_by_then: 0 };

    let hung_up =
        async { while stream.read(&mut [0; 256]).await.is_ok_and(|length| length > 0) {} };
    let cut_short = tokio::select! {
        result = wait(admitted, started, &mut answered, context) => result.err().map(|error| {
            let problem = format!("cannot read the pod's sockets: {error}");
            METRICS.fault(Fault::Gate, format_args!("{}: {problem}", admitted.record.name));
            (GateOutcome::Unknown, problem)
        }),
        () = hung_up => Some((GateOutcome::Deadline, "kubelet stopped waiting".to_owned())),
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
    context: &Context,
) -> io::Result<()> {
    if is_surely_not_deleting(admitted, context).await {
        answered.run.outcome = GateOutcome::NotDeleting;
        return Ok(());
    }
    let target =
        Target { path: admitted.record.netns.clone(), cookie: admitted.record.netns_cookie };
    let mut facts = admitted.facts.clone();
    let mut wait = Wait::new(answered.filter.parameters.clone());
    loop {
        let began = Uptime::now();
        let (mut latest, target, maps) = (answered.clone(), target.clone(), context.maps.clone());
        let known = facts.borrow_and_update().clone();
        // A pod can have so many flows that even judging them would hold up the other tasks.
        let look = move || {
            let inbound = read_inbound(&target, &latest.filter, &maps)?;
            let arrivals = read_arrivals(&maps, target.cookie).tally(&latest.filter);
            latest.arrivals_by_then = arrivals.connections;
            let (now, last_arrival) = (started.elapsed(), arrivals.last.since(started));
            let seen = Seen { now, last_arrival, inbound: &inbound, facts: &known };
            let next = wait.step(&seen, &mut latest.run);
            io::Result::Ok((wait, latest, next))
        };
        let next;
        (wait, *answered, next) = task::spawn_blocking(look).await??;
        let Next::LookAgainBy(at) = next else { return Ok(()) };
        tokio::select! {
            () = time::sleep((started + at).remaining().min(diag::tick(began.elapsed()))) => {}
            Ok(()) = facts.changed() => {}
        }
    }
}

/// kubelet can hear of a deletion before our watch does, so a "no" is checked with the API
/// server. In doubt the gate holds: a late restart costs less than failed requests.
async fn is_surely_not_deleting(admitted: &Admitted, context: &Context) -> bool {
    let is_terminating = || admitted.facts.borrow().is_terminating;
    let Some(checks) = context.deletion_checks.as_ref().filter(|_| !is_terminating()) else {
        return false;
    };
    let (reply, refreshed) = oneshot::channel();
    let _ = checks.try_send(DeletionCheck { pod: admitted.pod.clone(), reply });
    time::timeout(API_PATIENCE, refreshed).await == Ok(Ok(())) && !is_terminating()
}
