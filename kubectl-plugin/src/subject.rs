//! The workload or the pod that a command is asked about. Pure.

use std::{fmt, str::FromStr};

use drain_api::termination::{Termination, Workload};

const SHORT_NAMES: [(&str, &str); 8] = [
    ("cj", "cronjob"),
    ("deploy", "deployment"),
    ("ds", "daemonset"),
    ("po", "pod"),
    ("rc", "replicationcontroller"),
    ("ro", "rollout"),
    ("rs", "replicaset"),
    ("sts", "statefulset"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    /// In lower case, and singular or plural.
    kind: String,
    pub name: String,
}

impl Subject {
    pub fn pod(name: &str) -> Self {
        Self { kind: "pod".to_owned(), name: name.to_owned() }
    }

    pub fn is_pod(&self) -> bool {
        self.has_kind("pod")
    }

    pub fn includes(&self, termination: &Termination) -> bool {
        if self.is_pod() {
            return termination.name.pod == self.name;
        }
        self.is(&termination.workload())
    }

    pub fn is(&self, workload: &Workload) -> bool {
        self.has_kind(&workload.kind) && workload.name == self.name
    }

    pub fn has_kind(&self, kind: &str) -> bool {
        self.kind
            .strip_prefix(&kind.to_lowercase())
            .is_some_and(|ending| matches!(ending, "" | "s" | "es"))
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

/// As kubectl takes it: `deployment/web`, `deploy/web` or `Deployments.apps/web`.
impl FromStr for Subject {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.trim().split_once('/');
        let (kind, name) = parts
            .filter(|(kind, name)| !kind.is_empty() && !name.is_empty() && !name.contains('/'))
            .ok_or("expected KIND/NAME, such as deployment/web")?;
        let kind = kind.split('.').next().unwrap_or(kind).to_lowercase();
        let long = SHORT_NAMES.iter().find(|(short, _)| *short == kind);
        Ok(Self { kind: long.map_or(kind, |(_, long)| (*long).to_owned()), name: name.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_kind_is_known_however_kubectl_takes_it() {
        let termination = json!({"pod": "web-1", "kind": "Deployment", "workload": "web", "outcome": "idle", "bytesLost": 0, "bytesSaved": 0, "endedAtMs": 0});
        let termination = serde_json::from_value(termination).unwrap();
        let includes =
            |text: &str| text.parse().map(|one: Subject| one.includes(&termination)).ok();
        for text in
            ["deployment/web", " deploy/web\n", "Deployments.apps/web", "po/web-1", "pods/web-1"]
        {
            assert_eq!(includes(text), Some(true), "{text}");
        }
        assert_eq!(["sts/web", "deployment/web-1", "pod/web"].map(includes), [Some(false); 3]);
        assert_eq!(["web", "deploy/", "/web", "a/b/c"].map(includes), [None; 4]);
    }
}
