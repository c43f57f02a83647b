//! Why a termination may have failed more clients than were counted.

use std::fmt;

use serde::{Deserialize, Serialize};

/// In the order in which they are best removed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "why", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Doubt {
    /// The pod has had connections, and its traffic before the deletion was not seen.
    NotFollowed,
    /// One of its Services had no ready endpoint, so clients may have failed before they reached any pod.
    NoEndpoint { service: String },
    /// It refused connections that may have been a monitor's, or a harmless redial.
    Refusals,
    /// Its network went before a silence had shown that its clients had gone.
    StillArriving {
        /// How long a silence would have shown that.
        silence_ms: u64,
    },
    /// It closed connections whose requests could not be read.
    Unreadable,
    /// New connections had stopped, and older ones carried requests to the end.
    StillInUse,
    /// The API server had not said whether its Services had another endpoint.
    EndpointsUnknown,
    /// Nobody deleted it, it had opted out, or no agent of this release saw it end.
    #[serde(other)]
    NotMeasured,
}

/// To follow "as" or "because".
impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotFollowed => "its traffic before the deletion was not followed",
            Self::NoEndpoint { service } => {
                return write!(f, "the Service {service} had no ready endpoint");
            }
            Self::Refusals => "it refused connections, which may have been scrapes or redials",
            Self::StillArriving { .. } => "traffic was still arriving when its network went",
            Self::Unreadable => "it closed connections whose requests could not be read",
            Self::StillInUse => "clients used their connections until it stopped",
            Self::EndpointsUnknown => {
                "the API server did not say in time if its Services had another endpoint"
            }
            Self::NotMeasured => "its end was not measured",
        })
    }
}
