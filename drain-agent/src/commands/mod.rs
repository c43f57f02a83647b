//! One function for each subcommand.

mod ask;
mod doctor;
mod run;
mod service;
mod tables;

use std::io::{self, Write};

use clap::CommandFactory;
use drain_core::{protocol::Request, text::Plain};

use self::ask::{ask, report};
use crate::{
    cli::{Cli, Cni, Command},
    ebpf::Pins,
    install::Installer,
    socket,
    views::Released,
};

pub fn dispatch(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Run(options) => run::agent(*options),
        Command::Evacuator(options) => run::evacuator(options),
        Command::Status(options) => report(&options, &Request::Status, tables::status),
        Command::History(options) => report(&options, &Request::History, tables::history),
        Command::Flows { pod, report: options } => {
            report(&options, &Request::Flows { pod }, tables::flows)
        }
        Command::Release { pod, run_dir, .. } => {
            let Released { released } = ask(&run_dir.get(), &Request::Release { pod })?;
            if released.is_empty() {
                say("no hold or gate is running")?;
            }
            released.iter().try_for_each(|pod| say(format_args!("released {pod}")))
        }
        Command::Install(cni) => install(&cni),
        Command::Uninstall { cni, pin_dir } => uninstall(&cni, pin_dir.as_deref().map(Pins::new)),
        Command::Doctor { pod, kernel, cni } => doctor::doctor(pod.as_deref(), &kernel, &cni),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "drain-agent", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}

fn install(cni: &Cni) -> anyhow::Result<()> {
    for warning in cni.plugin_config.iter().flat_map(|entry| entry.settings().1) {
        eprintln!("drain-agent: warning: {warning}");
    }
    let installed = Installer::new(cni).install()?;
    let verb = if installed.was_written { "installed in" } else { "already in" };
    say(format_args!("{verb} {}", installed.conflist.display()))
}

fn uninstall(cni: &Cni, pins: Option<Pins>) -> anyhow::Result<()> {
    let _no_agent = pins.as_ref().map(|_| socket::lock(&cni.run_dir.get())).transpose()?;
    let changed = Installer::new(cni).uninstall()?;
    if changed.is_empty() {
        say(format_args!("no conflist in {} has our entry", cni.cni_conf_dir.display()))?;
    }
    changed.iter().try_for_each(|path| say(format_args!("restored {}", path.display())))?;
    pins.map_or(Ok(()), |pins| pins.remove_all())
}

fn say(line: impl std::fmt::Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", Plain(line))?)
}
