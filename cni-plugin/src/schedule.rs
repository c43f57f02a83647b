//! When resetting must begin. Pure.

use std::time::Duration;

use drain_core::time::Uptime;

/// What resetting one flow takes, with room for a node that is busier than usual.
const PER_FLOW: Duration = Duration::from_micros(70);

/// The time for resets after the deadline, out of the 1 s by which a DEL may pass it.
pub const AFTER_DEADLINE: Duration = Duration::from_millis(750);

/// The part of that time which is not needed to wait for the last resets to arrive.
const SENDING_AFTER_DEADLINE: Duration = Duration::from_millis(250);

/// The latest time to begin resetting this many flows. It is `deadline` unless there are thousands.
pub fn latest_start(deadline: Uptime, flows: usize) -> Uptime {
    deadline - cost(flows).saturating_sub(SENDING_AFTER_DEADLINE)
}

fn cost(flows: usize) -> Duration {
    PER_FLOW.saturating_mul(flows.try_into().unwrap_or(u32::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_thousands_of_flows_shorten_a_hold() {
        let at = |millis| Uptime::default() + Duration::from_millis(millis);
        let deadline = at(10_000);
        assert_eq!(
            [0, 3000, 50_000].map(|flows| latest_start(deadline, flows)),
            [deadline, deadline, at(6750)]
        );
    }
}
