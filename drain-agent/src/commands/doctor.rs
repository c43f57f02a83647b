//! `drain-agent doctor`: one line a check, with the remedy for each that fails.

use std::path::PathBuf;

use anyhow::{anyhow, bail, ensure};
use drain_core::protocol::Request;

use super::{ask::ask, say};
use crate::{
    cli::{Cni, Kernel},
    ebpf::{self, Pins},
    host,
    install::Installer,
    views::{GateState, Status},
};

pub fn doctor(pod: Option<&str>, kernel: &Kernel, cni: &Cni) -> anyhow::Result<()> {
    let shown = |path: PathBuf| path.display().to_string();
    let installer = Installer::new(cni);
    let status = ask::<Status>(&cni.run_dir.get(), &Request::Status);
    let agent = status
        .as_ref()
        .map(|status| format!("{} sandboxes", status.sandboxes.len()))
        .map_err(|error| anyhow!("{error:#}"));
    let mut checks = vec![
        ("kernel", host::kernel()),
        ("privileges", host::capabilities().map(|()| "enough".to_owned())),
        ("sock_diag", host::sock_diag().map(|()| "lists TCP sockets".to_owned())),
        ("cgroup", host::cgroup(kernel.cgroup.as_deref()).map(shown)),
        ("bpffs", host::bpffs(&kernel.pin_dir).map(|()| shown(kernel.pin_dir.clone()))),
        ("programs", programs(&Pins::new(&kernel.pin_dir))),
        ("agent", agent),
        ("binary", installer.check_binary().map(shown)),
        ("chain entry", installer.check_entry().map(shown)),
    ];
    if let Some(pod) = pod {
        checks.push(("gate", status.and_then(|status| gate(status, pod))));
    }
    for (name, result) in &checks {
        match result {
            Ok(finding) => say(format_args!("ok    {name:<12} {finding}"))?,
            Err(problem) => say(format_args!("FAIL  {name:<12} {problem:#}"))?,
        }
    }
    let failed = checks.iter().filter(|(_, result)| result.is_err()).count();
    ensure!(failed == 0, "{failed} of {} checks failed", checks.len());
    Ok(())
}

fn programs(pins: &Pins) -> anyhow::Result<String> {
    Ok(match (pins.check()?, ebpf::kernel_offsets()) {
        (true, _) => "the counter is attached, and the shield is loaded".to_owned(),
        (false, Err(error)) => format!("the counter is attached; there is no shield: {error:#}"),
        (false, Ok(_)) => {
            "the counter is attached; the agent's log says why there is no shield".to_owned()
        }
    })
}

fn gate(status: Status, pod: &str) -> anyhow::Result<String> {
    let sandboxes = status.select(pod).map_err(|problem| anyhow!(problem))?;
    let listening = sandboxes
        .iter()
        .find(|sandbox| matches!(sandbox.gate, GateState::Listening | GateState::Holding));
    let problems = listening
        .or(sandboxes.first())
        .map(|sandbox| sandbox.gate_problems.join("; "))
        .unwrap_or_default();
    match (listening, problems.is_empty()) {
        (Some(sandbox), true) => Ok(format!("listening in {}", sandbox.name)),
        (Some(sandbox), false) => bail!("listening in {}, but {problems}", sandbox.name),
        (None, false) => bail!("not listening: {problems}"),
        (None, true) => bail!(
            "not listening: give a container a preStop httpGet to /cni-drain on the gate's port, and run the agent with --node-name"
        ),
    }
}
