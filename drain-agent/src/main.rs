//! The node agent, and the command line that talks to it.

mod cli;
mod commands;
mod ebpf;
mod gate;
mod host;
mod http;
mod install;
mod kube;
mod listen;
mod metrics;
mod node;
mod readable;
mod socket;
mod views;

use std::{io, process::ExitCode};

use clap::Parser;

fn main() -> ExitCode {
    let Err(error) = commands::dispatch(cli::Cli::parse().command) else {
        return ExitCode::SUCCESS;
    };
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
