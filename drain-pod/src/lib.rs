//! What a pod's spec means: its hooks, ports, network, Services and owner, what the label does to it, and what
//! its owner should change. The agent, `preview`, `inject` and the advice all read a pod here.
//!
//! It is pure, and builds on any system.

pub mod advice;
pub mod control;
pub mod destination;
pub mod hooks;
pub mod kept;
pub mod label;
pub mod limits;
pub mod network;
pub mod owner;
pub mod parameters;
pub mod ports;
pub mod pre_stop;
pub mod remedy;
pub mod report;
pub mod spec;
pub mod template;
