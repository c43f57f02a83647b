//! Why the clients of a pod are not moved at once.

use std::fmt;

use serde::{Deserialize, Serialize};

/// In order, from the one that delays a move least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ObstacleKind {
    /// The Service has `sessionAffinity`.
    SessionAffinity,
    /// The Service is headless.
    Headless,
    /// The pod has a name of its own under a headless Service, which no other pod can answer to.
    OwnName,
    /// The Service has no other ready endpoint.
    NoOtherEndpoint,
    /// The API server has not said which Services select the pod.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Obstacle {
    pub why: ObstacleKind,
    /// Empty if that is not known.
    #[serde(default)]
    pub service: String,
}

/// To follow "as" or "because".
impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fact = match self.why {
            ObstacleKind::SessionAffinity => "has sessionAffinity",
            ObstacleKind::Headless => "is headless",
            ObstacleKind::OwnName => "gives the pod a name of its own",
            ObstacleKind::NoOtherEndpoint => "had no other ready endpoint",
            ObstacleKind::Unknown => {
                return f.write_str("the API server did not say where they could go");
            }
        };
        write!(f, "the Service {} {fact}", self.service)
    }
}
