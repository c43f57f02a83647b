//! What each address has sent to each port of a gated pod, so that a busy client hides no sparse one.

use zerocopy::{FromBytes, IntoBytes};

use crate::{
    Address,
    arrivals::{MEMORY_NS, Pauses, Source, TALLIES},
    inner::InnerConnections,
    shared::{Flag, Shared},
};

const PEERS: usize = 128;

/// A peer is in one of this many places, from the one that its hash gives on.
const PLACES: usize = 16;

/// The new connections that a peer can be told to close in a second, before it is left alone.
const MOST_RETURNS: u8 = 64;

#[repr(C)]
#[derive(Debug, FromBytes, IntoBytes)]
pub struct Clients {
    /// Until when a client may have come unseen, or found no room. 0 if none ever did.
    pub unwatched_until_ns: Shared<u64>,
    /// For each of the pod's tallies: whether it has counted a client's HTTP request.
    pub has_had_requests: [Flag; TALLIES],
    /// And its first arrival since the last silence of a minute.
    pub traffic_began_ns: [Shared<u64>; TALLIES],
    /// Shared by the peers that found no room.
    pub(crate) other_returns: Returns,
    pub inner: InnerConnections,
    pub peers: [Peer; PEERS],
}

impl Default for Clients {
    fn default() -> Self {
        let (unwatched_until_ns, has_had_requests, traffic_began_ns, other_returns) =
            Default::default();
        let peers = core::array::from_fn(|_| Peer::default());
        let inner = InnerConnections::default();
        Self { unwatched_until_ns, has_had_requests, traffic_began_ns, other_returns, inner, peers }
    }
}

/// One address, as it is counted in one tally.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Peer {
    /// A hash of both, with the tally's number as its lowest digit. 0 for a place that is unused.
    key: Shared<u64>,
    seen_ms: Shared<u32>,
    pub(crate) has_monitored: Flag,
    /// Whether it has sent anything else.
    pub(crate) is_client: Flag,
    /// The calls that it has dropped at a GOAWAY.
    pub calls_dropped: Shared<u16>,
    /// Of its last arrival.
    pub last_ns: Shared<u64>,
    pub pauses: Pauses,
    pub(crate) returns: Returns,
}

impl Peer {
    pub fn tally(&self) -> usize {
        self.key.get() as usize % TALLIES
    }
}

impl Clients {
    /// Finds the peer, or gives it the place of one that has been gone for a minute.
    ///
    /// If two CPUs claim one place at once, one arrival counts for the other's peer.
    #[inline(always)]
    pub(crate) fn peer(
        &self,
        tally: usize,
        source: Source,
        address: &Address,
        now_ns: u64,
    ) -> Option<&Peer> {
        let hash = hash(source, address);
        let key = (hash | 1 << 8) / TALLIES as u64 * TALLIES as u64 + tally as u64;
        let (home, now_ms) = ((hash >> 48) as usize, millis(now_ns));
        for place in home..home + PLACES {
            let peer = &self.peers[place % PEERS];
            if peer.key.get() == key {
                peer.seen_ms.set(now_ms);
                return Some(peer);
            }
        }
        for place in home..home + PLACES {
            let peer = &self.peers[place % PEERS];
            if peer.key.get() == 0 || now_ms.wrapping_sub(peer.seen_ms.get()) >= millis(MEMORY_NS) {
                // Its pauses are too old to count, and its last arrival too old to begin one.
                peer.key.set(key);
                peer.seen_ms.set(now_ms);
                peer.has_monitored.set(false);
                peer.is_client.set(false);
                peer.calls_dropped.set(0);
                return Some(peer);
            }
        }
        self.unwatched_until_ns.set(now_ns);
        None
    }
}

/// How fast a peer comes back with new connections, while it is being told to close them.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub(crate) struct Returns {
    since_ms: Shared<u32>,
    count: Shared<u8>,
    padding: [Shared<u8>; 3],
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
fn hash(source: Source, &[a, b, c, d]: &Address) -> u64 {
    let mix = |state: u64, word: u64| {
        let product = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product ^ product >> 32
    };
    let half = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
    mix(mix(mix(0, half(a, b)), half(c, d)), source.pack())
}
