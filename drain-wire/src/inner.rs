//! The ports to which a pod has connected from inside. That is how a sidecar passes requests on.

use zerocopy::{FromBytes, IntoBytes};

use crate::shared::Flag;

/// A prime, so that round port numbers seldom share a place.
const PLACES: usize = 127;

#[repr(C)]
#[derive(Debug, FromBytes, IntoBytes)]
pub struct InnerConnections {
    ports: [Flag; PLACES],
    /// Whether one was made to the pod's own address, and not to a loopback one.
    pub has_used_pod_address: Flag,
}

impl Default for InnerConnections {
    fn default() -> Self {
        let ports = core::array::from_fn(|_| Flag::default());
        Self { ports, has_used_pod_address: Flag::default() }
    }
}

impl InnerConnections {
    #[inline(always)]
    pub fn note(&self, port: u16, is_to_loopback: bool) {
        self.place(port).set(true);
        if !is_to_loopback {
            self.has_used_pod_address.set(true);
        }
    }

    /// It is also true of a port that shares its place with one that has had a connection.
    pub fn may_have_gone_to(&self, port: u16) -> bool {
        self.place(port).get()
    }

    #[inline(always)]
    fn place(&self, port: u16) -> &Flag {
        // The verifier knows no bound for a remainder, and the compiler would leave a check out.
        let index = core::hint::black_box(usize::from(port) % PLACES);
        &self.ports[index.min(PLACES - 1)]
    }
}
