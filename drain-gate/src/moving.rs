//! Which clients are told to leave, and which of them have stayed.

use std::{collections::BTreeSet, time::Duration};

use drain_api::{
    flow::{Connection, State},
    gate::NotMoved,
    time::Uptime,
};
use drain_wire::http1::Stage;

use crate::{http::Goaway, snapshot::Snapshot};

/// What the filters should do until the next look.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Moves {
    /// The ports whose HTTP/1 responses say `close`.
    pub close_ports: BTreeSet<u16>,
    /// The ports whose HTTP/2 connections get a GOAWAY. Empty until there is such a connection.
    pub goaway_ports: BTreeSet<u16>,
    /// A GOAWAY goes out with a segment of the socket's, so these must be made to send one.
    pub pokes: Vec<Poke>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Poke {
    pub ends: Connection,
    pub bound_interface: u32,
    /// The sequence number that its socket expects.
    pub next_received: u32,
}

impl Moves {
    pub(crate) fn new(
        snapshot: &Snapshot,
        left_out: &[u16],
        sends_goaway: bool,
        now: Uptime,
    ) -> Self {
        // A client may yet turn up on a port that is left out. No monitor is ever told to close.
        let close_ports = snapshot.tcp_ports.iter().chain(left_out).copied().collect();
        let mut moves = Self { close_ports, ..Self::default() };
        for flow in snapshot.inbound.iter().filter(|_| sends_goaway) {
            let Some(http2) = snapshot.http2.get(&flow.cookie) else { continue };
            let Goaway::Due(from) = http2.goaway else { continue };
            moves.goaway_ports.insert(flow.local.port());
            if from <= now {
                moves.pokes.push(Poke {
                    ends: flow.connection(),
                    bound_interface: flow.bound_interface,
                    next_received: http2.next_received,
                });
            }
        }
        moves
    }
}

/// The connections that are still open, though their clients should have left.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stayed {
    pub not_moved: NotMoved,
    /// How many of these connections were told to leave.
    pub told: u64,
}

impl Stayed {
    /// A connection that was not told counts only if its client has sent something in the last `waited`.
    pub fn of(snapshot: &Snapshot, sends_goaway: bool, waited: Duration) -> Self {
        let Self { mut not_moved, mut told } = Self::default();
        for flow in snapshot.inbound.iter().filter(|flow| flow.state == State::Established) {
            let http = snapshot.http.get(&flow.cookie);
            let goaway = snapshot.http2.get(&flow.cookie).map(|http2| http2.goaway);
            let (count, was_told) = match (goaway, http) {
                (Some(Goaway::Ignored), _) => (&mut not_moved.ignored, true),
                (Some(Goaway::Acknowledged), Some(http)) if http.stage != Stage::Idle => {
                    (&mut not_moved.open_streams, true)
                }
                // Many clients leave it open, and make no more calls on it.
                (Some(Goaway::Acknowledged), _) => continue,
                (None, Some(http)) if http.was_sent_close => (&mut not_moved.ignored, true),
                _ if !flow.received_within(waited) => continue,
                (Some(_), _) if !sends_goaway => (&mut not_moved.no_goaway, false),
                (None, Some(http)) if http.lacks_line => (&mut not_moved.no_header, false),
                (None, None) => (&mut not_moved.unknown_protocol, false),
                _ => (&mut not_moved.in_doubt, false),
            };
            *count += 1;
            told += u64::from(was_told);
        }
        Self { not_moved, told }
    }
}
