//! What each address has sent to each port of a gated pod, so that a busy client hides no sparse one.

use zerocopy::{FromBytes, IntoBytes};

use crate::{
    Address,
    arrivals::{MEMORY_NS, Pauses, Source, TALLIES},
    http1::Received,
    inner::InnerConnections,
    shared::{Counter, Flag, Shared},
};

const PEERS: usize = 128;
const CROWD: usize = 1 << 16;

/// A peer is in one of this many places in each table.
const PLACES: usize = 16;

/// One call's connection and request are closer together than this.
pub const ONE_CALL_MS: u16 = 500;

/// The new connections that a peer can be told to close in a second, before it is left alone.
const MOST_RETURNS: u8 = 64;

/// Version 1 ended with `peers`, and had zeros where a peer has its span and its mark.
#[repr(C)]
#[derive(Debug, FromBytes, IntoBytes)]
pub struct Clients {
    /// Until when a client may have come unseen. 0 if none ever did.
    pub unwatched_until_ns: Shared<u64>,
    /// For each of the pod's tallies: which HTTP its clients' requests have been in.
    pub requests: [Versions; TALLIES],
    /// And its first arrival since the last silence of a minute.
    pub traffic_began_ns: [Shared<u64>; TALLIES],
    /// Shared by the peers that found no room.
    pub(crate) other_returns: Returns,
    pub inner: InnerConnections,
    pub peers: [Peer; PEERS],
    pub sums: [Sum; TALLIES],
    /// When a peer last found `peers` full, and when one last found the crowd full too. 0 for never.
    pub crowded_ns: Shared<u64>,
    pub full_ns: Shared<u64>,
    /// The calls that clients have dropped at a GOAWAY.
    pub calls_dropped: Counter,
}

/// A set of HTTP's versions. If two CPUs add to it at once, the next request makes up for the loss.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Versions(Shared<u8>);

impl Versions {
    const HTTP1: u8 = 1;
    const HTTP2: u8 = 2;

    #[inline(always)]
    pub(crate) fn note(&self, received: Received) {
        let version = match received {
            Received::Request => Self::HTTP1,
            Received::Call => Self::HTTP2,
            Received::Monitoring | Received::Other => return,
        };
        self.0.set(self.0.get() | version);
    }

    pub fn is_empty(&self) -> bool {
        self.0.get() == 0
    }

    pub fn is_only_http1(&self) -> bool {
        self.0.get() == Self::HTTP1
    }
}

/// What is kept of one tally's peers together.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Sum {
    /// The first arrivals of addresses, as if they were one client's. Some balancers use a new
    /// address for nearly each request.
    pub last_newcomer_ns: Shared<u64>,
    pub newcomers: Pauses,
    /// Until when another arrival from a peer in the crowd would be no surprise.
    pub crowd_expected_ns: Shared<u64>,
}

/// The node's one table, for the peers that find their pod's own full. Only the programs read it.
#[repr(C)]
#[derive(FromBytes, IntoBytes)]
pub struct Crowd([Peer; CROWD]);

impl Default for Clients {
    fn default() -> Self {
        zerocopy::FromZeros::new_zeroed()
    }
}

/// One address, as it is counted in one tally.
#[repr(C)]
#[derive(Debug, FromBytes, IntoBytes)]
pub struct Peer {
    /// A hash of both, with the tally's number as its lowest digit. 0 for a place that is unused.
    key: Shared<u64>,
    seen_ms: Shared<u32>,
    pub(crate) has_monitored: Flag,
    /// Whether it has sent anything else.
    pub(crate) is_client: Flag,
    /// From its first arrival to its last, up to [`ONE_CALL_MS`].
    span_ms: Shared<u16>,
    /// Of its last arrival.
    pub last_ns: Shared<u64>,
    pub pauses: Pauses,
    pub(crate) returns: Returns,
}

impl Peer {
    pub fn tally(&self) -> usize {
        self.key.get() as usize % TALLIES
    }

    pub fn was_seen_once(&self) -> bool {
        self.last_ns.get() != 0 && self.span_ms.get() < ONE_CALL_MS && !self.has_monitored.get()
    }

    /// Says whether it is the peer's first arrival in a minute.
    #[inline(always)]
    pub(crate) fn note_arrival(&self, now_ns: u64) -> bool {
        let last_ns = self.last_ns.get();
        if last_ns != 0 && self.span_ms.get() < ONE_CALL_MS {
            let pause_ms = millis(now_ns).wrapping_sub(millis(last_ns)).min(ONE_CALL_MS.into());
            self.span_ms.set(self.span_ms.get() + pause_ms as u16);
        }
        self.pauses.note(&self.last_ns, now_ns);
        last_ns == 0 || now_ns >= last_ns + MEMORY_NS
    }
}

/// Where to look for a peer in one table.
struct Search<'a, const SIZE: usize> {
    table: &'a [Peer; SIZE],
    key: u64,
    stride: usize,
}

impl<'a, const SIZE: usize> Search<'a, SIZE> {
    #[inline(always)]
    fn place(&self, step: usize) -> &'a Peer {
        &self.table[((self.key >> 48) as usize + step * self.stride) % SIZE]
    }

    #[inline(always)]
    fn find(&self, now_ms: u32) -> Option<&'a Peer> {
        for step in 0..PLACES {
            let peer = self.place(step);
            if peer.key.get() == self.key {
                peer.seen_ms.set(now_ms);
                return Some(peer);
            }
        }
        None
    }

    /// Takes the place of a peer that has been gone for a minute, whose pauses are too old to count.
    /// If two CPUs claim one place at once, one arrival counts for the other's peer.
    #[inline(always)]
    fn claim(&self, now_ms: u32) -> Option<&'a Peer> {
        for step in 0..PLACES {
            let peer = self.place(step);
            if peer.key.get() == 0 || now_ms.wrapping_sub(peer.seen_ms.get()) >= millis(MEMORY_NS) {
                peer.key.set(self.key);
                peer.seen_ms.set(now_ms);
                peer.has_monitored.set(false);
                peer.is_client.set(false);
                peer.span_ms.set(0);
                peer.last_ns.set(0);
                peer.returns.drops_calls.set(false);
                return Some(peer);
            }
        }
        None
    }
}

/// Names one peer of one pod.
#[derive(Clone, Copy)]
pub(crate) struct PeerKey {
    pub netns_cookie: u64,
    pub tally: usize,
    pub hash: u64,
}

impl Clients {
    /// Finds the peer or gives it a place, and says whether that is in the crowd.
    #[inline(always)]
    pub(crate) fn peer<'a>(
        &'a self,
        crowd: Option<&'a Crowd>,
        PeerKey { netns_cookie, tally, hash }: PeerKey,
        now_ns: u64,
    ) -> Option<(&'a Peer, bool)> {
        let key = (hash | 1 << 8) / TALLIES as u64 * TALLIES as u64 + tally as u64;
        let (own, now_ms) = (Search { table: &self.peers, key, stride: 1 }, millis(now_ns));
        if let Some(peer) = own.find(now_ms) {
            return Some((peer, false));
        }
        let key = mix(key, netns_cookie) | 1;
        let stride = usize::from((key >> 32) as u16 | 1);
        let shared = crowd.map(|crowd| Search { table: &crowd.0, key, stride });
        // A peer stays in the crowd, with its pauses, though a place of the pod's own comes free.
        let mut found = None;
        if let Some(shared) = shared.as_ref().filter(|_| self.crowded_ns.get() != 0) {
            found = shared.find(now_ms);
        }
        if found.is_none() {
            if let Some(peer) = own.claim(now_ms) {
                return Some((peer, false));
            }
            if let Some(shared) = shared {
                found = shared.claim(now_ms);
            }
        }
        if found.is_some() { &self.crowded_ns } else { &self.full_ns }.set(now_ns);
        Some((found?, true))
    }
}

/// What a peer has done when it was told to leave.
#[repr(C)]
#[derive(Debug, FromBytes, IntoBytes)]
pub(crate) struct Returns {
    /// How fast it comes back with new connections.
    since_ms: Shared<u32>,
    count: Shared<u8>,
    /// It has dropped calls at a GOAWAY.
    pub drops_calls: Flag,
    padding: [Shared<u8>; 2],
}

impl Returns {
    /// Counts one more, and says whether the peer has nowhere else to go. Once that is so it stays
    /// so, until none has come for 2 s.
    #[inline(always)]
    pub fn are_too_many(&self, now_ns: u64) -> bool {
        let (now_ms, count) = (millis(now_ns), self.count.get());
        let has_lapsed = now_ms.wrapping_sub(self.since_ms.get())
            >= if count < MOST_RETURNS { 1000 } else { 2000 };
        let count = if has_lapsed { 1 } else { (count + 1).min(MOST_RETURNS) };
        if has_lapsed || count == MOST_RETURNS {
            self.since_ms.set(now_ms);
        }
        self.count.set(count);
        count == MOST_RETURNS
    }
}

/// It wraps.
#[inline(always)]
fn millis(nanos: u64) -> u32 {
    (nanos / 1_000_000) as u32
}

#[inline(always)]
pub(crate) fn hash(source: Source, &[a, b, c, d]: &Address) -> u64 {
    let half = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
    mix(mix(mix(0, half(a, b)), half(c, d)), source.pack())
}

#[inline(always)]
fn mix(state: u64, word: u64) -> u64 {
    let product = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}
