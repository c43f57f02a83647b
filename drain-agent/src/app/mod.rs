//! Builds the parts of the two long-running commands, and supervises them.

pub mod agent;
pub mod evacuator;
mod probes;
mod service;

pub use service::{block_on, start_logging};
