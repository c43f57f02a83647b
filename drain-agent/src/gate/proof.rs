//! What one inbound connection proves under `until=safe`. Pure.

use std::time::Duration;

use drain_api::gate::Unproved;
use drain_core::flow::Flow;
use drain_wire::http1::Stage;

use super::snapshot::{has_peer_closed, payload_received};

/// Why SIGTERM may fail the connection's client, or `None` if it is settled.
///
/// `stage` is `None` unless it is plain HTTP/1. `is_reading` says that the peer has acknowledged
/// something lately.
pub fn doubt(
    flow: &Flow,
    stage: Option<Stage>,
    is_reading: bool,
    request_timeout: Duration,
) -> Option<Unproved> {
    let info = &flow.info;
    if info.since_data_received.min(info.since_data_sent) >= request_timeout {
        return None;
    }
    if flow.queued_bytes() > 0 {
        if !is_reading {
            return Some(Unproved::StalledReader);
        }
        // A stream that the server paces has bytes in flight too, but none that wait their turn.
        let has_backlog = info.not_sent > 0;
        match stage {
            Some(Stage::Idle | Stage::Asking) => return Some(Unproved::Request),
            Some(Stage::Answering { is_open_ended: false }) if has_backlog => {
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
        Some(Stage::Asking) if has_peer_closed(flow) => Some(Unproved::HalfClosed),
        Some(Stage::Asking) => Some(Unproved::Request),
        Some(Stage::Answering { .. }) => Some(Unproved::Stream),
        None if payload_received(flow) > 0 || info.bytes_sent > 0 => {
            Some(Unproved::UnknownProtocol)
        }
        None => (!has_peer_closed(flow)).then_some(Unproved::UnusedConnection),
    }
}

/// Whether a gate waits for this past `sleep`.
pub fn is_known_request(doubt: Unproved) -> bool {
    matches!(doubt, Unproved::Request | Unproved::Download)
}
