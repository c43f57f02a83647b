//! When the clients of a port are moved: at once, late, or not yet.

use std::time::Duration;

use drain_api::obstacle::{Obstacle, ObstacleKind};
use drain_pod::{control::Control, destination::Destination};

use crate::look::Look;

/// A late move begins so long before the end of the sleep, when SIGTERM is about to cut the client.
const LATE: Duration = Duration::from_secs(3);

/// CoreDNS's default TTL. Until that has passed, a client that asks may not hear of a change.
const DNS_LAG: Duration = Duration::from_secs(5);

/// The longest TTL that clusters usually have.
const LONGEST_DNS_LAG: Duration = Duration::from_secs(30);

/// An API server that has not answered by then is taken to be away.
const TIME_TO_ANSWER: Duration = Duration::from_secs(1);

/// How a client is told to leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Means {
    Close,
    Goaway,
}

#[derive(Default)]
pub struct Timing {
    pub destination: Destination,
    /// The last look at which a Service had no other ready endpoint.
    alone_until: Option<Duration>,
}

impl Timing {
    pub fn note_look(&mut self, now: Duration) {
        if self.destination.lacks_an_endpoint() {
            self.alone_until = Some(now);
        }
    }

    pub fn obstacle(&self, port: u16) -> Option<&Obstacle> {
        self.destination.obstacle(port)
    }

    /// Each wait begins with no answer from the API server, which is not worth a word unless it lasts.
    pub fn is_notable(obstacle: &Obstacle, now: Duration) -> bool {
        obstacle.why != ObstacleKind::Unknown || now >= TIME_TO_ANSWER
    }

    pub fn is_due(&self, port: u16, means: Means, look: &Look<'_>) -> bool {
        let (sleep, control) = (look.limits.sleep, look.parameters.control);
        let had_no_hook = control == Control::NoHook;
        let late = match control {
            // With no hook, SIGTERM would have cut the client at once.
            Control::NoHook => Duration::ZERO,
            Control::Sleep | Control::OwnHook => sleep.saturating_sub(LATE),
            Control::Kept => look
                .parameters
                .stated_sleep
                .map_or(sleep, |own| own.min(sleep).saturating_sub(LATE)),
        };
        let from = match self.obstacle(port).map(|obstacle| obstacle.why) {
            None => Duration::ZERO,
            // A session may need the last of its time, and the label's default takes no such risk.
            Some(ObstacleKind::SessionAffinity) if control == Control::Kept => sleep,
            Some(ObstacleKind::SessionAffinity) => late,
            Some(ObstacleKind::OwnName) if !had_no_hook => sleep,
            Some(ObstacleKind::Headless | ObstacleKind::OwnName) => {
                let changed = self.alone_until.or((!had_no_hook).then_some(Duration::ZERO));
                // A stale answer harms if it has no address, or uses up gRPC's one look-up in 30 s.
                let could_harm = self.alone_until.is_some() || means == Means::Goaway;
                let lag =
                    if control == Control::Kept && could_harm { LONGEST_DNS_LAG } else { DNS_LAG };
                changed.map_or(late, |changed| late.max(changed + lag))
            }
            Some(ObstacleKind::Unknown) if had_no_hook => TIME_TO_ANSWER,
            Some(ObstacleKind::NoOtherEndpoint | ObstacleKind::Unknown) => sleep,
        };
        // Past its sleep the pod would have stopped.
        look.now >= from.min(sleep)
    }
}
