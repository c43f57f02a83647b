//! The wait under `until=safe`: a sleep that ends early only when that is proved safe. Pure.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use drain_api::gate::{GateOutcome, GateRun, HeldBy, Unproved};
use drain_core::{flow::Flow, hook::Parameters};

use super::{
    proof::{doubt, is_known_request},
    wait::{Limits, Seen},
};

/// A slow reader opens its window in large steps, so it gets most of `sleep` and at least this.
const LEAST_READING_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Safe {
    /// For each flow that has bytes queued: how many were acknowledged, and when that last grew.
    progress: HashMap<u64, (u64, Duration)>,
    /// The requests that were running at `sleep` and still are: each one's flow, and its number there.
    awaited: Option<HashMap<u64, u32>>,
}

impl Safe {
    /// The outcome, once there is one. `run` says what is waited for.
    pub fn step(
        &mut self,
        seen: &Seen<'_>,
        parameters: &Parameters,
        limits: Limits,
        run: &mut GateRun,
    ) -> Option<GateOutcome> {
        let doubts = self.doubts(seen, parameters, limits);
        let of_traffic = traffic_doubt(seen, parameters, limits);
        let all: BTreeSet<_> = doubts.iter().map(|&(_, doubt)| doubt).chain(of_traffic).collect();
        run.unproved = all.into_iter().collect();
        run.set_busy(doubts.iter().map(|(flow, _)| flow.connection()));
        if run.unproved.is_empty() && seen.now >= limits.min {
            return Some(GateOutcome::Drained);
        }

        let request = if seen.now < limits.sleep {
            doubts.iter().find(|&&(_, doubt)| is_known_request(doubt)).map(|&(flow, _)| flow)
        } else {
            self.awaited(seen, &doubts)
        };
        (run.held_by, run.held_by_flow) = match (request, doubts.first()) {
            (Some(flow), _) => (Some(HeldBy::Request), Some(flow.connection())),
            (None, Some((flow, _))) => (Some(HeldBy::Connection), Some(flow.connection())),
            (None, None) if seen.now < limits.min => (Some(HeldBy::Min), None),
            (None, None) => (Some(HeldBy::Arrivals), None),
        };
        if seen.now < limits.sleep {
            return None;
        }
        if request.is_some() && seen.facts.is_terminating {
            return (seen.now >= limits.timeout).then_some(GateOutcome::Deadline);
        }
        let is_sending = |&(flow, _): &(&Flow, _)| flow.info.since_data_received < parameters.quiet;
        let is_busy = seen.now < seen.quiet_at(parameters.quiet) || doubts.iter().any(is_sending);
        Some(if is_busy { GateOutcome::Busy } else { GateOutcome::Slept })
    }

    fn doubts<'a>(
        &mut self,
        seen: &Seen<'a>,
        parameters: &Parameters,
        limits: Limits,
    ) -> Vec<(&'a Flow, Unproved)> {
        let longest_pause = (limits.sleep / 3 * 2).max(LEAST_READING_PAUSE);
        let earlier = std::mem::take(&mut self.progress);
        let doubts = seen.snapshot.inbound.iter().filter_map(|flow| {
            let acked = flow.info.bytes_acked;
            let unchanged = earlier.get(&flow.cookie).filter(|&&(before, _)| before == acked);
            let since = unchanged.map_or(seen.now, |&(_, since)| since);
            if flow.queued_bytes() > 0 {
                self.progress.insert(flow.cookie, (acked, since));
            }
            let is_reading =
                seen.now.saturating_sub(since).max(flow.info.since_data_sent) < longest_pause;
            let stage = seen.snapshot.http.get(&flow.cookie).map(|http| http.stage);
            Some((flow, doubt(flow, stage, is_reading, parameters.safe_request_timeout)?))
        });
        doubts.collect()
    }

    /// One of the requests that have been running since `sleep`. Later ones would never end.
    fn awaited<'a>(
        &mut self,
        seen: &Seen<'_>,
        doubts: &[(&'a Flow, Unproved)],
    ) -> Option<&'a Flow> {
        let earlier = self.awaited.take();
        let (awaited, mut first) = (self.awaited.insert(HashMap::new()), None);
        for &(flow, _) in doubts.iter().filter(|&&(_, doubt)| is_known_request(doubt)) {
            let http = seen.snapshot.http.get(&flow.cookie);
            let (asked, answered) = http.map_or((0, 0), |http| (http.asked, http.answered));
            let number = earlier.as_ref().map_or(Some(&asked), |earlier| earlier.get(&flow.cookie));
            if let Some(&number) = number.filter(|&&number| number == asked || answered < number) {
                awaited.insert(flow.cookie, number);
                first = first.or(Some(flow));
            }
        }
        first
    }
}

/// Why more may yet arrive.
fn traffic_doubt(seen: &Seen<'_>, parameters: &Parameters, limits: Limits) -> Option<Unproved> {
    let Seen { now, snapshot, .. } = *seen;
    let is_served = !snapshot.serves_nothing();
    let misses_datagrams = !snapshot.udp_ports.is_empty() && !seen.facts.has_filters;
    let was_found_lately =
        snapshot.unwatched_until.is_some_and(|at| now < seen.since_start(at + limits.sleep));
    if !is_served && !parameters.ports.is_empty() {
        Some(Unproved::UnservedPorts)
    } else if now < seen.quiet_at(parameters.quiet) || (is_served && now < parameters.quiet) {
        Some(Unproved::Arrivals)
    } else if now < seen.since_start(snapshot.traffic.expected_until) {
        Some(Unproved::SparseArrivals)
    } else {
        (is_served && (misses_datagrams || was_found_lately)).then_some(Unproved::Unwatched)
    }
}
