//! `kubectl cni-drain`: asks every node's agent, and puts their answers together.

mod agents;
mod args;
mod cluster;
mod commands;
mod health;
mod history;
mod report;
mod subject;
mod timeline;

use std::process::ExitCode;

use clap::Parser;
use drain_api::text::Plain;

use crate::{
    args::{Cli, Command},
    report::Verdict,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    if let Some(words) = args::asked_to_complete() {
        let printed = commands::print(args::completions(&words).join("\n"));
        return printed.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let cli = Cli::parse();
    commands::run(&cli).await.unwrap_or_else(|error| {
        eprintln!("error: {}", Plain(format_args!("{error:#}")));
        match cli.command {
            // A pipeline must not take this for failed requests.
            Command::Report(options) if options.check => Verdict::NOT_MEASURED.into(),
            _ => ExitCode::FAILURE,
        }
    })
}
