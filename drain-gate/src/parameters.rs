//! The parameters of a preStop hook, which it carries in its path's query.

use std::time::Duration;

use drain_api::value::{self, Warning};

pub const PATH: &str = "/cni-drain";

/// Taken at its word, a timeout of 0 would turn the gate off.
const NOT_ZERO: &str = "expected more than 0, which could mean no limit or no wait";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// It is proved that SIGTERM fails no client, or `sleep` has passed.
    Safe,
    /// New connections have stopped, and the requests then in flight are answered.
    Quiet,
    /// Requests on existing connections have stopped too.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepAlive {
    /// While the gate runs, HTTP/1.1 responses tell their clients to close.
    Close,
    Leave,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameters {
    /// The sleep that the gate replaces.
    pub sleep: Duration,
    pub quiet: Duration,
    /// `None` derives it from the pod's grace period.
    pub timeout: Option<Duration>,
    /// The parameter `requestTimeout` sets both. Their defaults differ.
    pub request_timeout: Duration,
    pub safe_request_timeout: Duration,
    pub min: Duration,
    /// Empty means all.
    pub ports: Vec<u16>,
    pub until: Until,
    pub keep_alive: KeepAlive,
}

impl Default for Parameters {
    fn default() -> Self {
        Self {
            sleep: Duration::from_secs(15),
            quiet: Duration::from_secs(2),
            timeout: None,
            request_timeout: Duration::from_secs(10),
            safe_request_timeout: Duration::from_secs(60),
            min: Duration::ZERO,
            ports: Vec::new(),
            until: Until::Safe,
            keep_alive: KeepAlive::Close,
        }
    }
}

impl Parameters {
    /// These parameters, with those of `query` laid over them. A bad one changes nothing.
    pub fn with_query(&self, query: &str) -> (Self, Vec<Warning>) {
        let mut new = self.clone();
        let (mut sleep, mut zero_timeout, mut warnings) = (None, None, Vec::new());
        for (key, text) in form_urlencoded::parse(query.trim().as_bytes()) {
            let duration = value::duration(&text);
            let read = match key.trim().to_lowercase().as_str() {
                "sleep" => duration.map(|limit| sleep = Some(limit)),
                "quiet" => duration.map(|limit| new.quiet = limit),
                "timeout" if duration == Ok(Duration::ZERO) => {
                    zero_timeout = Some(Warning::unreadable(&key, &text, NOT_ZERO));
                    Ok(())
                }
                "timeout" => duration.map(|limit| new.timeout = Some(limit)),
                "requesttimeout" if duration == Ok(Duration::ZERO) => Err(NOT_ZERO),
                "requesttimeout" => duration
                    .map(|limit| (new.request_timeout, new.safe_request_timeout) = (limit, limit)),
                "min" => duration.map(|limit| new.min = limit),
                "ports" => ports(&text).map(|ports| new.ports = ports),
                "until" => until(&text).map(|until| new.until = until),
                "keepalive" => keep_alive(&text).map(|choice| new.keep_alive = choice),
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
        // A default must not cut short a `quiet` that was asked for.
        let at_least = if new.quiet == self.quiet { Duration::ZERO } else { new.quiet };
        new.sleep = sleep.unwrap_or(self.sleep.max(at_least));
        // With no sleep either, it can only mean not to wait.
        if zero_timeout.take_if(|_| new.sleep.is_zero()).is_some() {
            new.timeout = Some(Duration::ZERO);
        }
        warnings.extend(zero_timeout);
        (new, warnings)
    }

    /// The default leaves the server 5 s to stop, but takes at least half of a short grace period.
    pub fn timeout_within(&self, grace: Duration) -> Duration {
        let default = grace.saturating_sub(Duration::from_secs(5)).max(grace / 2);
        let asked = self.timeout.unwrap_or(default).max(self.min);
        // kubelet would stop waiting, and leave the server no time at all.
        if asked < grace { asked } else { default }
    }

    pub fn sleep_within(&self, grace: Duration) -> Duration {
        self.sleep.max(self.min).min(self.timeout_within(grace))
    }

    /// How long kubelet is kept from hearing that no agent answers. It hears with TCP's next
    /// retransmission, which can take as long again.
    pub fn fallback_sleep_within(&self, grace: Duration) -> Duration {
        (self.sleep_within(grace) / 3 * 2).min(self.timeout_within(grace) / 2)
    }

    #[deprecated = "it is now called `fallback_sleep_within`"]
    pub fn stand_in_within(&self, grace: Duration) -> Duration {
        self.fallback_sleep_within(grace)
    }

    pub fn covers(&self, port: u16) -> bool {
        self.ports.is_empty() || self.ports.contains(&port)
    }
}

/// The query of a hook's path, or `None` if the path is not the gate's.
pub fn query_of(target: &str) -> Option<&str> {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let name = path.trim_matches(|c: char| c == '/' || c.is_whitespace());
    value::is_word(name, PATH.trim_matches('/')).then_some(query)
}

fn ports(text: &str) -> Result<Vec<u16>, &'static str> {
    let port = |item: &str| item.parse().ok().filter(|&port| port != 0);
    value::list(text).map(port).collect::<Option<_>>().ok_or("expected port numbers such as 80,443")
}

fn until(text: &str) -> Result<Until, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "safe" => Ok(Until::Safe),
        "quiet" => Ok(Until::Quiet),
        "idle" => Ok(Until::Idle),
        _ => Err("expected safe, quiet or idle"),
    }
}

fn keep_alive(text: &str) -> Result<KeepAlive, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "close" => Ok(KeepAlive::Close),
        "leave" => Ok(KeepAlive::Leave),
        // `true` could mean to keep connections alive, or to turn this on.
        _ if value::boolean(text) == Ok(false) => Ok(KeepAlive::Leave),
        _ => Err("expected close or leave"),
    }
}
