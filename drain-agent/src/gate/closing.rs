//! Has the filters tell a pod's clients to leave, for as long as a hook runs.

use std::{collections::BTreeSet, sync::Arc};

use drain_api::time::Uptime;
use drain_ebpf::PodPort;
use drain_gate::{Moves, Shifter};
use tracing::warn;

use super::{
    Context, LEASE,
    inserting::{self, ShifterRequest},
};
use crate::model::Target;

/// While this is renewed, and until it is dropped, the clients of its ports are told.
pub struct Closing {
    target: Target,
    ports: BTreeSet<PodPort>,
    shifter: ShifterRequest,
    has_warned: bool,
    context: Arc<Context>,
}

impl Closing {
    pub fn new(target: Target, context: Arc<Context>) -> Self {
        Self {
            target,
            ports: BTreeSet::new(),
            shifter: ShifterRequest::default(),
            has_warned: false,
            context,
        }
    }

    pub fn shifter(&self) -> Shifter {
        self.shifter.state
    }

    pub async fn shifter_changed(&mut self) {
        self.shifter.changed().await;
    }

    pub async fn renew(&mut self, moves: &Moves) {
        let cookie = self.target.cookie;
        if moves.wants_shifter {
            self.shifter.ask(cookie, &self.context);
        }
        let of_http1 = moves.close_ports.iter().map(|&port| PodPort::for_http1(cookie, port));
        let of_http2 = moves.goaway_ports.iter().map(|&port| PodPort::for_http2(cookie, port));
        let of_headers = moves.header_ports.iter().map(|&port| PodPort::for_header(cookie, port));
        let ports = BTreeSet::from_iter(of_http1.chain(of_http2).chain(of_headers));
        self.set(&(&self.ports - &ports), Uptime::default());
        self.set(&ports, Uptime::now() + LEASE);
        self.ports = ports;
        if let Err(error) = inserting::poke(&self.target, &moves.pokes, &self.context).await
            && !std::mem::replace(&mut self.has_warned, true)
        {
            warn!("an idle HTTP/2 connection may get no GOAWAY, which takes CAP_NET_RAW: {error}");
        }
    }

    /// A failure leaves clients where they are, and the gate's report then says so.
    fn set(&self, ports: &BTreeSet<PodPort>, until: Uptime) {
        for &port in ports {
            let _ = self.context.maps().set_closing(port, until);
        }
    }
}

/// Another hook of the pod's that is still running renews the ports at its next look.
impl Drop for Closing {
    fn drop(&mut self) {
        self.set(&self.ports, Uptime::default());
    }
}
