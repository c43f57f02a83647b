//! Which sockets in FIN_WAIT2 to reset. Pure.
//!
//! Their peers have all our bytes and our FIN, but have not closed. One that only writes would
//! never learn that nobody reads. One that is still reading must be left to finish.

use std::collections::HashMap;

use drain_api::{tcp::Flow, time::Uptime};
use drain_core::{protocol::Tail, verdict::may_be_reading};

/// Whether the kernel has shrunk the socket to a stub, of which sock_diag shows no figures.
pub fn is_stub(flow: &Flow) -> bool {
    flow.info.segment_size == 0
}

/// `flows` were seen at `seen`. `tails` has each stub that had sent much, if that is known.
pub fn due_for_reset(
    flows: Vec<Flow>,
    seen: Uptime,
    tails: Option<Vec<Tail>>,
    now: Uptime,
) -> Vec<Flow> {
    let tails: Option<HashMap<_, _>> =
        tails.map(|tails| tails.into_iter().map(|tail| (tail.socket, tail)).collect());
    let is_spared = |flow: &Flow| match &tails {
        _ if !is_stub(flow) => {
            may_be_reading(flow.info.bytes_acked, now.since(seen) + flow.info.since_data_sent)
        }
        Some(tails) => tails
            .get(&flow.cookie)
            .is_some_and(|tail| may_be_reading(tail.bytes, now.since(tail.last_sent))),
        None => true,
    };
    flows.into_iter().filter(|flow| !is_spared(flow)).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_peer_is_reset_only_if_it_is_known_not_to_be_reading() {
        let now = Uptime::default() + Duration::from_secs(1000);
        let stub = |cookie| Flow { cookie, ..Flow::example() };
        let whole = |cookie, bytes_acked| {
            let mut flow = stub(cookie);
            (flow.info.segment_size, flow.info.bytes_acked) = (1448, bytes_acked);
            flow
        };
        let tail = |socket, age| Tail {
            socket,
            bytes: 160 << 10,
            last_sent: now - Duration::from_secs(age),
        };
        let reset = |tails| {
            let flows = vec![stub(1), stub(2), stub(3), whole(4, 100), whole(5, 9 << 20)];
            due_for_reset(flows, now, tails, now).iter().map(|flow| flow.cookie).collect::<Vec<_>>()
        };
        assert_eq!(reset(Some(vec![tail(2, 1), tail(3, 30)])), [1, 3, 4]);
        assert_eq!(reset(None), [4]);
    }
}
