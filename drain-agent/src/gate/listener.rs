//! One netns's listener. The socket lives in the pod's netns, so it tells which pod is asking.

use std::{
    io,
    net::{self, IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use drain_core::{attachment, netns::Netns};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Semaphore, oneshot},
    task::{AbortHandle, JoinSet},
};

use super::{
    Context, Message,
    caller::{Caller, Place, Site},
    hook,
    request::Request,
};
use crate::listen::{self, ACCEPT_PAUSE, Backlog};

/// Counted apart, so that no crowd from outside can keep kubelet out. Each is the limit of the calls
/// that are being answered, and of those that have not spoken yet.
const MAX_FROM_NODE: usize = 64;
const MAX_FROM_POD: usize = 8;
const MAX_FROM_SIDECAR: usize = 64;
const MAX_FROM_ELSEWHERE: usize = 8;

/// A call that is not the node's keeps its slot for this long, so that a loop of them costs little.
const PAUSE_AFTER_CALL: Duration = Duration::from_secs(1);

/// Everyone gets this, so nobody learns anything.
const ANSWER: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

/// Dropping it closes the socket and its connections, which would keep the netns alive.
pub struct Listener {
    pub site: Site,
    task: AbortHandle,
    /// Dropping this closes the listening socket.
    close: Option<oneshot::Sender<()>>,
}

impl Listener {
    pub fn serve(socket: net::TcpListener, site: Site, context: Arc<Context>) -> io::Result<Self> {
        let (close, closed) = oneshot::channel();
        let accept = accept(TcpListener::from_std(socket)?, site, context, closed);
        Ok(Self { site, task: tokio::spawn(accept).abort_handle(), close: Some(close) })
    }

    /// Frees the port for the next agent. The calls that have come go on.
    pub fn stop_accepting(&mut self) {
        self.close = None;
    }

    pub fn is_accepting(&self) -> bool {
        self.close.is_some()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Also gives the pod's addresses, at which kubelet may call. This can block.
pub fn bind(netns: &Netns, port: u16) -> io::Result<(net::TcpListener, Vec<IpAddr>)> {
    netns.enter(|| {
        let socket = listen::bind((Ipv4Addr::UNSPECIFIED, port).into())?;
        // These probes are what lets the filters end a call that a frozen agent never answers.
        let second = Duration::from_secs(1);
        let probes = TcpKeepalive::new().with_time(second).with_interval(second).with_retries(3);
        SockRef::from(&socket).set_tcp_keepalive(&probes)?;
        Ok((socket, own_addresses()?))
    })
}

/// The addresses at which clients can reach this thread's netns.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let all = attachment::addresses()?.into_iter().map(|address| address.ip);
    Ok(all.filter(|ip| !ip.is_loopback()).collect())
}

async fn accept(
    listener: TcpListener,
    site: Site,
    context: Arc<Context>,
    mut closed: oneshot::Receiver<()>,
) {
    let [mut from_node, mut from_pod, mut from_sidecar, mut from_elsewhere] =
        [MAX_FROM_NODE, MAX_FROM_POD, MAX_FROM_SIDECAR, MAX_FROM_ELSEWHERE]
            .map(|limit| (Backlog::new(limit), Arc::new(Semaphore::new(limit))));
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            // A task keeps its memory until it is joined.
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
            _ = &mut closed => break,
        };
        let Ok((local, (mut stream, peer))) =
            accepted.and_then(|new| Ok((new.0.local_addr()?, new)))
        else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let place = Place::of(local, peer, || context.maps().origin(local, peer));
        let (backlog, slots) = match place {
            Place::Node { .. } => &mut from_node,
            Place::Pod => &mut from_pod,
            Place::Sidecar => &mut from_sidecar,
            Place::Elsewhere => &mut from_elsewhere,
        };
        let (ticket, slots, context) = (backlog.admit().await, slots.clone(), context.clone());
        connections.spawn(async move {
            let request = ticket.during(Request::read(&mut stream)).await.flatten();
            let Some((request, _slot)) = request.zip(slots.try_acquire().ok()) else {
                return context.maps().forget_call(local, peer);
            };
            answer(stream, request, Caller { site, local, peer, place }, &context).await;
            if !matches!(place, Place::Node { .. }) {
                tokio::time::sleep(PAUSE_AFTER_CALL).await;
            }
        });
    }
    drop(listener);
    connections.join_all().await;
}

async fn answer(mut stream: TcpStream, request: Request, caller: Caller, context: &Arc<Context>) {
    let (cookie, (reply, admission)) = (caller.site.cookie, oneshot::channel());
    if context.own_calls.arrive(request.target(), caller.place) {
        drop(reply);
    } else {
        let place = caller.place;
        let _ = context.messages.send(Message::Called { cookie, request, place, reply });
    }
    let mut running = admission.await.ok();
    if let Some(admitted) = &mut running {
        let hung_up =
            async { while stream.read(&mut [0; 256]).await.is_ok_and(|length| length > 0) {} };
        admitted.answered = Some(hook::run(admitted, caller, hung_up, context).await);
    }
    let _ = stream.write_all(ANSWER).await;
    // Only now: an agent that is stopping exits when its last hook ends.
    if running.take().is_some() {
        // Whoever closes first keeps a socket in TIME_WAIT, and one in the pod would cost its DEL
        // a walk of the node's socket table.
        let _ = tokio::time::timeout(Duration::from_secs(1), stream.read(&mut [0])).await;
    }
}
