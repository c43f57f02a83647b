//! Speaks to a flow's peer on the flow's behalf.
//!
//! `sock_diag` gives no sequence numbers, so each operation first provokes the pod's own socket
//! into sending a segment, and reads them from that.

mod link;
mod segment;
mod wire;

use std::{collections::BTreeSet, io, thread::sleep, time::Duration};

use anyhow::Context;
use drain_core::{
    diag::Diag,
    flow::{Flow, State},
    netns::Netns,
    time::Uptime,
};

use self::wire::{Poke, Wire};

/// Asks each peer for a sign of life. Gives the cookies of the flows for which one was sent.
pub fn keep_alive(netns: &Netns, flows: &[Flow], limit: Uptime) -> io::Result<Vec<u64>> {
    // The hold is deaf meanwhile, and the next interval brings another chance.
    let limit = limit.min(Uptime::now() + Duration::from_millis(100));
    let mut sent = Vec::new();
    netns.enter(Wire::open)?.provoke(flows, Poke::Harmless, limit, |wire, flow, seen| {
        if wire.send(flow, &seen.keepalive(flow.in_flight())).is_ok() {
            sent.push(flow.cookie);
        }
    })?;
    Ok(sent)
}

/// Ends the flows at both ends, and returns when the resets have had time to leave the node.
///
/// `SOCK_DESTROY` alone sends no RST from LAST_ACK, and older kernels keep the orphan.
pub fn reset(
    netns: &Netns,
    ifname: &str,
    diag: &mut Diag,
    flows: &[Flow],
    limit: Uptime,
) -> anyhow::Result<()> {
    let settle = flows.iter().map(time_to_settle).max().unwrap_or_default();
    // No peer knows of a flow in SYN_SENT.
    let connected: Vec<_> =
        flows.iter().filter(|flow| flow.state != State::SynSent).cloned().collect();
    let forged = netns.enter(Wire::open).and_then(|mut wire| {
        let limit = limit - limit.remaining() / 3;
        wire.provoke(&connected, Poke::Insistent, limit, |wire, flow, seen| {
            // What a failed send leaves behind is destroyed below.
            seen.resets(flow.in_flight()).iter().for_each(|reset| drop(wire.send(flow, reset)));
        })
    });
    let destroyed = destroy_survivors(diag, flows);

    // An RST behind a shaper dies with the link.
    let drained = netns.enter(|| link::await_empty_queue(ifname, limit));
    sleep(settle.min(limit.remaining()));
    forged.context("cannot send raw segments")?;
    destroyed.context("cannot destroy a socket")?;
    drained.context("cannot read the interface's queue")
}

fn destroy_survivors(diag: &mut Diag, flows: &[Flow]) -> io::Result<()> {
    let cookies: BTreeSet<_> = flows.iter().map(|flow| flow.cookie).collect();
    let mut result = Ok(());
    for flow in diag.snapshot(&[])?.iter().filter(|flow| cookies.contains(&flow.cookie)) {
        match diag.destroy(flow) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => result = Err(error),
            _ => {}
        }
    }
    result
}

/// With data in flight our RST may miss the peer's exact sequence number. The peer then answers
/// with an ACK, perhaps a delayed one, and the pod's kernel sends the RST that fits.
fn time_to_settle(flow: &Flow) -> Duration {
    const FORWARDING: Duration = Duration::from_millis(2);
    const DELAYED_ACK: Duration = Duration::from_millis(50);

    let round_trip = flow.info.round_trip;
    if flow.in_flight() == 0 { round_trip + FORWARDING } else { 2 * round_trip + DELAYED_ACK }
}
