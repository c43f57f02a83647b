//! Calls a pod's gate from the node, as kubelet does, to see what lies between.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    net::SocketAddr,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use drain_api::status::Reach;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::oneshot,
    time,
};

use super::{Context, Place};

/// The handshake takes a round trip within the node's own network at most.
const HANDSHAKE_PATIENCE: Duration = Duration::from_millis(500);
const PROXY_PATIENCE: Duration = Duration::from_secs(2);

/// The calls of [`reach`] that are on their way, by their path, which nobody can guess.
#[derive(Default)]
pub struct OwnCalls(Mutex<HashMap<String, oneshot::Sender<Place>>>);

impl OwnCalls {
    /// For each request that a listener gets. Says whether it is one of them.
    pub fn arrive(&self, path: &str, from: Place) -> bool {
        self.lock().remove(path).map(|caller| caller.send(from)).is_some()
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, oneshot::Sender<Place>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn connect(gate: SocketAddr) -> Result<TcpStream, Reach> {
    let connected = time::timeout(HANDSHAKE_PATIENCE, TcpStream::connect(gate)).await;
    let stream = connected.map_err(|_| Reach::Dropped)?.map_err(|_| Reach::Refused)?;
    // A reset leaves no socket behind in the pod.
    let _ = stream.set_zero_linger();
    Ok(stream)
}

/// The filters can be removed or bypassed, and prove themselves by seeing a call's SYN. `None` if
/// no call can be made.
pub async fn filters_see_a_call(gate: Option<SocketAddr>, context: &Context) -> Option<bool> {
    let stream = connect(gate?).await.ok()?;
    Some(context.maps().has_seen_own_call(gate?, stream.local_addr().ok()?))
}

pub async fn reach(gate: SocketAddr, context: &Context) -> Reach {
    let mut stream = match connect(gate).await {
        Ok(stream) => stream,
        Err(failure) => return failure,
    };
    let path = format!("/{:x}", RandomState::new().hash_one(gate));
    let (sender, mut arrived) = oneshot::channel();
    context.own_calls.lock().insert(path.clone(), sender);
    let exchange = async {
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: {gate}\r\n\r\n").as_bytes()).await?;
        stream.read(&mut [0]).await
    };
    let _ = time::timeout(PROXY_PATIENCE, exchange).await;
    context.own_calls.lock().remove(&path);
    match arrived.try_recv() {
        Ok(Place::Node { .. }) => Reach::Reached,
        Ok(Place::Pod | Place::Sidecar | Place::Elsewhere) => Reach::Proxied,
        Err(_) => Reach::Intercepted,
    }
}
