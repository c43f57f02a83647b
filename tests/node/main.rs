//! The real binaries on a node made of namespaces. Run with `cargo xtask test --layer node`.

mod against_sleep;
mod ambient;
mod cilium;
mod cli;
mod connections;
mod cost;
mod count;
mod datapaths;
mod doctor;
mod fallback_sleep;
mod faults;
mod filters;
mod gate_port;
mod goaway;
mod guard;
mod half_closed;
mod hold;
mod insertions;
mod install;
mod late;
mod limits;
mod loss;
mod matrix;
mod memory;
mod monitoring;
mod moving;
mod mptcp;
mod old_kernels;
mod owners;
mod proxy_header;
mod reap;
mod report;
mod reset;
mod rewrite;
mod scale;
mod shield;
mod shifter;
mod sidecar;
mod soak;
mod stranded;
mod streams;
mod table;
mod tenant;
mod unreachable;
mod verbs;
mod verifier;

use drain_tests::{agent::Agent, gate, isolated, lab::Lab};

/// A node with no agent.
fn on_node(scenario: impl FnOnce(&Lab)) {
    isolated(|| scenario(&Lab::start()));
}

fn with_agent(scenario: impl FnOnce(&Lab, &Agent)) {
    on_node(|lab| scenario(lab, &Agent::start()));
}

/// An agent, and the pods that will have a hook, each with its query.
fn with_gates(pods: &[(&str, &str)], scenario: impl FnOnce(&Lab, Agent)) {
    on_node(|lab| {
        pods.iter().for_each(|(name, query)| gate::declare(name, query));
        scenario(lab, Agent::start());
    });
}
