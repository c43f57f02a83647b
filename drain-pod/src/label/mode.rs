//! The label's values, and which label counts for a pod.

use std::fmt;

use drain_api::value::is_word;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// Label a namespace or a pod with `enabled`, `replace-sleep` or `off`. The pod's label wins.
pub const KEY: &str = "cni-drain/gate";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Off,
    Enabled,
    ReplaceSleep,
}

impl Mode {
    pub fn word(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Enabled => "enabled",
            Self::ReplaceSleep => "replace-sleep",
        }
    }

    /// However it was typed.
    pub fn of(text: &str) -> Option<Self> {
        [Self::Off, Self::Enabled, Self::ReplaceSleep]
            .into_iter()
            .find(|mode| is_word(text, mode.word()))
    }
}

/// The label that counts for a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub value: String,
    /// Whether the label is on the pod, and not on its namespace.
    pub is_the_pods: bool,
}

impl Label {
    /// The pod's own label wins.
    pub fn of(pods: Option<&String>, namespaces: Option<&String>) -> Option<Self> {
        Some(Self { value: pods.or(namespaces)?.clone(), is_the_pods: pods.is_some() })
    }

    pub fn on(pod: &ObjectMeta, namespace: &ObjectMeta) -> Option<Self> {
        let [pods, namespaces] = [pod, namespace].map(|one| one.labels.as_ref()?.get(KEY));
        Self::of(pods, namespaces)
    }

    /// `None` if it is mistyped.
    pub fn mode(&self) -> Option<Mode> {
        Mode::of(&self.value)
    }

    pub fn is_on(&self) -> bool {
        self.mode().is_some_and(|mode| mode != Mode::Off)
    }

    /// Why it does less than someone meant it to. `has_policy` is the chart's `gate.inject`.
    pub fn mistake(&self, has_policy: bool) -> Option<String> {
        if self.mode().is_none() {
            Some(format!("{self} is {:?}: expected enabled, replace-sleep or off", self.value))
        } else {
            (self.is_on() && !has_policy).then(|| {
                format!(
                    "{self} adds no wait and replaces no sleep with no policy: set gate.inject, or use `kubectl cni-drain inject`"
                )
            })
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} label {KEY}", if self.is_the_pods { "its" } else { "its namespace's" })
    }
}
