//! One netns's listener. The socket lives in the pod's netns, so it tells which pod is asking.

use std::{
    io,
    net::{self, IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use drain_core::{attachment, netns::Netns, time::Uptime};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Semaphore, oneshot},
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
pub struct Listener(AbortHandle);

impl Listener {
    pub fn serve(
        socket: net::TcpListener,
        cookie: Cookie,
        context: Arc<Context>,
    ) -> io::Result<Self> {
        Ok(Self(
            tokio::spawn(accept(TcpListener::from_std(socket)?, cookie, context)).abort_handle(),
        ))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Also gives the pod's addresses, at which kubelet may call. This can block.
pub fn bind(netns: &Netns, port: u16) -> io::Result<(net::TcpListener, Vec<IpAddr>)> {
    netns.enter(|| {
        let addresses = attachment::addresses()?.into_iter().map(|address| address.ip);
        let socket = listen::bind((Ipv4Addr::UNSPECIFIED, port).into())?;
        Ok((socket, addresses.filter(|ip| !ip.is_loopback()).collect()))
    })
}

async fn accept(listener: TcpListener, cookie: Cookie, context: Arc<Context>) {
    let [from_node, from_elsewhere] =
        [MAX_FROM_NODE, MAX_FROM_ELSEWHERE].map(|limit| Arc::new(Semaphore::new(limit)));
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let origin = stream.local_addr().ok().and_then(|local| context.maps.origin(local, peer));
        let cgroup = origin
            .filter(|origin| Uptime::from_nanos(origin.dialled_ns).elapsed() < DIAL_LIFETIME)
            .map(|origin| origin.cgroup);
        let slots = if cgroup.is_some() { &from_node } else { &from_elsewhere };
        if let Ok(slot) = slots.clone().try_acquire_owned() {
            let context = context.clone();
            connections.spawn(async move {
                answer(stream, cookie, cgroup, &context).await;
                drop(slot);
            });
        }
    }
}

async fn answer(
    mut stream: TcpStream,
    cookie: Cookie,
    origin_cgroup: Option<u64>,
    context: &Context,
) {
    let Some(request) = Request::read(&mut stream).await else { return };
    let mut running = None;
    if let Some(cgroup) = origin_cgroup {
        let (reply, admission) = oneshot::channel();
        let _ = context.messages.send(Message::Called { cookie, request, reply });
        if let Ok(mut admitted) = admission.await {
            admitted.answered = Some(hook::run(&admitted, cgroup, &mut stream, context).await);
            running = Some(admitted);
        }
    }
    let _ = stream.write_all(ANSWER).await;
    // Only now: an agent that is stopping exits when its last hook ends.
    if running.take().is_some() {
        // Whoever closes first keeps a socket in TIME_WAIT, and one in the pod would cost its DEL
        // a walk of the node's socket table.
        let _ = tokio::time::timeout(Duration::from_secs(1), stream.read(&mut [0])).await;
    }
}
