//! `kubectl cni-drain`: asks every node's agent, and puts their answers together.

mod agents;
mod args;
mod cluster;
mod commands;
mod health;
mod history;
mod inject;
mod manifest;
mod preview;
mod report;
mod rollout;
mod subject;
mod templates;
mod text;
mod timeline;
mod workload;

use std::process::ExitCode;

use anyhow::anyhow;
use clap::Parser;
use drain_api::text::Plain;

use crate::args::{Cli, Command};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    if let Some(words) = args::asked_to_complete() {
        let printed = commands::print(args::completions(&words).join("\n"));
        return printed.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let cli = Cli::parse();
    // Dropping the command ends its kubectl, which would otherwise go on lending the user's credentials.
    let result = tokio::select! {
        result = commands::run(&cli) => result,
        () = interruption(), if cli.command.needs_cluster() => Err(anyhow!("interrupted")),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {}", Plain(format_args!("{error:#}")));
        match cli.command {
            // A pipeline must not take this for failed requests.
            Command::Report(options) if options.check => report::UNKNOWN.into(),
            _ => ExitCode::FAILURE,
        }
    })
}

async fn interruption() {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};

        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
        if let [Ok(mut first), Ok(mut second), Ok(mut third)] = kinds.map(signal) {
            return tokio::select! { _ = first.recv() => (), _ = second.recv() => (), _ = third.recv() => () };
        }
    }
    std::future::pending().await
}
