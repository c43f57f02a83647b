//! One sandbox's listener. The socket lives in the pod's netns, so it tells which pod is asking.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use drain_core::{attachment, netns::Netns, record::Sandbox, time::Uptime};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    task::{AbortHandle, JoinSet},
};

use super::{
    GateRun,
    arrivals::{Arrivals, Filter},
    request::Request,
    session,
};
use crate::{
    listen::{self, ACCEPT_PAUSE},
    node::Shared,
};

/// Counted apart, so that no crowd from outside can keep kubelet out.
const MAX_FROM_NODE: usize = 64;
const MAX_FROM_ELSEWHERE: usize = 8;

/// An older note of a dial is about an earlier use of the source port.
const DIAL_LIFETIME: Duration = Duration::from_secs(30);

/// Everyone gets this, so nobody learns anything.
const ANSWER: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

pub struct Listener {
    task: AbortHandle,
    pub running: usize,
    pub release: Option<String>,
    pub arrivals: Arrivals,
    pub answered: Vec<Answered>,
}

/// A hook that was answered, kept to count the connections that come too late.
pub struct Answered {
    pub run: GateRun,
    pub(super) filter: Filter,
    pub(super) arrivals_by_then: u64,
}

impl Listener {
    /// Also gives the pod's addresses, at which kubelet may call.
    pub fn open(node: Shared, record: &Sandbox, port: u16) -> anyhow::Result<(Self, Vec<IpAddr>)> {
        let netns = Netns::reopen(&record.netns, record.netns_cookie)?;
        let (socket, addresses) = netns.enter(|| {
            Ok((listen::bind((Ipv4Addr::UNSPECIFIED, port).into())?, attachment::addresses()?))
        })?;
        let task = tokio::spawn(accept(TcpListener::from_std(socket)?, node, record.netns_cookie))
            .abort_handle();
        let listener = Self {
            task,
            running: 0,
            release: None,
            arrivals: Arrivals::default(),
            answered: Vec::new(),
        };
        Ok((
            listener,
            addresses
                .into_iter()
                .map(|address| address.ip)
                .filter(|ip| !ip.is_loopback())
                .collect(),
        ))
    }

    pub fn wants_arrivals(&self) -> bool {
        self.running > 0 || !self.answered.is_empty()
    }

    pub fn runs_with_late_arrivals(&self) -> Vec<GateRun> {
        let amended = self.answered.iter().map(|answered| {
            let late_connections =
                self.arrivals.tally(&answered.filter).connections - answered.arrivals_by_then;
            GateRun { late_connections, ..answered.run.clone() }
        });
        amended.filter(|run| run.late_connections > 0).collect()
    }
}

/// Closes the socket and its connections, which would keep the netns alive.
impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn accept(listener: TcpListener, node: Shared, netns: u64) {
    let [from_node, from_elsewhere] =
        [MAX_FROM_NODE, MAX_FROM_ELSEWHERE].map(|limit| Arc::new(Semaphore::new(limit)));
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let origin = stream.local_addr().ok().and_then(|local| node.lock().origin(local, peer));
        let cgroup = origin
            .filter(|origin| Uptime::from_nanos(origin.dialled_ns).elapsed() < DIAL_LIFETIME)
            .map(|origin| origin.cgroup);
        let slots = if cgroup.is_some() { &from_node } else { &from_elsewhere };
        if let Ok(slot) = slots.clone().try_acquire_owned() {
            let node = node.clone();
            connections.spawn(async move {
                answer(stream, &node, netns, cgroup).await;
                drop(slot);
            });
        }
    }
}

async fn answer(mut stream: TcpStream, node: &Shared, netns: u64, origin_cgroup: Option<u64>) {
    let Some(request) = Request::read(&mut stream).await else { return };
    let hook = node.lock().gated(netns).and_then(|gated| request.hook(&gated.pod.hooks).cloned());
    match (hook, origin_cgroup) {
        (Some(hook), Some(cgroup)) => {
            session::run(node, netns, &hook, cgroup, &mut stream, ANSWER).await
        }
        _ => drop(stream.write_all(ANSWER).await),
    }
}
