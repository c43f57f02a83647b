//! Speaks to a flow's peer on the flow's behalf.
//!
//! `sock_diag` gives no sequence numbers, so each operation first provokes the pod's own socket
//! into sending a segment, and reads them from that.

mod begun;
mod conntrack;
mod link;
mod reset;
mod segment;
mod wire;

use std::{collections::HashMap, io, time::Duration};

use drain_api::{tcp::Flow, time::Uptime};
use drain_core::netns::Netns;

use self::wire::{BATCH, Poke, Wire};
pub use self::{
    begun::BegunResets,
    link::{drop_new_connections, remove_queue, set_loopback_up},
    reset::{Tally, reset},
};

/// What a round of keepalives has done.
#[derive(Default)]
pub struct Round {
    /// The cookies of the flows for which one was sent.
    pub sent: Vec<u64>,
    pub poked: usize,
    /// Without the wait for late answers.
    pub took: Duration,
}

/// Asks each peer for a sign of life.
pub fn keep_alive(netns: &Netns, flows: &[Flow], limit: Uptime) -> io::Result<Round> {
    let mut wire = netns.enter(Wire::open)?;
    // The hold is deaf meanwhile, and the next interval brings another chance.
    let limit = limit.min(Uptime::now() + Duration::from_millis(100));
    let (mut poked, mut round, began) = (HashMap::new(), Round::default(), Uptime::now());
    let mut batches = flows.chunks(BATCH);
    while Uptime::now() < limit {
        let batch = batches.next();
        match batch {
            Some(batch) => {
                batch.iter().for_each(|flow| wire.poke(flow, Poke::Harmless, 0));
                poked.extend(batch.iter().map(|flow| (flow.connection(), flow)));
            }
            None if poked.is_empty() || !wire.await_segment(limit)? => break,
            None => {}
        }
        while let Some(seen) = wire.overhear(limit, |ends| poked.contains_key(ends))? {
            if let Some(flow) = poked.remove(&seen.ends).filter(|_| !seen.is_reset()) {
                // The peer answers only one of the two, but is far less likely to miss both.
                let keepalive = seen.keepalive(flow.in_flight());
                if wire.send(flow, &keepalive).and(wire.send(flow, &keepalive)).is_ok() {
                    round.sent.push(flow.cookie);
                }
            }
        }
        if let Some(batch) = batch {
            (round.poked, round.took) = (round.poked + batch.len(), began.elapsed());
        }
    }
    Ok(round)
}
