//! What a proxy in the pod does to the question of which ports its clients use.

use std::collections::BTreeSet;

use drain_api::{flow::State, mesh::Mesh, tcp::Flow};
use drain_pod::parameters::Parameters;
use drain_wire::{inner::InnerConnections, pod::Tables};

pub struct Proxy<'a> {
    mesh: Option<Mesh>,
    inner: Option<&'a InnerConnections>,
    /// The sockets that have both ends in the pod. They may be older than `inner`.
    open: Vec<&'a Flow>,
}

impl<'a> Proxy<'a> {
    pub fn new(sockets: &'a [Flow], tables: Tables<'a>, gate_port: u16) -> Self {
        let listeners = sockets.iter().filter(|socket| socket.state == State::Listen);
        let listening = BTreeSet::from_iter(listeners.map(|listener| listener.local.port()));
        let is_a_hop = |flow: &&Flow| {
            let port = flow.local.port();
            flow.state.is_live()
                && flow.is_internal()
                && listening.contains(&port)
                && port != gate_port
        };
        Self {
            mesh: Mesh::of(|port| listening.contains(&port)),
            inner: tables.clients.map(|clients| &clients.inner),
            open: sockets.iter().filter(is_a_hop).collect(),
        }
    }

    /// The hook's `ports` whose clients may be connected to another, with a proxy between.
    pub fn forwarded_ports(&self, parameters: &Parameters) -> Vec<u16> {
        let is_forwarded = |&port: &u16| {
            self.mesh.is_some_and(Mesh::is_sidecar)
                || self.inner.is_some_and(|inner| inner.may_have_gone_to(port))
                || self.open.iter().any(|flow| flow.local.port() == port)
        };
        parameters.ports.iter().copied().filter(is_forwarded).collect()
    }

    /// Whether ztunnel is there, and each connection that it passes on shows as a client's. One
    /// that it made from the pod's own address would not.
    pub fn is_ambient(&self) -> bool {
        self.mesh == Some(Mesh::IstioAmbient)
            && self.inner.is_some_and(|inner| !inner.has_used_pod_address.get())
            && self.open.iter().all(|flow| flow.local.ip().is_loopback())
    }
}
