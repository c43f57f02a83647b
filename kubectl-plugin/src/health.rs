//! Judges a node by what its agent says of it. Pure.

use drain_api::status::{GateState, NodeStatus};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    /// It is protected.
    Ok,
    /// It is protected less well than it could be.
    Warn,
    /// Something on it is not protected.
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
        let (mut health, mut problems) = (Level::Ok, Vec::new());
        let mut add = |level: Level, problem: String| {
            health = health.max(level);
            problems.push(problem);
        };
        if let Some(why) = &status.not_ready {
            add(Level::Fail, format!("not ready: {}", why.replace('\n', "; ")));
        }
        if let Some(why) = sandboxes.iter().find_map(|sandbox| sandbox.unreachable.as_ref()) {
            add(Level::Fail, format!("a sandbox is unreachable: {why}"));
        }
        if let Some(one) = sandboxes.iter().find(|sandbox| sandbox.gate == GateState::Failed) {
            add(Level::Warn, format!("{} has no gate: {}", one.name, one.gate_problems.join("; ")));
        }
        if let Some(why) = &info.filter_problem {
            add(Level::Warn, format!("gates only sleep: {why}"));
        }
        if !info.has_shield {
            add(Level::Warn, "there is no shield, and failed requests are not counted".to_owned());
        }
        if !info.is_pinned {
            add(Level::Warn, "there is no bpffs to pin the programs on".to_owned());
        }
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
