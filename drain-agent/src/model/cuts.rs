//! The window over which `bytesLostBeforeHold` is summed.

use std::{ops::RangeInclusive, time::Duration};

use drain_api::time::Uptime;

const WINDOW: Duration = Duration::from_secs(10);

/// eBPF keeps a sum for each second of uptime. These seconds cover all of the window before `del`.
pub fn seconds_before_hold(del: Uptime) -> RangeInclusive<u64> {
    let second = |time: Uptime| time.since(Uptime::default()).as_secs();
    second(del - WINDOW)..=second(del)
}
