//! The real binaries on a node made of namespaces. Run with `cargo xtask test --layer node`.

mod cli;
mod count;
mod doctor;
mod faults;
mod guard;
mod hold;
mod install;
mod limits;
mod owners;
mod reap;
mod reset;
mod shield;
mod soak;
mod table;
mod unreachable;
mod verbs;

use drain_tests::{agent::Agent, isolated, lab::Lab};

/// A node with no agent.
fn on_node(scenario: impl FnOnce(&Lab)) {
    isolated(|| scenario(&Lab::start()));
}

fn with_agent(scenario: impl FnOnce(&Lab, &Agent)) {
    on_node(|lab| scenario(lab, &Agent::start()));
}
