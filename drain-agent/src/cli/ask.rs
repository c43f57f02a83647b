//! Asks the running agent.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use drain_api::{status::Info, text::Plain};
use drain_core::{
    client::Client,
    protocol::{Reply, Request},
    store::RunDir,
};
use serde::{Serialize, de::DeserializeOwned};

use super::args::{Cni, Report};
use crate::install::{Installer, Runtime};

const PATIENCE: Duration = Duration::from_secs(5);

pub fn ask<T: DeserializeOwned>(run_dir: &RunDir, request: &Request) -> anyhow::Result<T> {
    let no_agent = || format!("no agent answers on {}", run_dir.socket().display());
    let mut client = Client::connect(run_dir).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => anyhow!("{}: the socket is root's alone", no_agent()),
        _ => anyhow!("{} ({error}): start `drain-agent run`, or check --run-dir", no_agent()),
    })?;
    // An agent at its limit says so and hangs up, perhaps before the request is out.
    let _ = client.send(request);
    // Not the error itself, which `main` would take for a closed stdout.
    match client.receive(PATIENCE).map_err(|error| anyhow!("{error}")).with_context(no_agent)? {
        Some(Reply::Ok(answer)) => Ok(answer),
        Some(Reply::Error(problem)) => bail!("{}", Plain(problem)),
        None => bail!("{} within {PATIENCE:?}: it may be frozen", no_agent()),
    }
}

pub fn report<T: Serialize + DeserializeOwned>(
    options: &Report,
    request: &Request,
    table: fn(&T) -> String,
) -> anyhow::Result<()> {
    show(options, &ask(&options.run_dir.get(), request)?, table)
}

pub fn show<T: Serialize>(
    options: &Report,
    answer: &T,
    table: fn(&T) -> String,
) -> anyhow::Result<()> {
    let text = if options.json { serde_json::to_string_pretty(answer)? } else { table(answer) };
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// With no `--runtime`, it goes by the runtime that a running agent has found.
pub fn installer(cni: &Cni) -> Installer {
    let mut installer = cni.installer();
    if cni.runtime.is_none()
        && let Ok(info) = ask::<Info>(&installer.run_dir, &Request::Info)
    {
        installer.runtime = Runtime::named(&info.runtime);
    }
    installer
}
