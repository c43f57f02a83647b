//! Hooks that no listener will ever answer. kubelet would wait out the whole grace period.
//!
//! Its socket is in the node's netns. So the gate can run as usual, and end the hook by aborting that.

use std::{io, sync::Arc, time::Duration};

use drain_api::{
    flow::State,
    gate::{GateOutcome, Route},
    status::Reach,
    tcp::Flow,
};
use drain_core::{
    diag::{self, Diag},
    netns::Netns,
};
use futures_util::future::join_all;
use tokio::time;

use super::{Admitted, Context, Place, Site, caller::Caller, dial, hook};
use crate::model::Target;

const POLL: Duration = Duration::from_millis(250);

/// The node's own sockets that wait for a gate. This walks the socket table, so it can block.
pub fn waiting_calls(gate_port: u16) -> io::Result<Vec<Flow>> {
    let mut calls = Diag::open()?.to_port(gate_port)?;
    calls.retain(|call| call.info.bytes_received == 0);
    Ok(calls)
}

/// How the call was stranded, or `None` if it may yet be answered.
pub async fn diagnose(call: &Flow, target: Target, context: &Context) -> Option<Route> {
    let route = if call.state == State::SynSent {
        // It may only be waiting to repeat a SYN that came while no agent listened.
        (dial::connect(call.peer).await.err()? == Reach::Dropped).then_some(Route::Dropped)?
    } else {
        // A proxy, or an agent that died with the request unread, sends one RST. The filters drop it.
        let port = call.local.port();
        let ends = context.looks.run(move || {
            let netns = Netns::reopen(&target.path, target.cookie).ok()?;
            netns.enter(Diag::open).and_then(|mut diag| diag.to_port(port)).ok()
        });
        ends.await.ok()??.is_empty().then_some(Route::Direct)?
    };
    (state_of(call) == Some(call.state)).then_some(route)
}

/// The cgroup that made the call, or 0 if that is not known.
pub fn cgroup_of(call: &Flow) -> u64 {
    crate::kubelet::dialler(call.peer, call.local).unwrap_or(0)
}

/// Nothing shows which of the pod's hooks the call is, so it is ended when all would have been.
pub async fn run(call: &Flow, site: Site, mut hooks: Vec<Admitted>, context: &Arc<Context>) {
    let place = Place::Node { cgroup: cgroup_of(call) };
    let caller = Caller { site, local: call.peer, peer: call.local, place };
    let has_moved_on = || async {
        while state_of(call) == Some(call.state) {
            time::sleep(POLL).await;
        }
    };
    let runs = hooks.iter().map(|hook| hook::run(hook, caller, has_moved_on(), context));
    let answers = join_all(runs).await;
    if state_of(call).is_some_and(|state| state != call.state) {
        // It has got through after all, and the listener has it.
        return;
    }
    let failure = Diag::open().and_then(|mut diag| diag.destroy(call)).err();
    let failure = failure.filter(|error| !diag::is_gone(error));
    for (hook, mut answered) in hooks.iter_mut().zip(answers) {
        if let Some(error) = &failure {
            answered.run.outcome = GateOutcome::Unknown;
            answered.run.reason = Some(format!(
                "kubelet goes on waiting, as its socket cannot be aborted, which takes CONFIG_INET_DIAG_DESTROY: {error}"
            ));
        }
        hook.answered = Some(answered);
    }
}

/// `None` once it has gone. One that was answered stays in TIME_WAIT, and one that gave up does not.
fn state_of(call: &Flow) -> Option<State> {
    match Diag::open().and_then(|mut diag| diag.refresh([call])) {
        Ok(found) => Some(found.first()?.state),
        Err(_) => Some(call.state),
    }
}
