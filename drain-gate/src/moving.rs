//! Which clients are told to leave, and what those that have not left mean for the wait.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use drain_api::{
    flow::Connection,
    gate::{NotMoved, Unproved},
    obstacle::Obstacle,
    tcp::Flow,
};
use drain_pod::{control::Control, destination::Destination, parameters::KeepAlive};

use crate::{
    http::Goaway,
    look::{Judgement, Look},
    stayed::Stayed,
    timing::{Means, Timing},
};

/// A connection that has not acknowledged a GOAWAY so long after its first poke is waited for no more.
const TIME_TO_TELL: Duration = Duration::from_secs(1);

/// What the agent and the filters should do until the next look.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Moves {
    /// Whether there is a reason to ask the cluster: a client, or a wait that may not be worth its time.
    pub wants_destination: bool,
    /// Whether a connection needs something inserted, now or later.
    pub wants_shifter: bool,
    /// The ports whose HTTP/1 responses say `close`.
    pub close_ports: BTreeSet<u16>,
    /// Those of them at which a header is inserted, where none can be overwritten.
    pub header_ports: BTreeSet<u16>,
    /// The ports whose HTTP/2 connections get a GOAWAY.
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

/// The pod's shifter, without which nothing can be inserted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Shifter {
    #[default]
    Awaited,
    Attached,
    Refused,
}

#[derive(Default)]
pub struct Mover {
    timing: Timing,
    pub shifter: Shifter,
    /// When each connection that awaits its GOAWAY was first poked, by its cookie.
    poked: HashMap<u64, Duration>,
    /// The last that an open connection has met.
    obstacle: Option<Obstacle>,
    /// `None` unless clients are being moved.
    stayed: Option<Stayed>,
    pub moves: Moves,
}

impl Mover {
    pub fn set_destination(&mut self, destination: Destination) {
        self.timing.destination = destination;
    }

    pub fn destination(&self) -> &Destination {
        &self.timing.destination
    }

    pub fn take_look(&mut self, look: &Look<'_>) {
        self.timing.note_look(look.now);
        // Beside a pod's own hook the looks go on past SIGTERM, which closes connections too.
        let has_stopped = look.snapshot.serves_nothing()
            || look.parameters.stated_sleep.is_some_and(|sleep| look.now >= sleep);
        if look.parameters.control == Control::Kept && has_stopped && self.stayed.is_some() {
            return;
        }
        if let Some((_, obstacle)) = self.first_obstructed(look)
            && Timing::is_notable(obstacle, look.now)
        {
            self.obstacle = Some(obstacle.clone());
        }
        let changes_bytes = look.parameters.keep_alive != KeepAlive::Leave;
        self.stayed = changes_bytes.then(|| Stayed::of(look, &self.timing));
    }

    /// Keeps the wait from ending before its sleep while that would harm a client.
    pub fn amend(&self, judgement: &mut Judgement, look: &Look<'_>) {
        // SIGTERM would move such a client too, and sooner than the sleep did.
        let kept =
            self.first_obstructed(look).filter(|_| look.parameters.control != Control::NoHook);
        let is_being_told = |flow: &&Flow| {
            self.timing.is_due(flow.local.port(), Means::Goaway, look)
                && self.poked.get(&flow.cookie).is_none_or(|&at| look.now < at + TIME_TO_TELL)
        };
        let untold = awaiting_goaway(look).map(|(flow, ..)| flow).find(is_being_told);
        let doubts = [
            untold.map(|flow| (flow, Unproved::AwaitedGoaway)),
            kept.map(|(flow, _)| (flow, Unproved::NoDestination)),
        ];
        for (flow, why) in doubts.into_iter().flatten() {
            judgement.doubt(why, Some(flow), look);
        }
        if look.snapshot.traffic.calls_dropped > 0 {
            judgement.doubt(Unproved::DroppedCalls, None, look);
        }
    }

    /// For a wait that goes on.
    pub fn plan(&mut self, look: &Look<'_>, left_out: &[u16]) {
        self.moves.wants_destination =
            look.parameters.control == Control::NoHook || look.snapshot.open().next().is_some();
        if self.stayed.is_none() {
            return;
        }
        // A client may yet turn up on a port that is left out. No monitor is ever told to close.
        let ports = look.snapshot.tcp_ports.iter().chain(left_out).copied();
        self.moves.close_ports =
            ports.filter(|&port| self.timing.is_due(port, Means::Close, look)).collect();
        let needs_header =
            |flow: &Flow| look.snapshot.http.get(&flow.cookie).is_some_and(|it| it.needs_insertion);
        if look.may_insert {
            self.moves.wants_shifter = look.snapshot.open().any(needs_header);
            if self.shifter == Shifter::Attached {
                self.moves.header_ports.clone_from(&self.moves.close_ports);
            }
        }
        let earlier = std::mem::take(&mut self.poked);
        for (flow, is_old_enough, next_received) in awaiting_goaway(look) {
            self.moves.wants_shifter = true;
            if self.shifter != Shifter::Attached
                || !self.timing.is_due(flow.local.port(), Means::Goaway, look)
            {
                continue;
            }
            self.moves.goaway_ports.insert(flow.local.port());
            if is_old_enough {
                let (ends, bound_interface) = (flow.connection(), flow.bound_interface);
                self.moves.pokes.push(Poke { ends, bound_interface, next_received });
                self.poked.insert(flow.cookie, *earlier.get(&flow.cookie).unwrap_or(&look.now));
            }
        }
    }

    /// Of the connections that were told, how many have left. Also those that have stayed.
    pub fn counts(&self, told: u64) -> (u64, NotMoved) {
        let moved = self.stayed.as_ref().map_or(0, |stayed| told.saturating_sub(stayed.told));
        let not_moved = self.stayed.clone().unwrap_or_default().not_moved;
        (moved, NotMoved { obstacle: self.obstacle.clone(), ..not_moved })
    }

    fn first_obstructed<'a>(&self, look: &Look<'a>) -> Option<(&'a Flow, &Obstacle)> {
        look.snapshot.open().find_map(|flow| Some((flow, self.timing.obstacle(flow.local.port())?)))
    }
}

/// Each with whether it is old enough, and the sequence number that its socket expects.
fn awaiting_goaway<'a>(look: &Look<'a>) -> impl Iterator<Item = (&'a Flow, bool, u32)> {
    let Look { snapshot, may_insert, started, now, .. } = *look;
    snapshot.inbound.iter().filter(move |_| may_insert).filter_map(move |flow| {
        let http2 = snapshot.http2.get(&flow.cookie)?;
        let Goaway::Due(from) = http2.goaway else { return None };
        Some((flow, from <= started + now, http2.next_received))
    })
}
