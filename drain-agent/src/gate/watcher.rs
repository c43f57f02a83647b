//! One look of a hook: read the netns, ask `wait.rs`, and go on telling clients to close. It blocks.

use std::{collections::BTreeSet, io, sync::Arc};

use drain_core::{
    hook::{KeepAlive, Parameters, Until},
    time::Uptime,
};

use super::{
    Admitted, Context, LEASE,
    sockets::Sockets,
    wait::{Next, Seen, Wait},
};
use crate::model::{Answered, Cookie, HookFacts, Pod, Target, Traffic};

/// What a hook keeps from one look to the next.
pub struct Watcher {
    target: Target,
    pod: Pod,
    started: Uptime,
    wait: Wait,
    closing: Closing,
    /// The traffic up to the first look, and the connections that were open then.
    first: Option<(Traffic, u64)>,
}

impl Watcher {
    pub fn new(
        admitted: &Admitted,
        parameters: Parameters,
        started: Uptime,
        context: Arc<Context>,
    ) -> Self {
        let cookie = admitted.record.netns_cookie;
        Self {
            target: Target { path: admitted.record.netns.clone(), cookie },
            pod: admitted.pod.clone(),
            started,
            wait: Wait::new(parameters),
            closing: Closing { cookie, ports: BTreeSet::new(), context },
            first: None,
        }
    }

    pub fn look(&mut self, answered: &mut Answered, facts: &HookFacts) -> io::Result<Next> {
        let Answered { run, filter, arrivals_by_then } = answered;
        let sockets = Sockets::read(&self.target, &self.closing.context)?;
        if self.first.is_none()
            && filter.parameters.until == Until::Safe
            && filter.parameters.ports.is_empty()
        {
            filter.left_out = self.pod.ports_left_out(&sockets.tcp_ports);
        }
        let snapshot = sockets.into_snapshot(filter, &self.closing.context);
        *arrivals_by_then = snapshot.traffic.connections;
        let now = self.started.elapsed();
        let next =
            self.wait.step(&Seen { started: self.started, now, snapshot: &snapshot, facts }, run);

        let (before, open) =
            *self.first.get_or_insert((snapshot.traffic, snapshot.inbound.len() as u64));
        let accepted = |traffic: Traffic| traffic.connections.saturating_sub(traffic.refused);
        run.connections_served = open + accepted(snapshot.traffic).saturating_sub(accepted(before));
        let told = snapshot.traffic.told.saturating_sub(before.told);
        // A pod that lives on could otherwise keep it up for ever, by calling again and again.
        let is_allowed = !facts.is_opted_out && (facts.is_terminating || !run.is_from_pod);
        if filter.parameters.keep_alive == KeepAlive::Close && is_allowed {
            run.not_moved = snapshot.not_moved(now);
            run.connections_not_moved = run.not_moved.total();
            run.connections_moved = told.saturating_sub(run.not_moved.ignored);
            if next != Next::Answer {
                self.closing.renew(&snapshot.tcp_ports);
            }
        }
        Ok(next)
    }
}

/// While this is renewed, and until it is dropped, responses from these ports say `close`.
struct Closing {
    cookie: Cookie,
    ports: BTreeSet<u16>,
    context: Arc<Context>,
}

impl Closing {
    fn renew(&mut self, ports: &BTreeSet<u16>) {
        self.ports.extend(ports);
        self.set(Uptime::now() + LEASE);
    }

    /// A failure leaves clients where they are, and the gate's report then says so.
    fn set(&self, until: Uptime) {
        for &port in &self.ports {
            let _ = self.context.maps().set_closing(self.cookie, port, until);
        }
    }
}

/// Another hook of the pod's that is still running renews the ports at its next look.
impl Drop for Closing {
    fn drop(&mut self) {
        self.set(Uptime::default());
    }
}
