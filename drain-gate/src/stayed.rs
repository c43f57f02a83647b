//! Counts the connections that are still open, though their clients should have left.

use drain_api::gate::NotMoved;
use drain_wire::http1::Stage;

use crate::{http::Goaway, look::Look, timing::Timing};

#[derive(Clone, Debug, Default)]
pub struct Stayed {
    pub not_moved: NotMoved,
    /// How many of these connections were told to leave.
    pub told: u64,
}

impl Stayed {
    /// A connection that the gate could never have told counts only if its client has used it during the hook.
    pub fn of(look: &Look<'_>, timing: &Timing) -> Self {
        let Look { snapshot, may_insert, now, .. } = *look;
        let Self { mut not_moved, mut told } = Self::default();
        for flow in snapshot.open() {
            let http = snapshot.http.get(&flow.cookie);
            let goaway = snapshot.http2.get(&flow.cookie).map(|http2| http2.goaway);
            let has_obstacle = timing.obstacle(flow.local.port()).is_some();
            let (count, was_told) = match (goaway, http) {
                (Some(Goaway::Ignored), _) => (&mut not_moved.ignored, true),
                (Some(Goaway::Acknowledged), None) => (&mut not_moved.in_doubt, true),
                (Some(Goaway::Acknowledged), Some(http)) if http.stage != Stage::Idle => {
                    (&mut not_moved.open_streams, true)
                }
                // Many clients leave it open, and make no more calls on it.
                (Some(Goaway::Acknowledged), _) => continue,
                (None, Some(http)) if http.has_ignored_close => (&mut not_moved.ignored, true),
                (None, Some(http)) if http.was_sent_close => (&mut not_moved.open_streams, true),
                (Some(_), _) | (_, Some(_)) if has_obstacle => {
                    (&mut not_moved.no_destination, false)
                }
                (Some(Goaway::Due(_)), _) if may_insert => (&mut not_moved.in_doubt, false),
                _ if !flow.received_within(now) => continue,
                (Some(Goaway::Harmful), _) => (&mut not_moved.harmful_goaway, false),
                (Some(_), _) if !may_insert => (&mut not_moved.no_goaway, false),
                (None, Some(http)) if !http.can_say_close(may_insert) => {
                    (&mut not_moved.no_header, false)
                }
                (None, None) => (&mut not_moved.unknown_protocol, false),
                _ => (&mut not_moved.in_doubt, false),
            };
            *count += 1;
            told += u64::from(was_told);
        }
        Self { not_moved, told }
    }
}
