//! The parameters of a preStop hook, which it carries in its path's query.

use std::time::Duration;

use crate::value::{self, Warning};

pub const PATH: &str = "/cni-drain";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// New connections have stopped, and the requests then in flight are answered.
    Quiet,
    /// Requests on existing connections have stopped too.
    Idle,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameters {
    pub quiet: Duration,
    /// `None` derives it from the pod's grace period.
    pub timeout: Option<Duration>,
    pub request_timeout: Duration,
    pub min: Duration,
    /// Empty means all.
    pub ports: Vec<u16>,
    pub until: Until,
}

impl Default for Parameters {
    fn default() -> Self {
        Self {
            quiet: Duration::from_secs(2),
            timeout: None,
            request_timeout: Duration::from_secs(10),
            min: Duration::ZERO,
            ports: Vec::new(),
            until: Until::Quiet,
        }
    }
}

impl Parameters {
    /// These parameters, with those of `query` laid over them. A bad one changes nothing.
    pub fn with_query(&self, query: &str) -> (Self, Vec<Warning>) {
        let mut new = self.clone();
        let mut warnings = Vec::new();
        for (key, text) in form_urlencoded::parse(query.trim().as_bytes()) {
            let duration = value::duration(&text);
            let read = match key.trim().to_lowercase().as_str() {
                "quiet" => duration.map(|limit| new.quiet = limit),
                "timeout" => duration.map(|limit| new.timeout = Some(limit)),
                "requesttimeout" => duration.map(|limit| new.request_timeout = limit),
                "min" => duration.map(|limit| new.min = limit),
                "ports" => ports(&text).map(|ports| new.ports = ports),
                "until" => until(&text).map(|until| new.until = until),
                _ => {
                    warnings.push(Warning::new(
                        &key,
                        &text,
                        "not a parameter of the gate; ignored",
                    ));
                    Ok(())
                }
            };
            warnings.extend(read.err().map(|expected| Warning::unreadable(&key, &text, expected)));
        }
        (new, warnings)
    }

    /// The default leaves the server 5 s to stop, but takes at least half of a short grace period.
    pub fn timeout_within(&self, grace: Duration) -> Duration {
        let default = grace.saturating_sub(Duration::from_secs(5)).max(grace / 2);
        self.timeout.unwrap_or(default).max(self.min)
    }

    pub fn covers(&self, port: u16) -> bool {
        self.ports.is_empty() || self.ports.contains(&port)
    }
}

/// The query of a hook's path, or `None` if the path is not the gate's.
pub fn query_of(target: &str) -> Option<&str> {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    value::is_word(path.trim().trim_matches('/'), PATH.trim_matches('/')).then_some(query)
}

fn ports(text: &str) -> Result<Vec<u16>, &'static str> {
    let port = |item: &str| item.parse().ok().filter(|&port| port != 0);
    value::list(text).map(port).collect::<Option<_>>().ok_or("expected port numbers such as 80,443")
}

fn until(text: &str) -> Result<Until, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "quiet" => Ok(Until::Quiet),
        "idle" => Ok(Until::Idle),
        _ => Err("expected quiet or idle"),
    }
}
