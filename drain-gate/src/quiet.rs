//! The rules of `until=quiet` and `until=idle`, which read TCP's timers and guess.

use std::{collections::HashMap, time::Duration};

use drain_api::{
    gate::{GateOutcome, HeldBy, Unproved},
    tcp::{Flow, Silence},
};
use drain_pod::parameters::{Parameters, Until};

use crate::{
    look::{Held, Judgement, Look},
    safe::why_unsettled,
};

/// What keeps a gate shut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocker<'a> {
    Arrivals,
    Request(&'a Flow),
    Min,
}

/// One run of a hook. Times are counted from its start.
pub struct Gate {
    parameters: Parameters,
    /// The requests that were in flight when arrivals stopped, by socket cookie.
    awaited: Option<HashMap<u64, Exchange>>,
}

impl Gate {
    pub fn new(parameters: Parameters) -> Self {
        Self { parameters, awaited: None }
    }

    /// `None` opens the gate. `inbound` has the flows that count: no probe, hook or outbound one.
    pub fn blocker<'a>(
        &mut self,
        now: Duration,
        last_arrival: Duration,
        inbound: &'a [Flow],
    ) -> Option<Blocker<'a>> {
        let parameters = &self.parameters;
        if now < parameters.min {
            return Some(Blocker::Min);
        }
        if now < last_arrival.saturating_add(parameters.quiet) {
            self.awaited = None;
            return Some(Blocker::Arrivals);
        }
        let mut busy = inbound.iter().filter(|flow| is_busy(flow, parameters));
        if parameters.until == Until::Idle {
            return busy.next().map(Blocker::Request);
        }
        let mut earlier = self.awaited.take().unwrap_or_else(|| {
            busy.clone().map(|flow| (flow.cookie, Exchange::new(flow))).collect()
        });
        let awaited = self.awaited.insert(HashMap::new());
        let mut blocker = None;
        for flow in busy {
            if let Some(exchange) = earlier.remove(&flow.cookie).and_then(|old| old.advance(flow)) {
                awaited.insert(flow.cookie, exchange);
                blocker.get_or_insert(Blocker::Request(flow));
            }
        }
        blocker
    }

    pub(crate) fn judge(&mut self, look: &Look<'_>) -> Judgement {
        let Look { snapshot, parameters, now, .. } = *look;
        let busy = snapshot.inbound.iter().filter(|flow| is_busy(flow, parameters));
        let judgement = Judgement::with_busy(busy);
        let last_arrival = look.since_start(snapshot.traffic.last_connection);
        let Some(blocker) = self.blocker(now, last_arrival, &snapshot.inbound) else {
            let is_busy = judgement.busy_connections > 0;
            let outcome = Some(if is_busy { GateOutcome::Busy } else { GateOutcome::Drained });
            let unproved = Vec::from_iter(is_busy.then_some(Unproved::Arrivals));
            return Judgement { outcome, unproved, ..judgement };
        };
        let (held, unproved) = match blocker {
            Blocker::Min => (Held::new(HeldBy::Min, None), None),
            Blocker::Arrivals => (Held::new(HeldBy::Arrivals, None), Some(Unproved::Arrivals)),
            Blocker::Request(flow) => {
                let makes_progress = flow.info.since_data_sent < parameters.request_timeout;
                let of_flow =
                    why_unsettled(flow, snapshot.stage(flow), makes_progress, Duration::MAX);
                // Under `idle` it is one request after another that holds the gate.
                let why = of_flow.filter(|_| parameters.until == Until::Quiet);
                let why = why.unwrap_or(Unproved::Arrivals);
                (Held::new(HeldBy::Request, Some((flow, why))), Some(why))
            }
        };
        let at_timeout =
            if look.facts.is_terminating { GateOutcome::Deadline } else { GateOutcome::Slept };
        Judgement {
            outcome: (now >= look.limits.timeout).then_some(at_timeout),
            unproved: Vec::from_iter(unproved),
            held: Some(held),
            ..judgement
        }
    }
}

/// Whether an inbound flow has a request in flight.
pub fn is_busy(flow: &Flow, parameters: &Parameters) -> bool {
    if flow.queued_bytes() > 0 || flow.state.owes_fin() {
        return !Silence::passive(flow).exceeds(parameters.request_timeout);
    }
    flow.sent_within(parameters.quiet)
        || (peer_spoke_last(flow) && flow.received_within(parameters.request_timeout))
}

/// The two timers count in jiffies. A tie is taken for a quick answer, which is the usual cause.
pub(crate) fn peer_spoke_last(flow: &Flow) -> bool {
    let info = &flow.info;
    // The peer's FIN takes one place in the receive queue.
    flow.unread > 1 || info.bytes_sent == 0 || info.since_data_received < info.since_data_sent
}

/// Follows one request on a flow, so that the requests after it do not hold the gate.
#[derive(Clone, Copy, Debug)]
enum Exchange {
    Asking {
        written: u64,
        received: u64,
    },
    Answering {
        received: u64,
    },
    /// The peer has spoken again. The answer ends at this many acknowledged bytes.
    Answered {
        end: u64,
    },
}

impl Exchange {
    fn new(flow: &Flow) -> Self {
        let received = flow.info.bytes_received;
        if peer_spoke_last(flow) && flow.queued_bytes() == 0 {
            Self::Asking { written: flow.written(), received }
        } else {
            Self::Answering { received }
        }
    }

    /// `None` once the request is answered and acknowledged.
    fn advance(self, flow: &Flow) -> Option<Self> {
        let (written, received) = (flow.written(), flow.info.bytes_received);
        let next = match self {
            Self::Asking { written: before, .. } if written == before => {
                Self::Asking { written, received }
            }
            Self::Asking { received: before, .. } if received > before && peer_spoke_last(flow) => {
                Self::Answered { end: written }
            }
            Self::Asking { .. } => Self::Answering { received },
            Self::Answering { received: before } if received > before => {
                Self::Answered { end: written }
            }
            unchanged => unchanged,
        };
        match next {
            Self::Answered { end } if flow.info.bytes_acked >= end => None,
            next => Some(next),
        }
    }
}
