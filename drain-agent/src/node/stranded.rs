//! Looks for hooks that no listener will answer, each time that the node has dialled a gate.

use std::{collections::HashSet, sync::Arc, time::Duration};

use drain_api::{flow::State, gate::Route, tcp::Flow};
use futures_util::future::join_all;
use tokio::{sync::Notify, task::JoinSet, time};

use super::{Handle, Message, Node};
use crate::{
    gate::{Admitted, Site, stranded},
    model::{Cookie, Target},
};

/// Far longer than a handshake takes. Dials that come meanwhile share one look.
const PAUSE: Duration = Duration::from_millis(250);

enum Finding {
    NoConcern,
    MayYetBeAnswered,
    Stranded(Site, Vec<Admitted>),
}

/// Never returns.
pub async fn watch(node: Handle, dialled: Arc<Notify>) {
    let context = &node.gate;
    let (mut taken, mut tasks) = (HashSet::new(), JoinSet::new());
    loop {
        dialled.notified().await;
        time::sleep(PAUSE).await;
        while let Some(Ok(socket)) = tasks.try_join_next() {
            taken.remove(&socket);
        }
        let port = context.port;
        let calls = context.looks.run(move || stranded::waiting_calls(port)).await;
        let mut calls = calls.flatten().unwrap_or_default();
        calls.retain(|call| !taken.contains(&call.cookie));
        // The examinations dial too, and must be over before the next look.
        let findings = join_all(calls.iter().map(|call| examine(call, &node))).await;
        for (call, finding) in calls.into_iter().zip(findings) {
            match finding {
                Finding::NoConcern => {}
                Finding::MayYetBeAnswered => dialled.notify_one(),
                Finding::Stranded(site, hooks) => {
                    taken.insert(call.cookie);
                    let context = context.clone();
                    tasks.spawn(async move {
                        stranded::run(&call, site, hooks, &context).await;
                        call.cookie
                    });
                }
            }
        }
    }
}

async fn examine(call: &Flow, node: &Handle) -> Finding {
    let context = &node.gate;
    let Some(cookie) = context.maps().netns_at(call.peer.ip()) else { return Finding::NoConcern };
    let (kubelet, state) = (context.kubelet.cgroup(), call.state);
    let is_kubelets = kubelet != 0 && stranded::cgroup_of(call) == kubelet;
    let expected =
        node.ask(|reply| Message::ExpectsCall { cookie, state, is_kubelets, reply }).await;
    let Some((site, target)) = expected else { return Finding::NoConcern };
    match stranded::diagnose(call, target, context).await {
        Some(route) => {
            Finding::Stranded(site, node.ask(|reply| Message::AdmitAll(cookie, route, reply)).await)
        }
        None => Finding::MayYetBeAnswered,
    }
}

impl Node {
    /// Its request cannot be read, so a call must be kubelet's by its cgroup, or come when a hook is due.
    pub(super) fn expects_call(
        &self,
        cookie: Cookie,
        state: State,
        is_kubelets: bool,
    ) -> Option<(Site, Target)> {
        let listener = self.listeners.get(&cookie).filter(|listener| listener.is_accepting())?;
        let pod = self.model.pod_in(cookie)?.1;
        let is_due = !pod.hooks.is_empty() && (is_kubelets || pod.is_terminating);
        let is_being_answered = state != State::SynSent && self.model.has_running_hook(cookie);
        (is_due && !is_being_answered).then_some(listener.site).zip(self.model.target(cookie))
    }

    pub(super) fn admit_all(&mut self, cookie: Cookie, route: Route) -> Vec<Admitted> {
        let pod = self.model.pod_in(cookie).map(|(_, pod)| pod);
        let mut hooks = pod.map(|pod| pod.hooks.clone()).unwrap_or_default();
        hooks.dedup();
        hooks.into_iter().filter_map(|hook| self.begin_hook(cookie, hook, route)).collect()
    }
}
