//! How long a hook may wait, from its parameters, its control and its pod's grace period.

use std::time::Duration;

use crate::{control::Control, parameters::Parameters};

/// What a wait leaves the app at least, where its owner has given no time that fits.
const TIME_TO_STOP: Duration = Duration::from_secs(5);

/// The time that kubelet allows for a hook and its container's stop together.
#[derive(Clone, Copy, Debug)]
pub struct Grace {
    pub seconds: u64,
    /// The shortest that a liveness or startup probe sets for a restart.
    pub probe_seconds: Option<u64>,
    pub is_deletion: bool,
}

/// Of the first three, none is longer than the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub min: Duration,
    pub sleep: Duration,
    pub timeout: Duration,
    /// How long kubelet is kept from hearing that no agent answers. It hears with TCP's next
    /// retransmission, which can take as long again.
    pub fallback_sleep: Duration,
}

impl Limits {
    pub fn new(
        parameters: &Parameters,
        Grace { seconds, probe_seconds, is_deletion }: Grace,
    ) -> Self {
        let &Parameters { control, min, .. } = parameters;
        let grace = match control {
            _ if is_deletion => Duration::from_secs(seconds),
            // kubelet knows whether this is a restart, and ends the hook as it did the sleep.
            Control::Sleep | Control::Kept => Duration::MAX,
            Control::NoHook | Control::OwnHook => {
                Duration::from_secs(probe_seconds.map_or(seconds, |own| own.min(seconds)))
            }
        };
        let longest = longest_wait(parameters, grace);
        let sleep = parameters.sleep.max(min).min(longest);
        // Half of a replaced sleep would often be too little for what that sleep was for.
        let room = match control {
            Control::Sleep | Control::Kept => grace,
            Control::OwnHook if parameters.timeout.is_none() => {
                longest.max(leaving_time_to_stop(parameters, grace))
            }
            Control::NoHook | Control::OwnHook => longest,
        };
        // A pod that nobody deleted may be a server that hangs.
        let timeout = if is_deletion { longest } else { longest.min(parameters.sleep) };
        let fallback_sleep = (sleep / 3 * 2).min(room / 2);
        Self { min: min.min(timeout), sleep: sleep.min(timeout), timeout, fallback_sleep }
    }
}

/// Only the pod's owner may have a hook wait for longer than its sleep.
fn longest_wait(parameters: &Parameters, grace: Duration) -> Duration {
    let &Parameters { control, sleep, timeout, min, .. } = parameters;
    let asked = timeout.unwrap_or(sleep).max(min);
    let is_stated = parameters.stated_sleep.is_some() || asked == min;
    match timeout {
        // A longer one would have kubelet stop waiting, and leave the app no time at all.
        Some(_) if asked < grace => asked,
        None if control != Control::OwnHook || (is_stated && asked < grace) => {
            asked.min(grace.saturating_sub(parameters.reserve.unwrap_or_default()))
        }
        _ => asked.min(leaving_time_to_stop(parameters, grace)),
    }
}

/// It is at least half of a short grace period, unless that is reserved.
fn leaving_time_to_stop(parameters: &Parameters, grace: Duration) -> Duration {
    let unreserved = grace.saturating_sub(parameters.reserve.unwrap_or_default());
    grace.saturating_sub(TIME_TO_STOP).max(grace / 2).min(unreserved)
}
