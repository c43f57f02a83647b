//! The settings, records and answers that cni-drain's users see, as serde types and as tables.
//!
//! It builds on any system, so that a client need not run on Linux. Only reading the node's own
//! clock is left out elsewhere.

pub mod doubt;
pub mod drain;
pub mod flow;
pub mod gate;
pub mod mesh;
pub mod obstacle;
pub mod record;
pub mod settings;
pub mod status;
#[cfg(feature = "tables")]
pub mod tables;
pub mod tcp;
pub mod termination;
pub mod text;
pub mod time;
pub mod totals;
pub mod value;
