//! The rule for a wait that the pod did not have before: it lasts only while it helps.
//!
//! With no hook, SIGTERM would have cut every running request at once. So any end is as safe as that,
//! and needs no proof.

use std::{collections::HashMap, time::Duration};

use drain_api::{
    gate::{GateOutcome, Unproved},
    tcp::Flow,
};
use drain_pod::{
    destination::{Destination, Successor},
    parameters::KeepAlive,
};

use crate::{
    Http2,
    http::Goaway,
    look::{Judgement, Look},
    quiet::peer_spoke_last,
    safe::{Awaited, is_known_request, longest_pause, why_unsettled},
    traffic::MEMORY,
};

/// So long after the hook's start, a replacement of which nothing is known is taken to be waiting.
const TIME_TO_LEARN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct AddedWait {
    /// `None` while clients still come, or are being moved.
    running: Option<Running>,
}

/// What was running when clients stopped coming. What they begin later holds nothing.
struct Running {
    since: Duration,
    requests: Awaited,
    /// How much each connection had received, by its cookie.
    received: HashMap<u64, u64>,
}

impl AddedWait {
    /// Ends a wait that would otherwise go on.
    pub fn amend(&mut self, judgement: &mut Judgement, look: &Look<'_>, destination: &Destination) {
        let blocks_successor = match destination.successor {
            Successor::Independent => false,
            Successor::Unknown => look.now >= TIME_TO_LEARN,
            Successor::MayWait => true,
        };
        let helps = self.helps(judgement, look);
        if judgement.outcome.is_some() || look.now < look.limits.min {
            return;
        }
        if blocks_successor {
            judgement.unproved.insert(0, Unproved::ReplacementWaits);
            judgement.outcome = Some(GateOutcome::NoGain);
        } else if !destination.may_have_service && has_no_clients(judgement, look) {
            (judgement.outcome, judgement.unproved) = (Some(GateOutcome::Drained), Vec::new());
        } else if !helps {
            judgement.outcome = Some(GateOutcome::NoGain);
        }
    }

    fn helps(&mut self, judgement: &Judgement, look: &Look<'_>) -> bool {
        let Look { snapshot, parameters, now, .. } = *look;
        let last_new = look.since_start(snapshot.traffic.last_new);
        if now < last_new + parameters.quiet
            || judgement.unproved.contains(&Unproved::AwaitedGoaway)
            || snapshot.open().any(|flow| is_being_moved(flow, look))
            || (look.has_cloud_balancer && may_still_be_routed_to(judgement, look))
        {
            self.running = None;
            return true;
        }
        let running = self.running.get_or_insert_with(|| Running {
            since: now,
            requests: Awaited::now(snapshot),
            received: snapshot
                .inbound
                .iter()
                .map(|it| (it.cookie, it.payload_received()))
                .collect(),
        });
        snapshot.inbound.iter().any(|flow| running.includes(flow, look))
    }
}

impl Running {
    fn includes(&self, flow: &Flow, look: &Look<'_>) -> bool {
        let Look { snapshot, parameters, .. } = *look;
        let http2 = snapshot.http2.get(&flow.cookie);
        let makes_progress = flow.info.since_data_sent < longest_pause(look);
        let why = why_unsettled(flow, snapshot.stage(flow), makes_progress, Duration::MAX);
        let Some(why) = why.filter(|_| !http2.is_some_and(Http2::is_settled)) else { return false };
        let Some(http) = snapshot.http.get(&flow.cookie) else {
            let seems_to_ask = why == Unproved::UnknownProtocol
                && !snapshot.upgraded.contains(&flow.cookie)
                && peer_spoke_last(flow)
                && flow.received_within(parameters.request_timeout);
            let is_being_answered = flow.queued_bytes() > 0 && makes_progress;
            return self.received.get(&flow.cookie) == Some(&flow.payload_received())
                && (seems_to_ask || is_being_answered);
        };
        if is_known_request(why) && self.requests.includes(flow, http) {
            return true;
        }
        // A stream that has lasted so long is unlikely to end now.
        let opened = http2.and_then(|http2| http2.youngest_opened);
        let age =
            opened.map_or(flow.info.since_data_received, |at| (look.started + look.now).since(at));
        why == Unproved::Stream
            && (look.now.saturating_sub(self.since)..look.limits.sleep).contains(&age)
    }
}

/// Whether it is in use, and can yet be told to leave.
fn is_being_moved(flow: &Flow, look: &Look<'_>) -> bool {
    let Look { snapshot, parameters, .. } = *look;
    let can_be_told = match (snapshot.http2.get(&flow.cookie), snapshot.http.get(&flow.cookie)) {
        (Some(http2), _) => matches!(http2.goaway, Goaway::Due(_)) && look.may_insert,
        (None, Some(http)) => {
            !http.was_sent_close
                && http.can_say_close(look.may_insert)
                && parameters.keep_alive != KeepAlive::Leave
        }
        (None, None) => false,
    };
    can_be_told && flow.received_within(parameters.quiet)
}

/// A cloud's balancer hears so late that a pause proves little. Under TLS its requests cannot be seen.
fn may_still_be_routed_to(judgement: &Judgement, look: &Look<'_>) -> bool {
    use Unproved::{Arrivals, SparseArrivals, TooManyClients, Unwatched};

    let Look { snapshot, parameters, .. } = *look;
    let may_carry_requests = |flow: &Flow| {
        snapshot.stage(flow).is_none()
            && !snapshot.upgraded.contains(&flow.cookie)
            && flow.received_within(parameters.safe_request_timeout)
    };
    judgement
        .unproved
        .iter()
        .any(|why| matches!(why, Arrivals | SparseArrivals | Unwatched | TooManyClients))
        || snapshot.open().any(may_carry_requests)
}

fn has_no_clients(judgement: &Judgement, look: &Look<'_>) -> bool {
    let last = look.snapshot.traffic.last;
    look.snapshot.inbound.is_empty()
        && last.is_none_or(|last| last + MEMORY <= look.started)
        && judgement.unproved.iter().all(|&why| why == Unproved::Arrivals)
}
