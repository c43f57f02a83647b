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
    /// While the gate runs, HTTP/1.1 responses tell their clients to close, and HTTP/2 gets a GOAWAY.
    Close,
    /// Only the first of those.
    Http1,
    Leave,
}

/// What the pod had before the label gave it the hook. It must never be worse off than with that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replaces {
    /// No hook. The gate is for a deletion only, and takes only the time that was added for it.
    Nothing,
    /// A sleep of `sleep`, which may have a purpose that no traffic shows.
    Sleep,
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
    /// `None` for a hook that was written by hand.
    pub replaces: Option<Replaces>,
    /// The part of the grace period that a default timeout leaves to the app.
    pub reserve: Option<Duration>,
    /// The first `sleep` in the hook's own query. The label puts the pod's there.
    pub stated_sleep: Option<Duration>,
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
            replaces: None,
            reserve: None,
            stated_sleep: None,
        }
    }
}

impl Parameters {
    /// These parameters, with those of `query` laid over them. A bad one changes nothing.
    pub fn with_query(&self, query: &str) -> (Self, Vec<Warning>) {
        let mut new = Self { stated_sleep: None, ..self.clone() };
        let (mut sleep, mut timeout, mut min, mut zero_timeout) = (None, None, None, None);
        let mut warnings = Vec::new();
        for (key, text) in form_urlencoded::parse(query.trim().as_bytes()) {
            let duration = value::duration(&text);
            let read = match key.trim().to_lowercase().as_str() {
                "sleep" => duration.map(|limit| {
                    new.stated_sleep.get_or_insert(limit);
                    sleep = Some(limit);
                }),
                "quiet" => duration.map(|limit| new.quiet = limit),
                "timeout" if duration == Ok(Duration::ZERO) => {
                    zero_timeout = Some(Warning::unreadable(&key, &text, NOT_ZERO));
                    Ok(())
                }
                "timeout" => duration.map(|limit| timeout = Some(limit)),
                "requesttimeout" if duration == Ok(Duration::ZERO) => Err(NOT_ZERO),
                "requesttimeout" => duration
                    .map(|limit| (new.request_timeout, new.safe_request_timeout) = (limit, limit)),
                "min" => duration.map(|limit| min = Some(limit)),
                "replaces" => replaces(&text).map(|before| new.replaces = Some(before)),
                "reserve" => duration.map(|limit| new.reserve = Some(limit)),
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
            timeout = Some(Duration::ZERO);
        }
        // Only the pod's owner may have the label's hook wait for longer than its sleep.
        if new.replaces != self.replaces {
            (new.timeout, new.min) = (None, new.min.min(new.sleep));
        }
        (new.timeout, new.min) = (timeout.or(new.timeout), min.unwrap_or(new.min));
        warnings.extend(zero_timeout);
        (new, warnings)
    }

    pub fn timeout_within(&self, grace: Duration) -> Duration {
        let unreserved = grace.saturating_sub(self.reserve.unwrap_or_default());
        if self.timeout.is_none() && self.replaces.is_some() {
            return self.sleep.max(self.min).min(unreserved);
        }
        // The default leaves the server 5 s to stop, but takes at least half of a short grace period.
        let default = grace.saturating_sub(Duration::from_secs(5)).max(grace / 2).min(unreserved);
        let asked = self.timeout.unwrap_or(default).max(self.min);
        // kubelet would stop waiting, and leave the server no time at all.
        if asked < grace { asked } else { default }
    }

    /// The grace period of a pod that nobody deleted. Its stop may be a restart, for which a probe
    /// can set another.
    pub fn grace_while_running(&self, grace: Duration, of_probe: Option<Duration>) -> Duration {
        match self.replaces {
            // kubelet knows which of the two it is, and ends the hook as it did the sleep.
            Some(Replaces::Sleep) => Duration::MAX,
            Some(Replaces::Nothing) | None => of_probe.map_or(grace, |own| own.min(grace)),
        }
    }

    pub fn sleep_within(&self, grace: Duration) -> Duration {
        self.sleep.max(self.min).min(self.timeout_within(grace))
    }

    /// How long kubelet is kept from hearing that no agent answers. It hears with TCP's next
    /// retransmission, which can take as long again.
    pub fn fallback_sleep_within(&self, grace: Duration) -> Duration {
        // Half of a replaced sleep would often be too little for what that sleep was for.
        let longest = match self.replaces {
            Some(Replaces::Sleep) => grace,
            Some(Replaces::Nothing) | None => self.timeout_within(grace),
        };
        (self.sleep_within(grace) / 3 * 2).min(longest / 2)
    }

    #[deprecated = "it is now called `fallback_sleep_within`"]
    pub fn stand_in_within(&self, grace: Duration) -> Duration {
        self.fallback_sleep_within(grace)
    }

    /// The sleep that the pod had before it had the gate, if the hook says.
    pub fn sleep_before(&self) -> Option<Duration> {
        if self.replaces == Some(Replaces::Nothing) {
            Some(Duration::ZERO)
        } else {
            self.stated_sleep
        }
    }

    /// Whether the hook is answered at once for a pod that nobody deleted.
    pub fn is_for_deletions_only(&self) -> bool {
        self.until != Until::Safe || self.replaces == Some(Replaces::Nothing)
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

fn replaces(text: &str) -> Result<Replaces, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "nothing" => Ok(Replaces::Nothing),
        "sleep" => Ok(Replaces::Sleep),
        _ => Err("expected nothing or sleep"),
    }
}

fn keep_alive(text: &str) -> Result<KeepAlive, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "close" => Ok(KeepAlive::Close),
        "http1" | "http/1" | "http1.1" | "http/1.1" => Ok(KeepAlive::Http1),
        "leave" => Ok(KeepAlive::Leave),
        // `true` could mean to keep connections alive, or to turn this on.
        _ if value::boolean(text) == Ok(false) => Ok(KeepAlive::Leave),
        _ => Err("expected close, http1 or leave"),
    }
}
