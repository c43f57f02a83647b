//! Drives one hook, from what is known of its call to its record.

use std::{sync::Arc, time::Duration};

use drain_api::{
    gate::{GateOutcome, GateRun, Route},
    time::{Uptime, millis, unix_millis},
};
use drain_core::protocol::Fault;
use drain_gate::{Answered, HookCall, Next, Wait};
use tokio::{sync::oneshot, time};

use super::{
    Admitted, Context, DeletionCheck, LEASE, Message,
    caller::{Caller, Place, Site},
    dial::filters_see_a_call,
    looking,
};
use crate::model::Target;

const API_PATIENCE: Duration = Duration::from_secs(2);

/// Returns when the hook should be answered, or its caller has `hung_up`.
pub async fn run(
    admitted: &Admitted,
    caller: Caller,
    hung_up: impl Future<Output = ()>,
    context: &Arc<Context>,
) -> Answered {
    let (route, began) = (admitted.route, context.maps().call_began(caller.local, caller.peer));
    let dialled = || {
        let origin = context.maps().origin(caller.local, caller.peer);
        origin.filter(|_| route == Route::Dropped).map(|it| Uptime::from_nanos(it.dialled_ns))
    };
    // The time that kubelet has waited for an agent counts.
    let started = began.or_else(dialled).unwrap_or_else(Uptime::now);
    let filters_saw_it = match (route, caller.place) {
        // It has not crossed the pod's interface, so another call must.
        (Route::Direct, Place::Pod) => filters_see_a_call(caller.site.address, context).await,
        (Route::Direct, _) => Some(began.is_some()),
        (Route::Dropped, _) => began.map(|_| true),
        (Route::Proxied, _) => None,
    };
    if filters_saw_it == Some(false) && admitted.facts.borrow().has_filters {
        note_missed_call(caller.site, context).await;
    }
    let call = HookCall {
        parameters: context.defaults.with_query(&admitted.hook.query).0,
        started,
        is_from_pod: route == Route::Direct && caller.place == Place::Pod,
        route,
        kubelet_cgroup: match caller.place {
            Place::Node { cgroup } => cgroup,
            Place::Pod | Place::Sidecar | Place::Elsewhere => context.kubelet.cgroup(),
        },
        gate_port: context.port,
        hints: admitted.pod.hints.clone(),
        was_seen_by_filters: filters_saw_it == Some(true),
    };
    let is_for_deletions_only = call.parameters.is_for_deletions_only();
    // Each future that it is passed to would otherwise keep room for a copy.
    let wait = Box::new(Wait::new(call));
    let mut answered = wait.record(GateRun::new(&admitted.record));

    let waits = async {
        // First, so that no stranger can have the agent ask the API server.
        if route == Route::Proxied {
            sleep_until_answer(wait, admitted, &mut answered).await;
            return None;
        }
        if lives_on(admitted, is_for_deletions_only, context).await {
            return Some((GateOutcome::NotDeleting, None));
        }
        let Admitted { record, pod, facts, .. } = admitted;
        let target = Target { path: record.netns.clone(), cookie: record.netns_cookie };
        let note = |wait: &Wait| answered = wait.record(GateRun::new(record));
        let error =
            looking::until_answer(wait, (target, pod), facts.clone(), note, context).await.err()?;
        let problem = format!("cannot read the pod's sockets: {error}");
        context.metrics.fault(Fault::Gate, format_args!("{}: {problem}", admitted.record.name));
        Some((GateOutcome::Unknown, Some(problem)))
    };
    let keeps_caller = async {
        loop {
            context.maps().keep_call(caller.local, caller.peer, Uptime::now() + LEASE);
            time::sleep(LEASE / 3).await;
        }
    };
    let cut_short = tokio::select! {
        cut_short = waits => cut_short,
        () = hung_up => Some((GateOutcome::Deadline, Some("kubelet stopped waiting".to_owned()))),
        never = keeps_caller => never,
    };
    let run = &mut answered.run;
    if let Some((outcome, reason)) = cut_short {
        (run.outcome, run.reason) = (outcome, reason);
    }
    (run.waited_ms, run.ended_at_ms, run.ended) =
        (millis(started.elapsed()), unix_millis(), Uptime::now());
    answered
}

/// Working filters also miss a call that comes while the gate is being set up. Nobody is to blame then.
async fn note_missed_call(Site { cookie, address }: Site, context: &Context) {
    if filters_see_a_call(address, context).await == Some(true) {
        context.maps().note_unwatched(cookie);
    } else {
        let _ = context.messages.send(Message::FiltersMissedCall { cookie });
    }
}

async fn sleep_until_answer(mut wait: Box<Wait>, admitted: &Admitted, answered: &mut Answered) {
    let mut facts = admitted.facts.clone();
    loop {
        let next = wait.sleep(&facts.borrow_and_update(), Uptime::now());
        *answered = wait.record(GateRun::new(&admitted.record));
        let Next::LookAgainBy(at) = next else { return };
        tokio::select! {
            () = time::sleep(at.remaining()) => {}
            Ok(()) = facts.changed() => {}
        }
    }
}

/// Whether the hook is one that does not wait for a pod that nobody deleted, and this is such a pod.
///
/// kubelet can hear of a deletion before our watch does, so every hook has a "no" checked with the
/// API server.
async fn lives_on(admitted: &Admitted, is_for_deletions_only: bool, context: &Context) -> bool {
    let is_terminating = || admitted.facts.borrow().is_terminating;
    let Some(cluster) = context.cluster.as_ref().filter(|_| !is_terminating()) else {
        return false;
    };
    let (reply, refreshed) = oneshot::channel();
    let _ = cluster.deletions.try_send(DeletionCheck { pod: admitted.pod.name.clone(), reply });
    is_for_deletions_only
        && time::timeout(API_PATIENCE, refreshed).await == Ok(Ok(()))
        && !is_terminating()
}
