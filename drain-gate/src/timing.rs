//! When the clients of a port are moved: at once, late, or not yet.

use std::time::Duration;

use drain_api::obstacle::{Obstacle, ObstacleKind};
use drain_pod::{control::Control, destination::Destination};

use crate::look::Look;

/// A late move begins so long before the end of the sleep, when SIGTERM is about to cut the client.
const LATE: Duration = Duration::from_secs(3);

/// CoreDNS's default TTL. Until that has passed, a client that asks may not hear of a change.
const DNS_LAG: Duration = Duration::from_secs(5);

/// An API server that has not answered by then is taken to be away.
const TIME_TO_ANSWER: Duration = Duration::from_secs(1);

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

    pub fn is_due(&self, port: u16, look: &Look<'_>) -> bool {
        let (sleep, had_no_hook) = (look.limits.sleep, look.parameters.control == Control::NoHook);
        // With no hook, SIGTERM would have cut the client at once.
        let late = if had_no_hook { Duration::ZERO } else { sleep.saturating_sub(LATE) };
        let from = match self.obstacle(port).map(|obstacle| obstacle.why) {
            None => Duration::ZERO,
            Some(ObstacleKind::SessionAffinity) => late,
            Some(ObstacleKind::OwnName) if !had_no_hook => sleep,
            Some(ObstacleKind::Headless | ObstacleKind::OwnName) => {
                let changed = self.alone_until.or((!had_no_hook).then_some(Duration::ZERO));
                changed.map_or(late, |changed| late.max(changed + DNS_LAG))
            }
            Some(ObstacleKind::Unknown) if had_no_hook => TIME_TO_ANSWER,
            Some(ObstacleKind::NoOtherEndpoint | ObstacleKind::Unknown) => sleep,
        };
        // Past its sleep the pod would have stopped.
        look.now >= from.min(sleep)
    }
}
