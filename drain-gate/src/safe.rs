//! The rule of `until=safe`: a sleep that ends early only when no traffic that can be seen needs more.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use drain_api::{
    gate::{GateOutcome, HeldBy, Unproved},
    tcp::Flow,
    time::Uptime,
};
use drain_pod::control::Control;
use drain_wire::http1::Stage;

use crate::{
    Http, Http2,
    look::{Held, Judgement, Look},
    snapshot::Snapshot,
    traffic::MEMORY,
};

/// A slow reader opens its window in large steps, so it gets most of `sleep` and at least this.
const LEAST_READING_PAUSE: Duration = Duration::from_secs(2);

/// An HTTP/2 connection has had its GOAWAY by this age, and its client has acted on that.
const TIME_TO_MOVE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Safe {
    /// For each flow that has bytes queued: how many were acknowledged, and when that last grew.
    progress: HashMap<u64, (u64, Duration)>,
    /// `None` until `sleep` has passed.
    awaited: Option<Awaited>,
}

impl Safe {
    pub fn judge(&mut self, look: &Look<'_>) -> Judgement {
        let Look { now, limits, .. } = *look;
        let unsettled = self.unsettled(look);
        let reasons = unsettled.iter().map(|&(_, why)| why).chain(why_more_may_arrive(look));
        let judgement = Judgement {
            unproved: BTreeSet::from_iter(reasons).into_iter().collect(),
            ..Judgement::with_busy(unsettled.iter().map(|&(flow, _)| flow))
        };
        if judgement.unproved.is_empty() && now >= limits.min {
            return Judgement { outcome: Some(GateOutcome::Drained), ..judgement };
        }

        let known = unsettled.iter().filter(|&&(_, why)| is_known_request(why));
        let requests = Vec::from_iter(known.map(|&(flow, _)| flow));
        let request = if now < limits.sleep {
            requests.first().copied()
        } else {
            let awaited = self.awaited.get_or_insert_with(|| Awaited::now(look.snapshot));
            if look.may_insert && now < limits.sleep + TIME_TO_MOVE {
                awaited.add_streams(look.snapshot);
            }
            awaited.first_of(&requests, look.snapshot)
        };
        let held = match (request, unsettled.first()) {
            (Some(flow), _) => Held::new(HeldBy::Request, Some((flow, Unproved::Request))),
            (None, Some(&first)) => Held::new(HeldBy::Connection, Some(first)),
            (None, None) if now < limits.min => Held::new(HeldBy::Min, None),
            (None, None) => Held::new(HeldBy::Arrivals, None),
        };
        // On HTTP/2, a client that only reads sends pings and window updates.
        let is_sending = |(flow, _): &(&Flow, _)| {
            flow.info.since_data_received < look.parameters.quiet
                && look.snapshot.http2.get(&flow.cookie).is_none_or(|one| one.requests.is_none())
        };
        let outcome = if now < limits.sleep {
            None
        } else if request.is_some() && look.facts.is_terminating {
            (now >= limits.timeout).then_some(GateOutcome::Deadline)
        } else if now < look.quiet_at() || unsettled.iter().any(is_sending) {
            Some(GateOutcome::Busy)
        } else {
            Some(GateOutcome::Slept)
        };
        Judgement { outcome, held: Some(held), ..judgement }
    }

    fn unsettled<'a>(&mut self, look: &Look<'a>) -> Vec<(&'a Flow, Unproved)> {
        let longest_pause = longest_pause(look);
        let earlier = std::mem::take(&mut self.progress);
        let unsettled = look.snapshot.inbound.iter().filter_map(|flow| {
            if look.snapshot.http2.get(&flow.cookie).is_some_and(Http2::is_settled) {
                return None;
            }
            let acked = flow.info.bytes_acked;
            let unchanged = earlier.get(&flow.cookie).filter(|&&(before, _)| before == acked);
            let since = unchanged.map_or(look.now, |&(_, since)| since);
            if flow.queued_bytes() > 0 {
                self.progress.insert(flow.cookie, (acked, since));
            }
            let makes_progress =
                look.now.saturating_sub(since).max(flow.info.since_data_sent) < longest_pause;
            let (stage, timeout) =
                (look.snapshot.stage(flow), look.parameters.safe_request_timeout);
            Some((flow, why_unsettled(flow, stage, makes_progress, timeout)?))
        });
        unsettled.collect()
    }
}

/// The requests that are waited for from some moment on, such as `sleep`. Not all do, or they would never end.
pub struct Awaited {
    /// For each connection that may be HTTP, by its cookie: the number of its last such request.
    last_request: HashMap<u64, u32>,
    /// The connections of unknown kind that have had a backlog ever since.
    downloads: HashSet<u64>,
}

impl Awaited {
    /// A connection gets the request that it has now. If the response to that has begun, it is too
    /// late to say `close`. So it also gets the next, which SIGTERM would have sent elsewhere.
    pub fn now(snapshot: &Snapshot) -> Self {
        let last = |http: &Http| http.asked.wrapping_add((http.stage != Stage::Asking).into());
        let cookies = snapshot.inbound.iter().map(|flow| flow.cookie);
        let with_last = |cookie| (cookie, snapshot.http.get(&cookie).map_or(1, last));
        Self {
            last_request: cookies.clone().map(with_last).collect(),
            downloads: cookies.collect(),
        }
    }

    /// A connection that is too young for its GOAWAY at `sleep` gets the streams that it opens until
    /// it has that. SIGTERM would have sent those elsewhere too.
    fn add_streams(&mut self, snapshot: &Snapshot) {
        for (cookie, last) in &mut self.last_request {
            let requests = snapshot.http2.get(cookie).and_then(|http2| http2.requests);
            *last = requests.map_or(*last, |http| http.asked);
        }
    }

    fn first_of<'a>(&mut self, requests: &[&'a Flow], snapshot: &Snapshot) -> Option<&'a Flow> {
        let running = requests.iter().map(|flow| flow.cookie);
        self.downloads = running.filter(|cookie| self.downloads.contains(cookie)).collect();
        requests.iter().copied().find(|flow| match snapshot.http.get(&flow.cookie) {
            Some(http) => self.includes(flow, http),
            None => self.downloads.contains(&flow.cookie),
        })
    }

    pub fn includes(&self, flow: &Flow, http: &Http) -> bool {
        let last = self.last_request.get(&flow.cookie);
        last.is_some_and(|&last| http.asked <= last || http.answered < last)
    }
}

/// A response that pauses for so long makes no progress.
pub fn longest_pause(look: &Look<'_>) -> Duration {
    (look.limits.sleep / 3 * 2).max(LEAST_READING_PAUSE)
}

/// Why SIGTERM may fail the connection's client, or `None` if it is settled.
///
/// `stage` is `None` unless its requests are known. `makes_progress` says that the pod has sent
/// something lately, and that the peer has acknowledged something.
pub fn why_unsettled(
    flow: &Flow,
    stage: Option<Stage>,
    makes_progress: bool,
    request_timeout: Duration,
) -> Option<Unproved> {
    let info = &flow.info;
    if stage.is_none() && info.since_data_received.min(info.since_data_sent) >= request_timeout {
        return None;
    }
    if flow.queued_bytes() > 0 {
        if !makes_progress {
            return Some(Unproved::StalledReader);
        }
        // A stream that the server paces has bytes in flight too, but none that wait their turn.
        let has_backlog = info.not_sent > 0;
        match stage {
            Some(Stage::Idle | Stage::Asking | Stage::Answering { is_open_ended: false }) => {
                return Some(Unproved::Request);
            }
            _ if has_backlog => return Some(Unproved::Download),
            _ => {}
        }
    } else if flow.state.owes_fin() {
        return None;
    }
    match stage {
        Some(Stage::Idle) => None,
        // Most such clients have gone, but one that only shut down its sending looks the same.
        Some(Stage::Asking) if flow.has_peer_closed() => Some(Unproved::HalfClosed),
        Some(Stage::Asking) => Some(Unproved::Request),
        Some(Stage::Answering { is_open_ended: false }) if makes_progress => {
            Some(Unproved::Request)
        }
        Some(Stage::Answering { .. }) => Some(Unproved::Stream),
        None if flow.payload_received() > 0 || info.bytes_sent > 0 => {
            Some(Unproved::UnknownProtocol)
        }
        None => (!flow.has_peer_closed()).then_some(Unproved::UnusedConnection),
    }
}

/// Whether a gate waits for this past `sleep`.
pub fn is_known_request(why: Unproved) -> bool {
    matches!(why, Unproved::Request | Unproved::Download)
}

fn why_more_may_arrive(look: &Look<'_>) -> impl Iterator<Item = Unproved> {
    let Look { now, snapshot, parameters, .. } = *look;
    let is_served = !snapshot.serves_nothing();
    // With no filters every connection is still counted, and is of unknown kind.
    let misses_traffic = look.filters_saw_hook.map_or(!snapshot.udp_ports.is_empty(), |saw| !saw);
    let is_recent = |at: Option<Uptime>| at.is_some_and(|at| now < look.since_start(at + MEMORY));
    let is_unwatched = is_served && (misses_traffic || is_recent(snapshot.traffic.unwatched_until));
    let has_too_many = is_served && is_recent(snapshot.traffic.full_until);
    let of_traffic = if !is_served && !parameters.ports.is_empty() {
        Some(Unproved::UnservedPorts)
    } else if now < look.quiet_at() || (is_served && now < parameters.quiet) {
        Some(Unproved::Arrivals)
    } else if now < look.since_start(snapshot.traffic.expected_until) {
        Some(Unproved::SparseArrivals)
    } else {
        let is_replacement = parameters.control == Control::Sleep;
        (is_replacement && !snapshot.had_steady_clients && !is_unwatched)
            .then_some(Unproved::NoClients)
    };
    let of_tables = [(is_unwatched, Unproved::Unwatched), (has_too_many, Unproved::TooManyClients)];
    of_traffic
        .into_iter()
        .chain(of_tables.into_iter().filter_map(|(is_so, why)| is_so.then_some(why)))
}
