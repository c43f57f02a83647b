//! The preStop gate: a listener inside the pod's netns that answers kubelet's hook once the pod's
//! clients have moved on. `drain-gate` decides when. Whoever opens a listener serves its [`Message`]s.

mod caller;
mod closing;
mod destination;
mod dial;
mod endpoints;
mod hook;
mod inserting;
mod kept;
mod listener;
mod looking;
mod request;
mod sockets;
pub mod stranded;

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use drain_api::{
    gate::Route,
    record::{PodName, Sandbox},
    termination::Moved,
};
use drain_gate::{Answered, HookFacts};
use drain_pod::{destination::Endpoints, hooks::GateHook, parameters::Parameters};
use tokio::sync::{mpsc, oneshot, watch};

pub use self::{
    caller::{Place, Site},
    destination::DestinationQuery,
    dial::{OwnCalls, filters_see_a_call, reach},
    endpoints::follow_endpoints,
    kept::move_clients,
    listener::{Listener, bind, own_addresses},
    request::Request,
};
use crate::{
    blocking::Share,
    ebpf::{GateMaps, Maps},
    journal::metrics::Metrics,
    kubelet::Kubelet,
    memory::Memory,
    model::{Cookie, HookId, Pod},
};

/// What a hook asks of eBPF lapses after this, unless it is renewed. So it ends with a dead agent.
const LEASE: Duration = Duration::from_secs(3);

/// What all listeners share.
pub struct Context {
    pub port: u16,
    pub defaults: Parameters,
    pub kubelet: Arc<Kubelet>,
    pub metrics: Arc<Metrics>,
    pub flows: Maps,
    /// Locked for one call to the kernel at a time.
    pub maps: Mutex<GateMaps>,
    /// The maps that hold each socket's state, for HTTP/1 and both layouts of HTTP/2.
    pub connections: [OwnedFd; 3],
    pub memory: Memory,
    pub looks: Share,
    pub own_calls: OwnCalls,
    pub messages: mpsc::UnboundedSender<Message>,
    /// `None` when the agent runs with no cluster.
    pub cluster: Option<Questions>,
}

/// What a hook can ask the cluster.
pub struct Questions {
    pub deletions: mpsc::Sender<DeletionCheck>,
    pub destinations: mpsc::UnboundedSender<DestinationQuery>,
}

impl Context {
    pub fn maps(&self) -> MutexGuard<'_, GateMaps> {
        self.maps.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub enum Message {
    /// Someone has called. `reply` is dropped unless it is one of the pod's hooks.
    Called {
        cookie: Cookie,
        request: Request,
        place: Place,
        reply: oneshot::Sender<Box<Admitted>>,
    },
    FiltersMissedCall {
        cookie: Cookie,
    },
    /// `reply` is dropped if the pod cannot have one.
    WantsShifter {
        cookie: Cookie,
        reply: oneshot::Sender<()>,
    },
    /// From [`move_clients`], each time that its counts change.
    Moved {
        cookie: Cookie,
        moved: Box<Moved>,
    },
    Endpoints {
        cookie: Cookie,
        endpoints: Endpoints,
    },
    Ended {
        id: HookId,
        cookie: Cookie,
        answered: Option<Box<Answered>>,
    },
}

/// A hook that counts as running until this is dropped.
pub struct Admitted {
    pub id: HookId,
    pub record: Sandbox,
    pub pod: Pod,
    pub hook: GateHook,
    pub route: Route,
    pub facts: watch::Receiver<HookFacts>,
    pub answered: Option<Answered>,
    pub messages: mpsc::UnboundedSender<Message>,
}

impl Drop for Admitted {
    fn drop(&mut self) {
        let (id, cookie, answered) =
            (self.id, self.record.netns_cookie, self.answered.take().map(Box::new));
        let _ = self.messages.send(Message::Ended { id, cookie, answered });
    }
}

/// Has the pod read afresh from the cluster. `reply` comes once the hook's facts are up to date,
/// and is dropped if the cluster cannot say.
pub struct DeletionCheck {
    pub pod: PodName,
    pub reply: oneshot::Sender<()>,
}
