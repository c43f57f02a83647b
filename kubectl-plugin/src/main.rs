//! `kubectl cni-drain`: asks every node's agent, and puts their answers together.

mod agents;
mod args;
mod commands;
mod health;
mod timeline;

use std::{io, process::ExitCode};

use clap::Parser;
use drain_api::text::Plain;

use crate::args::Cli;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let result = match args::asked_to_complete() {
        Some(words) => commands::print(args::completions(&words).join("\n")),
        None => commands::run(Cli::parse()).await,
    };
    let is_pipe_closed = |error: &anyhow::Error| {
        error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    match result {
        Err(error) if !is_pipe_closed(&error) => {
            eprintln!("error: {}", Plain(format_args!("{error:#}")));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
