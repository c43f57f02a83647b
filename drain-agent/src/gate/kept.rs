//! Moves the clients of a deleted pod while its own preStop hook runs. Nothing waits for this.

use std::{sync::Arc, time::Duration};

use drain_api::{
    gate::GateRun,
    termination::Moved,
    time::{Uptime, unix_millis},
};
use drain_gate::{HookCall, HookFacts, Wait};
use tokio::sync::watch;

use super::{Context, Message, looking};
use crate::model::{Pod, Target};

pub async fn move_clients(target: Target, pod: &Pod, context: &Arc<Context>) {
    let query = pod.inner_hook.as_ref().map_or("", |hook| &hook.query);
    let parameters = context.defaults.with_query(query).0;
    // The deletion may be older than this agent.
    let age_ms = pod.deleted_at_ms.map_or(0, |at| unix_millis().saturating_sub(at));
    let call = HookCall {
        parameters: parameters.beside(pod.kept_hooks.unwrap_or_default()),
        started: Uptime::now() - Duration::from_millis(age_ms),
        kubelet_cgroup: context.kubelet.cgroup(),
        gate_port: context.port,
        hints: pod.hints.clone(),
        ..HookCall::default()
    };
    let facts = HookFacts {
        is_terminating: true,
        grace_seconds: pod.grace_seconds,
        ..HookFacts::default()
    };
    let (cookie, mut last) = (target.cookie, None);
    let note = |wait: &Wait| {
        let GateRun { connections_moved, not_moved, .. } = wait.record(GateRun::default()).run;
        let moved = Moved { connections_moved, not_moved };
        if last.replace(moved.clone()).as_ref() != Some(&moved) {
            let _ = context.messages.send(Message::Moved { cookie, moved: Box::new(moved) });
        }
    };
    // A netns that cannot be read has gone, or has a fault of its own.
    let wait = Box::new(Wait::new(call));
    let _ =
        looking::until_answer(wait, (target, pod), watch::channel(facts).1, note, context).await;
}
