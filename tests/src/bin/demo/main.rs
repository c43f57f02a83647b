//! `cargo xtask demo`: the hold and the gate, each beside what happens without it.

mod download;
mod rollout;

use std::process::ExitCode;

use drain_tests::{
    agent::{self, Agent},
    gate, isolated_program,
    lab::Lab,
    shell::succeed,
};

fn main() -> ExitCode {
    if isolated_program(demo, &[]) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn demo() {
    gate::declare(rollout::GATED, "");
    let (lab, _agent) = (Lab::start(), Agent::start());
    download::show(&lab);
    rollout::show(&lab);
    print!("\n$ drain-agent history\n{}", succeed(&mut agent::command(&["history"])));
}
