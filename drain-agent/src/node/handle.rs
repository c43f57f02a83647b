//! How the rest of the agent reaches the node's task. Calls are served in the order they are made.

use std::{collections::HashSet, time::Duration};

use drain_api::{
    status::{Flows, History, Released, SelectError, Status},
    termination::{Selection, Terminations},
};
use drain_core::{
    protocol::{Directive, Tail},
    record::{Drain, Key, Sandbox},
    time::{Uptime, unix_millis},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task,
};

use super::{Node, explain};
use crate::model::{Cookie, HoldId, Input};

/// A step takes milliseconds when all is well.
const JANITOR_PATIENCE: Duration = Duration::from_secs(30);

pub(super) type Call = Box<dyn FnOnce(&mut Node) + Send>;

#[derive(Clone)]
pub struct Handle(mpsc::UnboundedSender<Call>);

/// A DEL that is waiting. Dropping this tells the node that it has gone.
pub struct WaitingDel {
    node: Handle,
    id: HoldId,
    cookie: Cookie,
    pub directives: watch::Receiver<Directive>,
}

impl Drop for WaitingDel {
    fn drop(&mut self) {
        let (id, cookie) = (self.id, self.cookie);
        self.node.tell(move |node| node.end_hold(id, cookie));
    }
}

impl Handle {
    pub(super) fn new() -> (Self, mpsc::UnboundedReceiver<Call>) {
        let (sender, calls) = mpsc::unbounded_channel();
        (Self(sender), calls)
    }

    pub fn send(&self, input: Input) {
        self.tell(|node| node.apply(input));
    }

    /// Returns once all that was sent before has been applied.
    pub async fn settle(&self) {
        self.ask(|_| ()).await;
    }

    /// Returns once the netns is counted.
    pub async fn add(&self, record: Sandbox) {
        self.ask(|node| node.add(record)).await;
    }

    pub async fn begin_del(&self, record: Sandbox) -> Directive {
        self.ask(|node| node.begin_del(record)).await
    }

    pub async fn begin_hold(&self, record: Sandbox, started: Uptime) -> WaitingDel {
        let cookie = record.netns_cookie;
        self.ask(move |node| {
            let (id, directives) = node.begin_hold(record, started);
            WaitingDel { node: node.handle.clone(), id, cookie, directives }
        })
        .await
    }

    /// `is_filed` says that the drain is in the run dir too.
    pub async fn finish_del(&self, drain: Drain, is_filed: bool) {
        self.ask(move |node| if is_filed { node.take_results() } else { node.finish_del(drain) })
            .await;
    }

    pub async fn forget(&self, key: Key) {
        self.ask(|node| {
            node.take_results();
            node.apply(Input::Dropped { key, at: unix_millis() });
        })
        .await;
    }

    pub async fn status(&self) -> Status {
        self.ask(|node| node.status()).await
    }

    pub async fn terminations(&self, selection: Selection) -> Terminations {
        self.ask(move |node| node.journal.terminations(&selection)).await
    }

    pub async fn metrics(&self) -> String {
        self.ask(|node| node.journal.scrape(&node.status())).await
    }

    pub async fn history(&self) -> History {
        self.ask(|node| node.journal.history()).await
    }

    pub async fn flows(&self, pod: String) -> anyhow::Result<Flows> {
        let rules = self.ask(move |node| {
            let chosen = node.status().select(&pod)?;
            Ok::<Vec<_>, SelectError>(
                chosen.iter().filter_map(|one| node.model.rules(&one.key)).collect(),
            )
        });
        let rules = rules.await?;
        task::spawn_blocking(move || explain::flows(&rules)).await?
    }

    pub async fn tails(&self, sockets: Vec<u64>) -> anyhow::Result<Vec<Tail>> {
        let shared = self.ask(|node| node.gate.clone()).await;
        let look_up =
            move || sockets.into_iter().filter_map(|socket| shared.flows.tail(socket)).collect();
        Ok(task::spawn_blocking(look_up).await?)
    }

    pub async fn release(&self, pod: Option<String>) -> Result<Released, SelectError> {
        self.ask(move |node| node.release(pod.as_deref())).await
    }

    /// The pods that exist, or have a sandbox that has outlived them.
    pub async fn pod_uids(&self) -> HashSet<String> {
        self.ask(|node| node.model.pod_uids()).await
    }

    /// Leaves the hooks that come from now on to the next agent.
    pub fn leave_new_hooks(&self) {
        self.tell(|node| node.leave_new_hooks());
    }

    pub async fn running_hooks(&self) -> usize {
        self.ask(|node| node.model.running_hooks()).await
    }

    /// Fails if the janitor is stuck. How long to wait for the node's task is the prober's choice.
    pub async fn health(&self) -> Result<(), String> {
        match self.ask(|node| node.janitor_seen.elapsed()).await {
            silence if silence < JANITOR_PATIENCE => Ok(()),
            silence => Err(format!("the janitor has been stuck for {} s", silence.as_secs())),
        }
    }

    pub(super) fn tell(&self, call: impl FnOnce(&mut Node) + Send + 'static) {
        // The task has gone only if the agent is exiting.
        let _ = self.0.send(Box::new(call));
    }

    /// For a thread. `None` if the agent is exiting.
    pub(super) fn ask_blocking<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Node) -> T + Send + 'static,
    ) -> Option<T> {
        self.request(call).blocking_recv().ok()
    }

    pub(super) async fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Node) -> T + Send + 'static,
    ) -> T {
        match self.request(call).await {
            Ok(answer) => answer,
            Err(_) => std::future::pending().await,
        }
    }

    fn request<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Node) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(|node| drop(reply.send(call(node))));
        answer
    }
}
