//! The node agent, and the command line that talks to it.

// Imports point one way, down this list. `import_tests.rs` holds them to it.
mod cli;

mod app;

mod install;
mod kube;
mod serve;

mod node;

mod gate;

mod journal;

mod ebpf;
mod memory;
mod model;

mod blocking;
mod heap;
mod host;
mod kubelet;
mod listen;
mod readable;

#[cfg(test)]
mod import_tests;

use std::{io, process::ExitCode};

fn main() -> ExitCode {
    let Err(error) = cli::run() else { return ExitCode::SUCCESS };
    // `drain-agent history | head` is no failure.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    eprintln!("drain-agent: {error:#}");
    ExitCode::FAILURE
}
