//! What `doctor` says of one pod's hook, and of the way to its gate.

use std::time::Duration;

use anyhow::Context;
use drain_api::{
    mesh::Mesh,
    status::{FilterCheck, GateState, Info, NetworkCheck, Reach, SandboxStatus},
};
use tokio::time::timeout;

use super::Finding;
use crate::{
    app,
    cli::args,
    kube::injection::{self, Explanation},
};

/// Why the pod has the hook or not. `None` if the cluster knows no such pod.
pub fn hook(pod: &str, chart: args::Injection) -> Option<(&'static str, Finding)> {
    let (node_name, rules) = (chart.node_name?, chart.rules.into());
    let answer = injection::explain_pod(&node_name, pod, &rules, chart.gate_inject);
    let explained = app::block_on(async {
        timeout(Duration::from_secs(5), answer).await.context("the API server does not answer")?
    });
    let finding = match explained.transpose()? {
        Ok(Explanation::AsAsked(text)) => Finding::Ok(text),
        Ok(Explanation::Mistake(text)) => Finding::Warn(text),
        Err(error) => Finding::Warn(format!("{error:#}")),
    };
    Some(("hook", finding))
}

pub fn gate(sandboxes: &[SandboxStatus], info: &Info) -> Finding {
    let listening = sandboxes
        .iter()
        .find(|sandbox| matches!(sandbox.gate, GateState::Listening | GateState::Holding));
    let problems = listening
        .or(sandboxes.first())
        .map(|sandbox| sandbox.gate_problems.join("; "))
        .unwrap_or_default();
    match (listening, problems.is_empty()) {
        (Some(sandbox), true) => Finding::Ok(format!("listening in {}", sandbox.name)),
        (Some(sandbox), false) => {
            Finding::Fail(format!("listening in {}, but {problems}", sandbox.name))
        }
        (None, false) => Finding::Fail(format!("not listening: {problems}")),
        (None, true) if info.watches_pods => Finding::Ok("none, as the pod has no hook".to_owned()),
        (None, true) => Finding::Ok("none, as the agent has no --node-name to see hooks by".into()),
    }
}

pub fn filters(check: FilterCheck) -> Finding {
    match check {
        FilterCheck::Working => Finding::Ok("they saw a call from the node".to_owned()),
        FilterCheck::PutBack => Finding::Warn(
            "something had removed or bypassed them, and they were put back: find what changes the tc programs of the pod's interface".into(),
        ),
        FilterCheck::Bypassed => Finding::Fail(
            "they are bypassed, so the gate is a sleep: have the tc program in front of them pass packets on, with TC_ACT_UNSPEC".into(),
        ),
        FilterCheck::Unreachable => {
            Finding::Warn("they could not be tested: the node cannot connect to the gate's port".into())
        }
    }
}

pub fn network(check: NetworkCheck) -> Vec<(&'static str, Finding)> {
    let NetworkCheck { mesh, reach, gate_port, has_no_grace, was_followed_late } = check;
    let late = was_followed_late.then(|| Finding::Warn(
        "the pod was already serving when it got the filters, so the connections that were open then are of unknown kind, and cannot be moved: that passes when they close, or the pod is replaced".into(),
    ));
    let no_grace = has_no_grace.then(|| Finding::Warn(
        "terminationGracePeriodSeconds is 0, which acts as a force delete: no hook runs, and Calico or Cilium cut the network before the hold; set it to 1 or more".into(),
    ));
    let findings = [
        ("path", reach.map(|reach| path(reach, mesh, gate_port))),
        (
            "mesh",
            mesh.map(|mesh| Finding::Ok(format!("{mesh}, by the ports that listen in the pod"))),
        ),
        ("connections", late),
        ("grace period", no_grace),
    ];
    findings.into_iter().filter_map(|(name, finding)| Some((name, finding?))).collect()
}

fn path(reach: Reach, mesh: Option<Mesh>, port: u16) -> Finding {
    let bypass = match mesh {
        Some(Mesh::Linkerd) => format!("add {port} to config.linkerd.io/skip-inbound-ports"),
        Some(Mesh::IstioSidecar) => {
            format!("add {port} to traffic.sidecar.istio.io/excludeInboundPorts")
        }
        _ => format!("keep port {port} out of the pod's redirection"),
    };
    match reach {
        Reach::Reached => Finding::Ok("reached: a call from the node came straight to the gate".into()),
        Reach::Proxied => Finding::Warn(
            "proxied: the hook is a plain sleep, and does not wait while no agent runs; a sleep hook would".into(),
        ),
        Reach::Intercepted => Finding::Fail(format!(
            "intercepted: a proxy accepted a call from the node and did not pass it on, so the hook does not wait: {bypass}"
        )),
        Reach::Refused => Finding::Fail(format!(
            "refused: a firewall rejects calls from the node, so the hook does not wait: allow port {port}"
        )),
        Reach::Dropped => Finding::Warn(format!(
            "dropped: a firewall or security group lets no call from the node through. The agent ends the hook on the node, but with no agent it takes the whole grace period: allow port {port}"
        )),
    }
}
