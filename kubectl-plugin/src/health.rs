//! Judges a node by what its agent says of it. Pure.

use drain_api::status::{GateState, NodeStatus};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    Ok,
    /// It is protected less well than it could be.
    Warn,
    Fail,
}

#[derive(Serialize)]
pub struct Health {
    pub node: String,
    pub health: Level,
    pub version: String,
    pub sandboxes: Option<usize>,
    pub problems: Vec<String>,
}

impl Health {
    pub fn unseen(node: String, health: Level, problem: String) -> Self {
        Self { node, health, version: String::new(), sandboxes: None, problems: vec![problem] }
    }

    pub fn of(node: &str, status: &NodeStatus) -> Self {
        let (info, sandboxes) = (&status.info, &status.sandboxes);
        let unreachable = sandboxes.iter().find_map(|sandbox| sandbox.unreachable.as_ref());
        let gateless = sandboxes.iter().find(|sandbox| sandbox.gate == GateState::Failed);
        let findings = [
            (
                Level::Fail,
                status
                    .not_ready
                    .as_ref()
                    .map(|why| format!("not ready: {}", why.replace('\n', "; "))),
            ),
            (Level::Fail, unreachable.map(|why| format!("a sandbox is unreachable: {why}"))),
            (
                Level::Warn,
                gateless.map(|one| {
                    format!("{} has no gate: {}", one.name, one.gate_problems.join("; "))
                }),
            ),
            (
                Level::Warn,
                info.filter_problem.as_ref().map(|why| format!("gates only sleep: {why}")),
            ),
            (
                Level::Warn,
                (!info.has_shield)
                    .then(|| "there is no shield, and failed requests are not counted".to_owned()),
            ),
            (
                Level::Warn,
                (!info.is_pinned).then(|| "there is no bpffs to pin the programs on".to_owned()),
            ),
        ];
        let (levels, problems): (Vec<_>, _) =
            findings.into_iter().filter_map(|(level, text)| Some((level, text?))).unzip();
        let health = levels.into_iter().max().unwrap_or(Level::Ok);
        Self {
            node: node.to_owned(),
            health,
            version: status.version.clone(),
            sandboxes: Some(sandboxes.len()),
            problems,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_is_as_healthy_as_its_worst_finding() {
        for (is_pinned, not_ready, expected) in [
            (true, None, Level::Ok),
            (false, None, Level::Warn),
            (false, Some("no entry"), Level::Fail),
        ] {
            let status = json!({"version": "1", "sandboxes": [], "hasShield": true, "isPinned": is_pinned, "notReady": not_ready});
            assert_eq!(
                Health::of("node", &serde_json::from_value(status).unwrap()).health,
                expected
            );
        }
    }
}
