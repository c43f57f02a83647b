//! `drain-agent doctor`: one line a check, with the remedy for each that is not `ok`.

mod pod;

use std::path::{Path, PathBuf};

use anyhow::ensure;
use drain_api::status::{Info, SandboxStatus, SelectError, Status};
use drain_core::protocol::Request;

use super::{
    args::{Cni, Injection, Kernel},
    ask::{ask, installer},
    say,
};
use crate::{
    ebpf::{self, Pins},
    host,
    install::{Chain, Runtime},
};

#[derive(Debug, PartialEq, Eq)]
enum Finding {
    Ok(String),
    /// The node is protected, but less well than it could be.
    Warn(String),
    Fail(String),
}

impl Finding {
    fn required(result: anyhow::Result<String>) -> Self {
        result.map_or_else(|problem| Self::Fail(format!("{problem:#}")), Self::Ok)
    }

    fn wanted(result: anyhow::Result<String>) -> Self {
        result.map_or_else(|problem| Self::Warn(format!("{problem:#}")), Self::Ok)
    }
}

pub fn doctor(
    pod: Option<&str>,
    kernel: &Kernel,
    cni: &Cni,
    chart: Injection,
) -> anyhow::Result<()> {
    let shown = |path: PathBuf| path.display().to_string();
    let (installer, run_dir) = (installer(cni), cni.run_dir.get());
    let status = ask::<Status>(&run_dir, &Request::Status).map_err(|error| format!("{error:#}"));
    let info = status.as_ref().ok().and_then(|_| ask::<Info>(&run_dir, &Request::Info).ok());
    let checked = installer.check_entry();
    let chain = checked.as_ref().ok().cloned();
    let entry = checked.map(|chain| shown(chain.entry_path().clone()));
    let agent = match &status {
        Ok(status) => reach(&status.sandboxes),
        Err(problem) => Finding::Fail(problem.clone()),
    };
    let says = |text: &'static str| move |()| text.to_owned();
    let programs = programs(&kernel.pin_dir, info.as_ref());
    let mut checks = vec![
        ("kernel", Finding::required(host::kernel(!matches!(programs, Finding::Fail(_))))),
        ("privileges", Finding::required(host::capabilities().map(says("enough")))),
        ("sock_diag", Finding::required(host::sock_diag().map(says("lists TCP sockets")))),
    ];
    if matches!(checks.last(), Some((_, Finding::Ok(_)))) {
        checks.push(("sock_destroy", Finding::wanted(host::sock_destroy().map(says("works")))));
    }
    checks.extend([
        ("cgroup", Finding::required(host::cgroup(kernel.cgroup.as_deref()).map(shown))),
        (
            "bpffs",
            Finding::wanted(host::bpffs(&kernel.pin_dir).map(|()| shown(kernel.pin_dir.clone()))),
        ),
        ("programs", programs),
        ("agent", agent),
        ("binary", Finding::required(installer.check_binary().map(shown))),
        ("chain entry", Finding::required(entry)),
    ]);
    if let Some(chain) = &chain {
        checks.push(("chain order", order(&chain.cutting_before_us())));
    }
    let info = info.unwrap_or_default();
    match (pod, status) {
        (None, Ok(status)) if chain.is_some() => {
            checks.push(("DEL", del(&status.sandboxes, chain.as_ref(), &info, Finding::Warn)));
        }
        (None, _) => {}
        (Some(pod), status) => match status.and_then(|status| status.select(pod).map_err(unseen)) {
            Ok(sandboxes) => {
                checks.push(("DEL", del(&sandboxes, chain.as_ref(), &info, Finding::Fail)));
                checks.extend(
                    sandboxes.first().and_then(|one| pod::hook(&one.name.to_string(), chart)),
                );
                checks.push(("gate", pod::gate(&sandboxes, &info)));
                let unknown = |error: anyhow::Error| Finding::Warn(format!("{error:#}"));
                let check = ask(&run_dir, &Request::CheckFilters { pod: pod.to_owned() });
                let finding =
                    check.transpose().map(|check| check.map_or_else(unknown, pod::filters));
                checks.extend(finding.map(|finding| ("filters", finding)));
                match ask(&run_dir, &Request::CheckNetwork { pod: pod.to_owned() }) {
                    Ok(check) => checks.extend(pod::network(check)),
                    Err(error) => checks.push(("network", unknown(error))),
                }
            }
            Err(problem) => {
                checks.push(("pod", Finding::Fail(problem)));
                checks.extend(pod::hook(pod.trim(), chart));
            }
        },
    }

    for (name, finding) in &checks {
        match finding {
            Finding::Ok(text) => say(format_args!("ok    {name:<12} {text}"))?,
            Finding::Warn(text) => say(format_args!("warn  {name:<12} {text}"))?,
            Finding::Fail(text) => say(format_args!("FAIL  {name:<12} {text}"))?,
        }
    }
    let failed = checks.iter().filter(|(_, finding)| matches!(finding, Finding::Fail(_))).count();
    ensure!(failed == 0, "{failed} of {} checks failed", checks.len());
    Ok(())
}

fn programs(pin_dir: &Path, info: Option<&Info>) -> Finding {
    let has_shield = match info {
        Some(info) if !info.is_pinned => Ok(info.has_shield),
        _ => Pins::new(pin_dir).check(),
    };
    match (has_shield, info.and_then(|info| info.filter_problem.as_ref())) {
        (Err(problem), _) => Finding::Fail(format!("{problem:#}")),
        (Ok(_), Some(problem)) => Finding::Warn(format!(
            "the counter is attached; gates sleep for each connection in use, and move no client: {problem}"
        )),
        (Ok(true), None) => Finding::Ok("the counter is attached, and the shield is loaded".into()),
        (Ok(false), None) => Finding::Warn(match ebpf::kernel_offsets() {
            Err(error) => format!("the counter is attached; there is no shield: {error:#}"),
            Ok(_) => "the counter is attached; the agent's log says why there is no shield".into(),
        }),
    }
}

fn reach(sandboxes: &[SandboxStatus]) -> Finding {
    let mut problems = sandboxes.iter().filter_map(|sandbox| sandbox.unreachable.as_ref());
    match (problems.next(), problems.count()) {
        (None, _) => Finding::Ok(format!("{} sandboxes", sandboxes.len())),
        (Some(first), others) => Finding::Fail(format!(
            "{} of {} sandboxes are unreachable, and get no gate and no shield: {first}",
            others + 1,
            sandboxes.len()
        )),
    }
}

fn order(cutting_before_us: &[String]) -> Finding {
    if cutting_before_us.is_empty() {
        return Finding::Ok("no plugin that is known to cut a pod's path comes after ours".into());
    }
    Finding::Warn(format!(
        "the DEL of {} runs before ours, and can cut a pod's path before the hold: move our \
         entry to the end of the chain",
        cutting_before_us.join(" and ")
    ))
}

/// Whether these sandboxes' DELs will reach the plugin. `surely_not` is how bad it is if not.
fn del(
    sandboxes: &[SandboxStatus],
    chain: Option<&Chain>,
    info: &Info,
    surely_not: fn(String) -> Finding,
) -> Finding {
    let Some(chain) = chain else {
        return Finding::Fail("it cannot be relied on until the chain entry is mended".to_owned());
    };
    let caches =
        chain.multus.as_ref().map(|_| true).or(Runtime::named(&info.runtime).caches_chain());
    let older: Vec<_> = sandboxes.iter().filter(|sandbox| sandbox.adopted).collect();
    let remedy = "CRI-O and Multus run the chain that a pod started with, so recreate such pods";
    let named = match older[..] {
        _ if caches == Some(false) => {
            return Finding::Ok(format!("{} runs the current chain for every pod", info.runtime));
        }
        [] if info.watches_pods => return Finding::Ok("the plugin has had each ADD".to_owned()),
        [] => {
            return Finding::Ok(
                "the plugin has had the ADD of each pod that the agent knows".into(),
            );
        }
        [only] => only.name.to_string(),
        [first, ..] => format!("{} and {} more", first.name, older.len() - 1),
    };
    match caches {
        Some(_) => {
            surely_not(format!("no DEL will come for {named}, older than the install: {remedy}"))
        }
        None => {
            Finding::Warn(format!("no DEL may come for {named}, older than the install: {remedy}"))
        }
    }
}

fn unseen(error: SelectError) -> String {
    match error {
        SelectError::Ambiguous { .. } => error.to_string(),
        SelectError::Unknown(_) => format!(
            "{error}. A pod on the host's network gets no DEL, and needs none. Any other that \
             runs here is older than the install, and gets no DEL from us under CRI-O or Multus"
        ),
    }
}
