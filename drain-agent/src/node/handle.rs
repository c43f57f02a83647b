//! How the rest of the agent reaches the node's task. Messages are served in the order they are sent.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use drain_api::{record::Sandbox, time::Uptime};
use drain_core::protocol::{Directive, Tail};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task,
};

use super::message::{Message, Reply};
use crate::{
    gate,
    model::{Cookie, HoldId, Input},
};

#[derive(Clone)]
pub struct Handle {
    messages: mpsc::UnboundedSender<Message>,
    last_hold: Arc<AtomicU64>,
    pub(super) gate: Arc<gate::Context>,
}

/// A DEL that is waiting. Dropping this tells the node that it has gone.
pub struct WaitingDel {
    node: Handle,
    id: HoldId,
    cookie: Cookie,
    pub directives: watch::Receiver<Directive>,
}

impl Drop for WaitingDel {
    fn drop(&mut self) {
        self.node.tell(Message::EndHold(self.id, self.cookie));
    }
}

impl Handle {
    pub(super) fn new(gate: Arc<gate::Context>) -> (Self, mpsc::UnboundedReceiver<Message>) {
        let (messages, receiver) = mpsc::unbounded_channel();
        (Self { messages, last_hold: Arc::default(), gate }, receiver)
    }

    pub fn tell(&self, message: Message) {
        // The task has gone only if the agent is exiting.
        let _ = self.messages.send(message);
    }

    pub fn send(&self, input: Input) {
        self.tell(Message::Apply(input));
    }

    /// It never returns if the agent is exiting.
    pub async fn ask<T>(&self, question: impl FnOnce(Reply<T>) -> Message) -> T {
        let (reply, answer) = oneshot::channel();
        self.tell(question(reply));
        if let Ok(answer) = answer.await {
            return answer;
        }
        std::future::pending().await
    }

    /// For a thread. `None` if the agent is exiting.
    pub(super) fn ask_blocking<T>(&self, question: impl FnOnce(Reply<T>) -> Message) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(question(reply));
        answer.blocking_recv().ok()
    }

    pub fn begin_hold(&self, record: Sandbox, started: Uptime) -> WaitingDel {
        let (id, cookie) =
            (HoldId(self.last_hold.fetch_add(1, Ordering::Relaxed)), record.netns_cookie);
        let (sender, directives) = watch::channel(Directive::default());
        self.tell(Message::BeginHold(id, record, started, sender));
        WaitingDel { node: self.clone(), id, cookie, directives }
    }

    pub async fn tails(&self, sockets: Vec<u64>) -> anyhow::Result<Vec<Tail>> {
        let gate = self.gate.clone();
        let look_up =
            move || sockets.into_iter().filter_map(|socket| gate.flows.tail(socket)).collect();
        Ok(task::spawn_blocking(look_up).await?)
    }
}
