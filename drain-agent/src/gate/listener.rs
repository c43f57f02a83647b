//! One netns's listener. The socket lives in the pod's netns, so it tells which pod is asking.

use std::{
    io,
    net::{self, IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use drain_core::{attachment, netns::Netns, time::Uptime};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Notify, Semaphore, oneshot},
    task::{AbortHandle, JoinSet},
};

use super::{Context, Message, hook, request::Request};
use crate::{
    listen::{self, ACCEPT_PAUSE},
    model::Cookie,
};

/// Counted apart, so that no crowd from outside can keep kubelet out.
const MAX_FROM_NODE: usize = 64;
const MAX_FROM_ELSEWHERE: usize = 8;

/// An older note of a dial is about an earlier use of the source port.
const DIAL_LIFETIME: Duration = Duration::from_secs(30);

/// Everyone gets this, so nobody learns anything.
const ANSWER: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

/// Dropping it closes the socket and its connections, which would keep the netns alive.
pub struct Listener {
    task: AbortHandle,
    close: Arc<Notify>,
}

/// One connection to a listener.
#[derive(Clone, Copy)]
pub struct Caller {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// Set for a call from the node's own network. 0 if the kernel cannot tell.
    pub cgroup: Option<u64>,
}

impl Listener {
    pub fn serve(
        socket: net::TcpListener,
        cookie: Cookie,
        context: Arc<Context>,
    ) -> io::Result<Self> {
        let close = Arc::new(Notify::new());
        let accept = accept(TcpListener::from_std(socket)?, cookie, context, close.clone());
        Ok(Self { task: tokio::spawn(accept).abort_handle(), close })
    }

    /// Frees the port for the next agent. The calls that have come go on.
    pub fn stop_accepting(&self) {
        self.close.notify_one();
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
        let addresses = attachment::addresses()?.into_iter().map(|address| address.ip);
        let socket = listen::bind((Ipv4Addr::UNSPECIFIED, port).into())?;
        // These probes are what lets the filters end a call that a frozen agent never answers.
        let second = Duration::from_secs(1);
        let probes = TcpKeepalive::new().with_time(second).with_interval(second).with_retries(3);
        SockRef::from(&socket).set_tcp_keepalive(&probes)?;
        Ok((socket, addresses.filter(|ip| !ip.is_loopback()).collect()))
    })
}

async fn accept(listener: TcpListener, cookie: Cookie, context: Arc<Context>, close: Arc<Notify>) {
    let [from_node, from_elsewhere] =
        [MAX_FROM_NODE, MAX_FROM_ELSEWHERE].map(|limit| Arc::new(Semaphore::new(limit)));
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            accepted = listener.accept() => accepted,
            () = close.notified() => break,
        };
        let Ok((local, (stream, peer))) = accepted.and_then(|new| Ok((new.0.local_addr()?, new)))
        else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let origin = context.maps().origin(local, peer);
        let cgroup = origin
            .filter(|origin| Uptime::from_nanos(origin.dialled_ns).elapsed() < DIAL_LIFETIME)
            .map(|origin| origin.cgroup);
        let slots = if cgroup.is_some() { &from_node } else { &from_elsewhere };
        let Ok(slot) = slots.clone().try_acquire_owned() else {
            context.maps().forget_call(local, peer);
            continue;
        };
        let context = context.clone();
        connections.spawn(async move {
            answer(stream, cookie, Caller { local, peer, cgroup }, &context).await;
            drop(slot);
        });
    }
    drop(listener);
    connections.join_all().await;
}

async fn answer(mut stream: TcpStream, cookie: Cookie, caller: Caller, context: &Arc<Context>) {
    let Some(request) = Request::read(&mut stream).await else {
        return context.maps().forget_call(caller.local, caller.peer);
    };
    let (reply, admission) = oneshot::channel();
    let is_from_node = caller.cgroup.is_some();
    let _ = context.messages.send(Message::Called { cookie, request, is_from_node, reply });
    let mut running = admission.await.ok();
    if let Some(admitted) = &mut running {
        admitted.answered = Some(hook::run(admitted, caller, &mut stream, context).await);
    }
    let _ = stream.write_all(ANSWER).await;
    // Only now: an agent that is stopping exits when its last hook ends.
    if running.take().is_some() {
        // Whoever closes first keeps a socket in TIME_WAIT, and one in the pod would cost its DEL
        // a walk of the node's socket table.
        let _ = tokio::time::timeout(Duration::from_secs(1), stream.read(&mut [0])).await;
    }
}
