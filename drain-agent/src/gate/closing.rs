//! Has the filters tell a pod's clients to close, for as long as a hook runs.

use std::{collections::BTreeSet, sync::Arc};

use drain_core::time::Uptime;

use super::{Context, LEASE};
use crate::model::Cookie;

/// While this is renewed, and until it is dropped, responses from its ports say `close`.
pub struct Closing {
    cookie: Cookie,
    ports: BTreeSet<u16>,
    context: Arc<Context>,
}

impl Closing {
    pub fn new(cookie: Cookie, context: Arc<Context>) -> Self {
        Self { cookie, ports: BTreeSet::new(), context }
    }

    pub fn renew(&mut self, ports: &BTreeSet<u16>) {
        self.ports.extend(ports);
        self.set(ports, Uptime::now() + LEASE);
    }

    /// A failure leaves clients where they are, and the gate's report then says so.
    fn set(&self, ports: &BTreeSet<u16>, until: Uptime) {
        for &port in ports {
            let _ = self.context.maps().set_closing(self.cookie, port, until);
        }
    }
}

/// Another hook of the pod's that is still running renews the ports at its next look.
impl Drop for Closing {
    fn drop(&mut self) {
        self.set(&self.ports, Uptime::default());
    }
}
