//! The preStop gate: a listener inside the pod's netns that answers kubelet's hook once the pod's
//! clients have moved on. The decision itself is `drain_core::gate`.

mod arrivals;
mod listener;
mod request;
mod run;
mod session;

use drain_core::hook::Parameters;
pub use listener::{Answered, Listener};
pub use run::{GateOutcome, GateRun};

pub struct Config {
    pub port: u16,
    pub defaults: Parameters,
}
