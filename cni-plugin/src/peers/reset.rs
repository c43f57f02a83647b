//! Ends flows at both ends, and counts a peer as reset only when its RST is seen to leave the pod.

use std::{collections::HashMap, io, time::Duration};

use anyhow::Context;
use drain_api::{
    flow::{Connection, State},
    record::BegunReset,
    tcp::Flow,
    time::{Uptime, millis},
};
use drain_core::{
    diag::{self, Tracker},
    forge::{Direction, Forged},
    netns::Netns,
};

use super::{
    begun::BegunResets,
    segment::Seen,
    wire::{BATCH, Poke, Wire},
};
use crate::schedule::{MANY_FLOWS, is_behind};

/// Nobody acknowledges an RST, so it is sent this many more times. At 30% loss, one peer in 1,400
/// misses all six.
const REPEATS: u8 = 5;
const REPEAT_GAP: Duration = Duration::from_millis(2);

/// How long a socket gets to answer a poke. Behind a shaper, the answer waits in a queue.
const POKE_PATIENCE: Duration = Duration::from_millis(500);

/// How long the last RSTs get to leave the interface's queue, and to settle.
const DELIVERY_PATIENCE: Duration = Duration::from_millis(450);

/// The flows that are still held may keep the pod sending without end.
const LONGEST_READ: Duration = Duration::from_millis(20);

/// The most segments in flight for which each boundary is tried.
const MOST_GUESSES: u32 = 10;

#[derive(Default)]
pub struct Tally {
    pub reset: usize,
    pub not_reset: usize,
    /// The first few flows that were not reset.
    pub examples: Vec<Connection>,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.reset += other.reset;
        self.not_reset += other.not_reset;
        self.examples.extend(other.examples);
        self.examples.truncate(Connection::LISTED);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    Poked,
    /// Its RSTs are sent, or the kernel has been told to abort it.
    Ended,
    /// One of them has left the pod.
    Told,
    /// It ended by itself first, or its peer never knew of it.
    Needless,
}

impl Stage {
    fn is_open(self) -> bool {
        matches!(self, Self::Open | Self::Poked)
    }
}

struct Peer<'a> {
    flow: &'a Flow,
    stage: Stage,
    /// The sequence numbers that the peer may be expecting. It takes an RST at no other.
    guesses: Vec<u32>,
    repeats: u8,
    /// How long the link must stay after its RST has left.
    settle: Duration,
}

impl Peer<'_> {
    /// What it expects if the first guess came from one of the kernel's probes, which start a byte
    /// early. That matters only if the poke also got no answer, so this is tried once.
    fn after_probe(&self) -> Option<u32> {
        self.guesses.first().map(|guess| guess.wrapping_add(1))
    }
}

struct Resetter<'a, 'n> {
    wire: Wire,
    sockets: &'a mut Tracker<'n>,
    peers: Vec<Peer<'a>>,
    index: HashMap<Connection, usize>,
    told: usize,
    limit: Uptime,
    progress: &'a dyn Fn(usize),
    netns_cookie: u64,
    record: &'a dyn Fn(&BegunReset),
}

/// Takes the flows in order, and returns when the resets have had time to leave the node. It also
/// finishes those that an earlier DEL had `begun`.
/// `progress` hears how many have been reset so far. Also gives what went wrong, if anything did.
pub fn reset(
    netns: &Netns,
    sockets: &mut Tracker<'_>,
    flows: &[Flow],
    begun: &mut BegunResets,
    limit: Uptime,
    progress: &dyn Fn(usize),
) -> (Tally, Option<anyhow::Error>) {
    let inherited = begun.take_inherited(flows);
    let gone = Vec::from_iter(inherited.iter().map(flow_of));
    let new = |flow| Peer {
        flow,
        stage: Stage::Open,
        guesses: Vec::new(),
        repeats: 0,
        settle: time_to_settle(flow),
    };
    let unfinished = |(flow, BegunReset { guesses, settle_ms, .. })| {
        let settle = Duration::from_millis(settle_ms);
        Peer { flow, stage: Stage::Ended, guesses, repeats: REPEATS + 1, settle }
    };
    let peers: Vec<_> =
        gone.iter().zip(inherited).map(unfinished).chain(flows.iter().map(new)).collect();
    let wire = match netns.enter(Wire::open) {
        Ok(wire) => wire,
        Err(error) => {
            // The kernel resets most of them this way too, but nothing can show that it has.
            for flow in flows {
                let _ = sockets.with_diag(|diag| Ok(diag.destroy(flow)));
            }
            let problem = anyhow::Error::new(error).context("cannot open raw sockets");
            return (tally(&peers), Some(problem));
        }
    };
    let index = peers.iter().enumerate().map(|(at, peer)| (peer.flow.connection(), at)).collect();
    let (netns_cookie, record) = (netns.cookie(), &begun.recorder());
    let mut resetter =
        Resetter { wire, sockets, peers, index, told: 0, limit, progress, netns_cookie, record };
    let forged = resetter.forge().context("cannot send raw segments");
    let destroyed = resetter.destroy_survivors().context("cannot destroy a socket");
    let delivered = resetter.deliver().context("cannot watch the interface");
    let is_late = Uptime::now() >= limit;
    let problem = forged.and(destroyed).and(delivered).err();
    (tally(&resetter.peers), problem.or_else(|| is_late.then(|| anyhow::anyhow!("time ran out"))))
}

impl Resetter<'_, '_> {
    /// Pokes each socket, and answers what it sends with RSTs to both ends.
    fn forge(&mut self) -> io::Result<()> {
        // No peer knows of a flow in SYN_SENT.
        let is_open = |peer: &Peer<'_>| peer.stage.is_open() && peer.flow.state != State::SynSent;
        let (mut pause, mut give_up) = (Duration::from_millis(2), None);
        for round in 0.. {
            let open: Vec<_> =
                (0..self.peers.len()).filter(|&at| is_open(&self.peers[at])).collect();
            if open.is_empty() || Uptime::now() >= give_up.unwrap_or(self.limit) {
                break;
            }
            let began = Uptime::now();
            for (batch, done) in open.chunks(BATCH).zip((0..).step_by(BATCH)) {
                if Uptime::now() < give_up.unwrap_or(self.limit) {
                    let (left, time) = (open.len() - done, self.limit.remaining() / 2);
                    let is_late =
                        left >= MANY_FLOWS && is_behind(done, began.elapsed(), left, time);
                    for &at in batch {
                        if self.peers[at].stage.is_open() && !(is_late && self.abort(at)) {
                            self.peers[at].stage = Stage::Poked;
                            self.wire.poke(self.peers[at].flow, Poke::Insistent, round);
                        }
                    }
                    self.listen(Uptime::default())?;
                }
            }
            // What still has not answered then is destroyed, which needs some time too.
            let patience = POKE_PATIENCE.min(self.limit.remaining() * 2 / 3);
            let give_up = *give_up.get_or_insert(Uptime::now() + patience);
            let next_round = give_up.min(Uptime::now() + pause);
            while Uptime::now() < next_round && self.peers.iter().any(is_open) {
                self.listen(next_round)?;
            }
            pause *= 2;
        }
        Ok(())
    }

    /// Has the kernel send the RST, which is quicker than to forge it. Says whether it did.
    fn abort(&mut self, at: usize) -> bool {
        self.record(at);
        let peer = &mut self.peers[at];
        let is_aborted =
            matches!(peer.flow.state, State::Established | State::CloseWait | State::FinWait1)
                && matches!(self.sockets.with_diag(|diag| Ok(diag.destroy(peer.flow))), Ok(Ok(())));
        if is_aborted {
            peer.stage = Stage::Ended;
        }
        is_aborted
    }

    /// `SOCK_DESTROY` alone would not do: it sends no RST from LAST_ACK, and none twice.
    fn destroy_survivors(&mut self) -> io::Result<()> {
        let mut result = Ok(());
        // First those whose peers have had nothing yet.
        let mut order: Vec<_> = (0..self.peers.len()).collect();
        order.sort_by_key(|&at| !self.peers[at].stage.is_open());
        for batch in order.chunks(BATCH) {
            if Uptime::now() >= self.limit {
                break;
            }
            for &at in batch {
                if self.peers[at].stage.is_open() && self.peers[at].flow.state != State::SynSent {
                    self.record(at);
                }
                let peer = &mut self.peers[at];
                let destroyed = self.sockets.with_diag(|diag| Ok(diag.destroy(peer.flow)))?;
                match destroyed {
                    _ if !peer.stage.is_open() => {}
                    _ if peer.flow.state == State::SynSent => peer.stage = Stage::Needless,
                    Ok(()) => peer.stage = Stage::Ended,
                    Err(error) if diag::is_gone(&error) => peer.stage = Stage::Needless,
                    Err(error) => result = Err(error),
                }
            }
            self.listen(Uptime::default())?;
        }
        result
    }

    /// Repeats the RSTs, and waits until they have left. One that is behind a shaper dies with the link.
    fn deliver(&mut self) -> io::Result<()> {
        let settle = self.peers.iter().map(|peer| peer.settle).max().unwrap_or_default();
        let (mut settled, give_up) = (None, Uptime::now() + DELIVERY_PATIENCE);
        while Uptime::now() < self.limit {
            let next_round = self.limit.min(Uptime::now() + REPEAT_GAP);
            while Uptime::now() < next_round {
                self.listen(next_round)?;
            }
            let due: Vec<_> =
                (0..self.peers.len()).filter(|&at| self.peers[at].repeats > 0).collect();
            for batch in due.chunks(BATCH) {
                if Uptime::now() < self.limit {
                    batch.iter().for_each(|&at| self.repeat(at));
                    self.listen(Uptime::default())?;
                }
            }
            if settled.is_none() && self.peers.iter().all(|peer| peer.stage != Stage::Ended) {
                settled = Some(Uptime::now() + settle);
            }
            if due.is_empty()
                && Uptime::now() >= settled.map_or(give_up, |settled| give_up.min(settled))
            {
                return Ok(());
            }
        }
        self.note_last_resets()
    }

    /// When the time is up, RSTs that have left may still be unread. Nothing more is sent.
    fn note_last_resets(&mut self) -> io::Result<()> {
        let limit = Uptime::now() + LONGEST_READ;
        while let Some(seen) = self.wire.overhear(limit, |ends| self.index.contains_key(ends))? {
            let at = self.index.get(&seen.ends).copied().filter(|_| seen.is_reset());
            if let Some(at) = at.filter(|&at| self.peers[at].stage == Stage::Ended) {
                self.note_reset(at, seen.sequence_number());
            }
        }
        Ok(())
    }

    /// Acts on what the pod has sent, after waiting until `until` for it to send something.
    fn listen(&mut self, until: Uptime) -> io::Result<()> {
        if Uptime::now() < until && !self.wire.await_segment(until)? {
            return Ok(());
        }
        let soon = |limit: Uptime| limit.min(Uptime::now() + LONGEST_READ);
        let mut limit = soon(self.limit);
        while let Some(seen) = self.wire.overhear(limit, |ends| self.index.contains_key(ends))? {
            let Some(&at) = self.index.get(&seen.ends) else { continue };
            let stage = self.peers[at].stage;
            match (stage, seen.is_reset()) {
                (Stage::Poked, false) => self.end(at, &seen),
                // The first segment may have been one of the kernel's probes, which start a byte
                // early, or a retransmission. Then this is the answer to the poke.
                (Stage::Ended | Stage::Told, false) if seen.is_empty() => {
                    self.try_guess(at, seen.sequence_number())
                }
                (Stage::Ended | Stage::Told, true) => self.note_reset(at, seen.sequence_number()),
                _ => {}
            }
            // An RST that is left unread is not counted.
            if self.peers[at].stage != stage {
                limit = soon(self.limit);
            }
        }
        (self.progress)(self.told);
        Ok(())
    }

    fn end(&mut self, at: usize, seen: &Seen) {
        let mut flow = self.peers[at].flow.clone();
        if flow.unacknowledged > 0 && flow.info.peer_window > 0 {
            // It has been sending since the last snapshot.
            let fresh = self.sockets.with_diag(|diag| diag.refresh([&flow]));
            flow = fresh.ok().and_then(|mut fresh| fresh.pop()).unwrap_or(flow);
        }
        // On a clean path all that is in flight arrives, so there the boundaries need no trying.
        let boundaries = if flow.info.total_retransmits > 0 { MOST_GUESSES } else { 0 };
        let guesses = seen.expected_by_peer(flow.in_flight(), flow.info.segment_size, boundaries);
        self.peers[at] =
            Peer { stage: Stage::Ended, guesses, repeats: REPEATS + 1, ..self.peers[at] };
        self.record(at);
        // The socket goes first, so that the kernel answers the peer's next ACK with an exact RST.
        // What a failed send leaves behind is destroyed afterwards.
        let _ = self.wire.send(&flow, &seen.reset_for_sender());
        if flow.in_flight() > 0 {
            // The peer may have taken any part of that, and have no cause to send another ACK.
            let _ = self.wire.send(&flow, &seen.keepalive(flow.in_flight()));
        }
        self.repeat(at);
    }

    /// Before each step that a retry could not take again from the socket.
    fn record(&self, at: usize) {
        let Peer { flow, guesses, settle, .. } = &self.peers[at];
        (self.record)(&BegunReset {
            netns_cookie: self.netns_cookie,
            connection: flow.connection(),
            bound_interface: flow.bound_interface,
            is_mptcp: flow.mptcp_token.is_some(),
            guesses: guesses.clone(),
            settle_ms: millis(*settle),
        });
    }

    fn repeat(&mut self, at: usize) {
        let peer = &mut self.peers[at];
        let once = peer.after_probe().filter(|_| peer.repeats > REPEATS);
        peer.repeats = peer.repeats.saturating_sub(1);
        for &guess in peer.guesses.iter().chain(&once) {
            let _ = self.wire.send(peer.flow, &Forged::reset(Direction::Outward, guess));
        }
    }

    fn note_reset(&mut self, at: usize, sequence_number: u32) {
        let peer = &mut self.peers[at];
        self.told += usize::from(peer.stage == Stage::Ended && peer.flow.mptcp_token.is_none());
        peer.stage = Stage::Told;
        // The kernel's own RST is exact, but it too can be lost. Ours for a probe is overheard as
        // well, and is not to be repeated.
        if peer.after_probe() != Some(sequence_number) {
            self.add_guess(at, sequence_number);
        }
    }

    fn try_guess(&mut self, at: usize, sequence_number: u32) {
        if self.add_guess(at, sequence_number) {
            let reset = Forged::reset(Direction::Outward, sequence_number);
            let _ = self.wire.send(self.peers[at].flow, &reset);
        }
    }

    /// Says whether it is new.
    fn add_guess(&mut self, at: usize, sequence_number: u32) -> bool {
        let peer = &mut self.peers[at];
        let is_new = !peer.guesses.contains(&sequence_number)
            && peer.guesses.len() < 2 * MOST_GUESSES as usize;
        if is_new {
            peer.guesses.push(sequence_number);
            peer.repeats = REPEATS;
            self.record(at);
        }
        is_new
    }
}

/// As much of a flow as its RSTs need. The kernel gives no socket the cookie 0.
fn flow_of(reset: &BegunReset) -> Flow {
    let (Connection { local, peer }, bound_interface) = (reset.connection, reset.bound_interface);
    let mptcp_token = reset.is_mptcp.then_some(0);
    Flow { cookie: 0, local, peer, bound_interface, mptcp_token, ..Flow::example() }
}

fn tally(peers: &[Peer<'_>]) -> Tally {
    // An RST ends only the subflow. The peer's MPTCP connection goes on waiting for another.
    let is_reset = |peer: &&Peer<'_>| peer.stage == Stage::Told && peer.flow.mptcp_token.is_none();
    let missed = peers.iter().filter(|peer| !is_reset(peer) && peer.stage != Stage::Needless);
    Tally {
        reset: peers.iter().filter(is_reset).count(),
        not_reset: missed.clone().count(),
        examples: missed.take(Connection::LISTED).map(|peer| peer.flow.connection()).collect(),
    }
}

/// With data in flight our RST may miss the peer's exact sequence number. The peer then answers
/// with an ACK, perhaps a delayed one, and the pod's kernel sends the RST that fits.
fn time_to_settle(flow: &Flow) -> Duration {
    const FORWARDING: Duration = Duration::from_millis(2);
    const DELAYED_ACK: Duration = Duration::from_millis(50);

    let round_trip = flow.info.round_trip;
    let is_still =
        flow.in_flight() == 0 && (flow.unacknowledged == 0 || flow.info.peer_window == 0);
    if is_still { round_trip + FORWARDING } else { 2 * round_trip + DELAYED_ACK }
}
