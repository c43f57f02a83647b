//! The parameters of a preStop hook, which it carries in its path's query.

use std::time::Duration;

use drain_api::value::{self, Warning};

use crate::{control::Control, kept::KeptHooks};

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
    /// HTTP/1.1 responses tell their clients to close, and HTTP/2 is left alone.
    Http1,
    Leave,
}

/// The keys of a hook's query.
#[derive(Clone, Copy, Debug)]
enum Key {
    /// The sleep that the gate replaces, which is the longest that it waits for anything but a known
    /// request. The default is `15s`, or a longer `quiet` or `min`.
    Sleep,
    /// How long nothing must arrive, counted from the start of the hook at the earliest. The default is `2s`.
    Quiet,
    /// The longest wait. The default is `sleep`. What it adds to that comes out of the app's time to
    /// stop, so raise the grace period by as much.
    Timeout,
    /// The shortest wait, for a balancer that hears late. The default is `0s`.
    Min,
    /// How long a connection that cannot be read may be silent and still count as in use. The default
    /// is `60s`, or `10s` unless `until` is `safe`.
    RequestTimeout,
    /// Only traffic to these container ports counts, such as `80,443`. By default all do, except those
    /// that are only for metrics or health checks.
    Ports,
    /// `close`, the default, moves the clients of HTTP/1 and HTTP/2. `http1` only overwrites a line of
    /// HTTP/1, and inserts no byte. `leave` changes nothing.
    KeepAlive,
    /// `safe`, the default, or one of the faster rules `quiet` and `idle`, which guess.
    Until,
    /// What the pod had before, `sleep` or `nothing`. The label and `inject` set it.
    Replaces,
    /// The part of the grace period that a default `timeout` leaves to the app. The label and `inject` set it.
    Reserve,
}

impl Key {
    /// However it was typed.
    fn of(text: &str) -> Option<Self> {
        use Key::*;

        let all = [
            Sleep,
            Quiet,
            Timeout,
            Min,
            RequestTimeout,
            Ports,
            KeepAlive,
            Until,
            Replaces,
            Reserve,
        ];
        all.into_iter().find(|key| value::is_word(text, &format!("{key:?}")))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameters {
    /// The sleep that the gate replaces.
    pub sleep: Duration,
    pub quiet: Duration,
    /// `None` means `sleep`.
    pub timeout: Option<Duration>,
    /// The parameter `requestTimeout` sets both. Their defaults differ.
    pub request_timeout: Duration,
    pub safe_request_timeout: Duration,
    pub min: Duration,
    /// Empty means all.
    pub ports: Vec<u16>,
    pub until: Until,
    pub keep_alive: KeepAlive,
    /// From the parameter `replaces`.
    pub control: Control,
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
            control: Control::OwnHook,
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
            let read = match Key::of(&key) {
                // A `sleep` command takes days too.
                Some(Key::Sleep) => value::age(&text).or(duration).map(|limit| {
                    new.stated_sleep.get_or_insert(limit);
                    sleep = Some(limit);
                }),
                Some(Key::Quiet) => duration.map(|limit| new.quiet = limit),
                Some(Key::Timeout) if duration == Ok(Duration::ZERO) => {
                    zero_timeout = Some(Warning::unreadable(&key, &text, NOT_ZERO));
                    Ok(())
                }
                Some(Key::Timeout) => duration.map(|limit| timeout = Some(limit)),
                Some(Key::RequestTimeout) if duration == Ok(Duration::ZERO) => Err(NOT_ZERO),
                Some(Key::RequestTimeout) => duration
                    .map(|limit| (new.request_timeout, new.safe_request_timeout) = (limit, limit)),
                Some(Key::Min) => duration.map(|limit| min = Some(limit)),
                Some(Key::Replaces) => replaces(&text).map(|control| new.control = control),
                Some(Key::Reserve) => duration.map(|limit| new.reserve = Some(limit)),
                Some(Key::Ports) => ports(&text).map(|ports| new.ports = ports),
                Some(Key::Until) => until(&text).map(|until| new.until = until),
                Some(Key::KeepAlive) => keep_alive(&text).map(|choice| new.keep_alive = choice),
                None => {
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
        // The chart's defaults must not have the label's hook wait for longer than its sleep.
        if new.control != self.control {
            (new.timeout, new.min) = (None, new.min.min(new.sleep));
        }
        (new.timeout, new.min) = (timeout.or(new.timeout), min.unwrap_or(new.min));
        warnings.extend(zero_timeout);
        (new, warnings)
    }

    /// For moving clients while a pod's own hooks run, which may be to the end of its grace period.
    pub fn beside(&self, hooks: KeptHooks) -> Self {
        Self {
            control: Control::Kept,
            sleep: Duration::MAX,
            stated_sleep: hooks.sleep_ms.map(Duration::from_millis),
            ports: self.ports.clone(),
            keep_alive: self.keep_alive,
            ..Self::default()
        }
    }

    /// The sleep that the pod had before it had the gate, if the hook says.
    pub fn sleep_before(&self) -> Option<Duration> {
        if self.control == Control::NoHook { Some(Duration::ZERO) } else { self.stated_sleep }
    }

    /// Whether the hook is answered at once for a pod that nobody deleted.
    pub fn is_for_deletions_only(&self) -> bool {
        self.until != Until::Safe || self.control == Control::NoHook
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

fn replaces(text: &str) -> Result<Control, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "nothing" => Ok(Control::NoHook),
        "sleep" => Ok(Control::Sleep),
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
