//! The two clocks: one for deadlines, one for people.

use std::{
    fmt,
    ops::{Add, Sub},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

/// A reading of the monotonic clock, in microseconds. Unlike an `Instant`, processes can share it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uptime(u64);

impl Uptime {
    pub fn from_nanos(nanos: u64) -> Self {
        Self(nanos / 1000)
    }

    pub fn as_nanos(self) -> u64 {
        self.0.saturating_mul(1000)
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

/// Only the node can read its own clock.
#[cfg(target_os = "linux")]
impl Uptime {
    pub fn now() -> Self {
        let now = nix::time::ClockId::CLOCK_MONOTONIC.now().expect("Linux has a monotonic clock");
        Self::default() + Duration::from(now)
    }

    pub fn elapsed(self) -> Duration {
        Self::now().since(self)
    }

    pub fn remaining(self) -> Duration {
        self.since(Self::now())
    }
}

/// Padded, so that file names which start with it sort by age.
impl fmt::Display for Uptime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016}", self.0)
    }
}

impl Add<Duration> for Uptime {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_micros().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub<Duration> for Uptime {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_micros().try_into().unwrap_or(u64::MAX)))
    }
}

/// The wall clock, for display only.
pub fn unix_millis() -> u64 {
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

pub fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}
