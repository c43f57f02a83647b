//! The command line: its arguments, and one function for each subcommand.

mod args;
mod ask;
mod doctor;

use std::io::{self, Write};

use clap::{CommandFactory, Parser};
use drain_api::{
    status::{History, Released},
    tables,
    text::Plain,
    time::Uptime,
    value,
};
use drain_core::protocol::Request;

use self::{
    args::{Cli, Cni, Command, Evacuator, Run},
    ask::{ask, report, show},
};
use crate::{app, ebpf::Pins, install::Pass, kube, serve::socket};

pub fn run() -> anyhow::Result<()> {
    match Cli::parse().command {
        Command::Run(args) => run_agent(*args),
        Command::Evacuator(args) => run_evacuator(args),
        Command::Status(options) => report(&options, &Request::Status, tables::status),
        Command::History { pod, report: options } => {
            let mut history: History = ask(&options.run_dir.get(), &Request::History)?;
            if let Some(pod) = pod {
                history = history.select(&pod);
            }
            show(&options, &history, |history| tables::history(history, Uptime::now()))
        }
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
        Command::Doctor { pod, kernel, cni, injection } => {
            doctor::doctor(pod.as_deref(), &kernel, &cni, injection)
        }
        Command::ApplyPolicy { owner, file } => app::block_on(kube::apply_policy(&owner, &file)),
        Command::RemovePolicy { name } => app::block_on(kube::remove_policy(&name)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "drain-agent", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}

fn run_agent(args: Run) -> anyhow::Result<()> {
    args.log.start();
    app::agent::run(app::agent::Options {
        installer: args.cni.installer(),
        installs: args.install,
        pin_dir: args.kernel.pin_dir,
        cgroup: args.kernel.cgroup,
        max_flows: args.max_flows,
        may_use_bpf_loop: !args.without_bpf_loop,
        listen: args.listen,
        rules: args.cluster.rules.into(),
        follow_namespaces: value::list(&args.cluster.follow_namespaces.to_lowercase())
            .map(str::to_owned)
            .collect(),
        runtime: args.cni.runtime,
        netns_dir: args.cluster.netns_dir,
        gate_defaults: args.cluster.gate_defaults,
        node_name: args.cluster.node_name,
        evacuate_after: args.cluster.evacuate_after,
        daemon_set: args.cluster.daemon_set,
    })
}

fn run_evacuator(args: Evacuator) -> anyhow::Result<()> {
    args.log.start();
    let Evacuator { after, state, deletions_per_minute, dry_run, listen, .. } = args;
    let options = kube::evacuator::Options { after, state, deletions_per_minute, dry_run };
    app::evacuator::run(options, listen)
}

fn install(cni: &Cni) -> anyhow::Result<()> {
    for warning in cni.plugin_config.iter().flat_map(|entry| entry.settings().1) {
        eprintln!("drain-agent: warning: {warning}");
    }
    let Pass { written, removed, result } = ask::installer(cni).install();
    let in_use = result.as_ref().ok().map(|chain| chain.entry_path());
    for path in written.iter().filter(|&path| Some(path) != in_use) {
        say(format_args!("wrote {}", path.display()))?;
    }
    removed.iter().try_for_each(|path| say(format_args!("removed {}", path.display())))?;
    let path = result?.entry_path().clone();
    let verb = if written.contains(&path) { "installed in" } else { "already in" };
    say(format_args!("{verb} {}", path.display()))
}

fn uninstall(cni: &Cni, pins: Option<Pins>) -> anyhow::Result<()> {
    let _no_agent = pins.as_ref().map(|_| socket::lock(&cni.run_dir.get())).transpose()?;
    let Pass { written, removed, result } = cni.installer().uninstall();
    written.iter().try_for_each(|path| say(format_args!("restored {}", path.display())))?;
    removed.iter().try_for_each(|path| say(format_args!("removed {}", path.display())))?;
    result?;
    if written.is_empty() && removed.is_empty() {
        say(format_args!("no conflist in {} has our entry", cni.cni_conf_dir.display()))?;
    }
    pins.map_or(Ok(()), |pins| pins.remove_all())
}

fn say(line: impl std::fmt::Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", Plain(line))?)
}
