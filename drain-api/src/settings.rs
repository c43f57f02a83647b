//! The plugin's keys, and the pod annotations that override them.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    text::clip,
    value::{self, Warning, is_word},
};

pub const DEFAULT_RUN_DIR: &str = "/run/cni-drain";

/// CRI-O gives the whole chain 60 s.
pub const LONGEST_DEADLINE: Duration = Duration::from_secs(50);

/// Annotate a pod with `false` to leave it alone. It then gets no hold, reset, shield or gate, and its
/// failures are not counted.
const ENABLED_ANNOTATION: &str = "cni-drain/enabled";
/// Annotate a pod with its own deadline for the hold, up to `maxDeadline`. `0` leaves it alone.
const DEADLINE_ANNOTATION: &str = "cni-drain/deadline";

/// Keys that the CNI spec or the runtime puts beside ours.
const RUNTIME_KEYS: [&str; 12] = [
    "args",
    "capabilities",
    "cni.dev/attachments",
    "cni.dev/valid-attachments",
    "cniversion",
    "cniversions",
    "dns",
    "ipam",
    "name",
    "prevresult",
    "runtimeconfig",
    "type",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdleAfter {
    After(Duration),
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    Observe,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The longest hold. The default is `10s`.
    pub deadline: Duration,
    /// The most that a pod may ask for. The default is `20s`, or `deadline` if that is more. Neither may
    /// pass `50s`.
    pub max_deadline: Duration,
    /// An open flow with nothing queued stops holding after this long without data. The default is `2s`,
    /// and `never` waits for every live flow.
    pub idle_after: IdleAfter,
    /// A peer that answers nothing for this long is given up. The default is `3s`.
    pub silent_after: Duration,
    /// Whether to reset the remaining peers before the link goes. The default is `true`.
    pub reset: bool,
    /// Whether to keep a peer's data from resetting a closed socket. The default is `true`.
    pub shield: bool,
    /// `enforce`, which is the default, or `observe`, which only records what teardown cost each pod.
    pub mode: Mode,
    /// Enforce only in these, and observe the rest. The default is an empty list, which means all.
    pub namespaces: Vec<String>,
    /// Where the agent's socket and the records are. The default is `/run/cni-drain`.
    pub run_dir: PathBuf,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            deadline: Duration::from_secs(10),
            max_deadline: Duration::from_secs(20),
            idle_after: IdleAfter::After(Duration::from_secs(2)),
            silent_after: Duration::from_secs(3),
            reset: true,
            shield: true,
            mode: Mode::Enforce,
            namespaces: Vec::new(),
            run_dir: DEFAULT_RUN_DIR.into(),
        }
    }
}

/// What DEL does for one pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HoldPolicy {
    OptedOut,
    Observe,
    Hold { deadline: Duration },
}

/// The plugin's entry in a conflist, less the keys that belong to the runtime.
///
/// Records keep this as it was typed, so a release never has to migrate a setting.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry(Map<String, Value>);

impl Entry {
    pub fn new(mut keys: Map<String, Value>) -> Self {
        keys.retain(|key, _| !RUNTIME_KEYS.iter().any(|known| is_word(key, known)));
        Self(keys)
    }

    pub fn keys(&self) -> &Map<String, Value> {
        &self.0
    }

    /// Never fails: a value that cannot be read gives the default and a warning.
    pub fn settings(&self) -> (Settings, Vec<Warning>) {
        let mut settings = Settings::default();
        let mut max_deadline = None;
        let mut warnings = Vec::new();
        for (key, json) in self.0.iter().filter(|(_, json)| !json.is_null()) {
            let text = text_of(json);
            let mut deadline = || {
                value::duration(&text)
                    .map(|asked| at_most(LONGEST_DEADLINE, asked, key, &text, &mut warnings))
            };
            let read = match key.trim().to_lowercase().as_str() {
                "deadline" => deadline().map(|limit| settings.deadline = limit),
                "maxdeadline" => deadline().map(|limit| max_deadline = Some(limit)),
                "idleafter" => idle_after(&text).map(|limit| settings.idle_after = limit),
                "silentafter" => value::duration(&text).map(|limit| settings.silent_after = limit),
                "reset" => value::boolean(&text).map(|on| settings.reset = on),
                "shield" => value::boolean(&text).map(|on| settings.shield = on),
                "mode" => mode(&text).map(|mode| settings.mode = mode),
                "namespaces" => namespaces(json).map(|names| settings.namespaces = names),
                "rundir" => run_dir(&text).map(|path| settings.run_dir = path),
                _ => {
                    warnings.push(Warning::new(key, &text, "not a key of cni-drain; ignored"));
                    Ok(())
                }
            };
            warnings.extend(read.err().map(|expected| Warning::unreadable(key, &text, expected)));
        }
        settings.max_deadline =
            max_deadline.unwrap_or(settings.max_deadline.max(settings.deadline));
        (settings, warnings)
    }
}

impl Settings {
    pub fn policy(&self, namespace: &str, annotations: &Annotations) -> (HoldPolicy, Vec<Warning>) {
        let mut warnings = Vec::new();
        let (mut enabled, mut deadline) = (true, self.deadline);
        if let Some(text) = &annotations.enabled {
            match value::boolean(text) {
                Ok(on) => enabled = on,
                Err(expected) => {
                    warnings.push(Warning::unreadable(ENABLED_ANNOTATION, text, expected))
                }
            }
        }
        if let Some(text) = &annotations.deadline {
            let key = DEADLINE_ANNOTATION;
            match value::duration(text) {
                Ok(asked) => deadline = at_most(self.max_deadline, asked, key, text, &mut warnings),
                Err(expected) => warnings.push(Warning::unreadable(key, text, expected)),
            }
        }
        let in_scope = self.namespaces.is_empty()
            || self.namespaces.iter().any(|name| is_word(namespace, name));
        let policy = if !enabled || deadline.is_zero() {
            HoldPolicy::OptedOut
        } else if self.mode == Mode::Observe || !in_scope {
            HoldPolicy::Observe
        } else {
            HoldPolicy::Hold { deadline }
        };
        (policy, warnings)
    }
}

/// A pod's `cni-drain/` annotations, as typed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Annotations {
    pub enabled: Option<String>,
    pub deadline: Option<String>,
}

impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Annotations {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(all: I) -> Self {
        let mut ours = Self::default();
        for (key, text) in all {
            if is_word(key.as_ref(), ENABLED_ANNOTATION) {
                ours.enabled = Some(clip(text.as_ref()));
            } else if is_word(key.as_ref(), DEADLINE_ANNOTATION) {
                ours.deadline = Some(clip(text.as_ref()));
            }
        }
        ours
    }
}

/// A JSON value as text, so that quoting makes no difference.
pub fn text_of(json: &Value) -> String {
    json.as_str().map_or_else(|| json.to_string(), str::to_owned)
}

fn at_most(
    limit: Duration,
    asked: Duration,
    key: &str,
    text: &str,
    warnings: &mut Vec<Warning>,
) -> Duration {
    if asked > limit {
        warnings.push(Warning::new(key, text, format!("more than is allowed; using {limit:?}")));
    }
    asked.min(limit)
}

fn idle_after(text: &str) -> Result<IdleAfter, &'static str> {
    if is_word(text, "never") {
        return Ok(IdleAfter::Never);
    }
    value::duration(text).map(IdleAfter::After).or(Err("expected a duration such as 2s, or never"))
}

fn mode(text: &str) -> Result<Mode, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "enforce" => Ok(Mode::Enforce),
        "observe" => Ok(Mode::Observe),
        _ => Err("expected enforce or observe"),
    }
}

fn namespaces(json: &Value) -> Result<Vec<String>, &'static str> {
    let is_name = |item: &Value| item.is_string() || item.is_number();
    let text = match json {
        Value::String(text) if is_word(text, "all") => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.iter().all(is_name) => {
            items.iter().map(text_of).collect::<Vec<_>>().join(",")
        }
        _ => return Err("expected a list of namespace names"),
    };
    let names: Vec<_> = value::list(&text).map(str::to_lowercase).collect();
    Ok(if names.iter().any(|name| name == "*") { Vec::new() } else { names })
}

fn run_dir(text: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(text.trim()))
        .filter(|path| path.is_absolute())
        .ok_or("expected an absolute path")
}
