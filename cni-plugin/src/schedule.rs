//! When resetting must begin. Pure.

use std::time::Duration;

use drain_api::time::Uptime;

/// The time for resets after the deadline, out of the 1 s by which a DEL may pass it.
pub const AFTER_DEADLINE: Duration = Duration::from_millis(750);

/// The part of that time which is not needed to wait for the last resets to arrive.
pub const SENDING_AFTER_DEADLINE: Duration = Duration::from_millis(250);

/// Fewer flows than this are reset in that time, and are too few to be timed.
pub const MANY_FLOWS: usize = 1000;

/// A reset takes about as long as a keepalive. The rest is for the last look, and for a node that
/// gets busier.
const KEEPALIVES_PER_RESET: u32 = 3;

/// A socket answers a harmless poke only twice a second.
const BETWEEN_SAMPLES: Duration = Duration::from_secs(1);

/// How fast this process can speak to the pod's peers now. It goes by keepalives, which take the
/// same path as resets and cut nobody.
#[derive(Default)]
pub struct Pace {
    /// Sums over the rounds so far, each of which counts half as much as the next.
    flows: u32,
    took: Duration,
    measured: Option<Uptime>,
}

impl Pace {
    pub fn note_keepalives(&mut self, flows: usize, took: Duration, now: Uptime) {
        self.flows = self.flows / 2 + saturated(flows);
        (self.took, self.measured) = (self.took / 2 + took, Some(now));
    }

    pub fn is_stale(&self, now: Uptime) -> bool {
        self.measured.is_none_or(|at| now >= at + BETWEEN_SAMPLES)
    }

    /// The latest time to begin resetting this many flows. It is `deadline` unless there are thousands.
    pub fn latest_start(&self, deadline: Uptime, flows: usize) -> Uptime {
        let cost = self.per_flow().saturating_mul(saturated(flows));
        deadline - cost.saturating_sub(SENDING_AFTER_DEADLINE)
    }

    /// How many flows can be reset in this time. None until that has been measured.
    pub fn flows_within(&self, time: Duration) -> usize {
        let flows = time.as_nanos().checked_div(self.per_flow().as_nanos());
        flows.unwrap_or(0).try_into().unwrap_or(usize::MAX)
    }

    fn per_flow(&self) -> Duration {
        (self.took * KEEPALIVES_PER_RESET).checked_div(self.flows).unwrap_or_default()
    }
}

/// Whether `left` more flows would take longer than `time`, if `done` have taken `took`.
pub fn is_behind(done: usize, took: Duration, left: usize, time: Duration) -> bool {
    done > 0 && took.saturating_mul(saturated(left)) > time.saturating_mul(saturated(done))
}

fn saturated(flows: usize) -> u32 {
    flows.try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After rounds of keepalives that each reached so many flows in 100 ms.
    fn start_ms(rounds: &[usize], flows: usize) -> u128 {
        let (mut pace, zero) = (Pace::default(), Uptime::default());
        rounds
            .iter()
            .for_each(|&round| pace.note_keepalives(round, Duration::from_millis(100), zero));
        pace.latest_start(zero + Duration::from_secs(10), flows).since(zero).as_millis()
    }

    #[test]
    fn only_thousands_of_flows_shorten_a_hold() {
        assert_eq!([0, 4000, 50_000].map(|flows| start_ms(&[5000], flows)), [10_000, 10_000, 7250]);
    }

    #[test]
    fn no_more_flows_are_begun_than_there_is_time_for() {
        let (mut pace, millis) = (Pace::default(), Duration::from_millis);
        assert_eq!(pace.flows_within(millis(600)), 0);
        pace.note_keepalives(5000, millis(100), Uptime::default());
        assert_eq!([0, 6, 600].map(|time| pace.flows_within(millis(time))), [0, 100, 10_000]);
    }

    #[test]
    fn the_rate_so_far_says_whether_the_rest_will_fit() {
        let second = Duration::from_secs(1);
        let rounds = [(0, 9000), (1000, 3000), (1000, 3001)];
        let behind = rounds.map(|(done, left)| is_behind(done, second, left, 3 * second));
        assert_eq!(behind, [false, false, true]);
    }

    #[test]
    fn a_slower_node_begins_sooner_and_one_stall_counts_for_little() {
        assert_eq!(start_ms(&[], 50_000), 10_000);
        assert_eq!(start_ms(&[2500], 50_000), 4250);
        assert_eq!(start_ms(&[1000], 50_000), 0);
        assert!(start_ms(&[5000, 5000, 64], 50_000) > 3000);
    }
}
