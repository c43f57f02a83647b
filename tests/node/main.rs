//! The real binaries on a node made of namespaces. Run with `cargo xtask test --layer node`.

mod cli;
mod count;
mod doctor;
mod faults;
mod guard;
mod half_closed;
mod hold;
mod install;
mod late;
mod limits;
mod loss;
mod mptcp;
mod owners;
mod reap;
mod report;
mod reset;
mod scale;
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
