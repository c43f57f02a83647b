//! Drives one hook: look at the netns on another thread, sleep, and look again.

use std::{io, sync::Arc, time::Duration};

use drain_api::gate::{GateOutcome, GateRun};
use drain_core::{
    diag,
    hook::Until,
    protocol::Fault,
    time::{Uptime, millis, unix_millis},
};
use tokio::{io::AsyncReadExt, net::TcpStream, sync::oneshot, task, time};

use super::{
    Admitted, Context, DeletionCheck, LEASE,
    listener::{Caller, Place},
    wait::Next,
    watcher::Watcher,
};
use crate::{
    journal::metrics::METRICS,
    model::{Answered, Filter},
};

const API_PATIENCE: Duration = Duration::from_secs(2);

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
    let mut facts = admitted.facts.clone();
    let mut watcher = Watcher::new(admitted, parameters.clone(), started, context.clone());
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
