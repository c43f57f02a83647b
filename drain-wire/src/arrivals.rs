//! What has arrived at a pod that has a gate, or is terminating, by where it came from and went to.

use zerocopy::{FromBytes, IntoBytes};

use crate::shared::{Counter, Shared};

/// The first port that Linux gives to clients, by default.
pub const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// A longer silence is no pause: its client is taken to have gone.
pub const MEMORY_NS: u64 = 60_000_000_000;

/// A pause is filed under the period in which it ended. Four periods make a little over a minute.
const PERIOD_BITS: u32 = 34;
const PERIODS: usize = 4;

pub(crate) const TALLIES: usize = 16;

#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Arrivals {
    /// Until when traffic may have come unseen, or 0 if the pod was watched from its start.
    pub unwatched_until_ns: Shared<u64>,
    /// The last is for the sources that found no other free.
    pub tallies: [Tally; TALLIES],
}

impl Arrivals {
    /// The ports at which connections have arrived. One may come more than once.
    pub fn tcp_ports(&self) -> impl Iterator<Item = u16> {
        let sources = self.tallies.iter().filter_map(Tally::source);
        sources.filter(|source| !source.is_udp).map(|source| source.port)
    }

    /// The number of the source's tally. If two CPUs claim one at once, one arrival counts for the
    /// other's source.
    #[inline(always)]
    pub(crate) fn claim(&self, source: Source) -> usize {
        let ([own @ .., _], word) = (&self.tallies, source.pack());
        for (number, tally) in own.iter().enumerate() {
            let owner = tally.source.get();
            if owner == 0 {
                tally.source.set(word);
            }
            if owner == 0 || owner == word {
                return number;
            }
        }
        own.len()
    }
}

#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Tally {
    source: Shared<u64>,
    pub connections: Counter,
    pub last_connection_ns: Shared<u64>,
    /// Of a connection, a request or a datagram. Scrapes and health checks are not among them.
    pub last_ns: Shared<u64>,
    /// Connections whose client was told to close, or has acknowledged a GOAWAY.
    pub sent_close: Counter,
    /// While the pod terminates: the connections or datagrams that it refused, the requests that it
    /// cut by closing their connection, and when data last passed on one that has ended.
    pub refused: Counter,
    pub cut: Counter,
    pub last_sent_ns: Shared<u64>,
    pub pauses: Pauses,
}

impl Tally {
    /// `None` for one that is free, or shared.
    pub fn source(&self) -> Option<Source> {
        Source::unpack(self.source.get())
    }

    #[inline(always)]
    pub fn note(&self, now_ns: u64) {
        self.pauses.note(&self.last_ns, now_ns);
    }
}

/// The longest pauses between arrivals.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Pauses([Pause; PERIODS]);

#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
struct Pause {
    period: Shared<u32>,
    longest_ms: Shared<u32>,
}

impl Pauses {
    /// For an arrival after the one at `last_ns`, which it moves on. Two CPUs at once can lose a
    /// pause, but traffic that dense has none that matters.
    #[inline(always)]
    pub(crate) fn note(&self, last_ns: &Shared<u64>, now_ns: u64) {
        let before_ns = last_ns.get();
        let pause_ns = now_ns.saturating_sub(before_ns);
        if before_ns != 0 && pause_ns < MEMORY_NS {
            let (period, pause_ms) = (period_of(now_ns), (pause_ns / 1_000_000) as u32);
            let pause = &self.0[period as usize % PERIODS];
            if pause.period.get() != period || pause.longest_ms.get() < pause_ms {
                pause.period.set(period);
                pause.longest_ms.set(pause_ms);
            }
        }
        last_ns.set(now_ns);
    }

    /// Until when another arrival would be no surprise, after one at `last_ns`.
    #[inline(always)]
    pub fn expected_until_ns(&self, last_ns: u64) -> u64 {
        /// Under sparse traffic, a silence means something only when it is this many times the longest.
        const PAUSES: u64 = 3;

        last_ns + (u64::from(self.longest_ms(last_ns)) * PAUSES * 1_000_000).min(MEMORY_NS)
    }

    /// The longest that ended in about the minute before `at_ns`.
    #[inline(always)]
    pub fn longest_ms(&self, at_ns: u64) -> u32 {
        let is_recent = |pause: &&Pause| pause.period.get() + PERIODS as u32 > period_of(at_ns);
        self.0.iter().filter(is_recent).map(|pause| pause.longest_ms.get()).max().unwrap_or(0)
    }
}

#[inline(always)]
fn period_of(at_ns: u64) -> u32 {
    (at_ns >> PERIOD_BITS) as u32
}

/// Where arrivals come from and go to. It packs into one word, which one store can claim a tally with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    /// The low half of the id of the cgroup on this node that dialled, or 0.
    pub cgroup: u32,
    /// All UDP ports from [`FIRST_EPHEMERAL_PORT`] on count as that one.
    pub port: u16,
    pub is_udp: bool,
}

impl Source {
    #[inline(always)]
    pub fn tcp(cgroup: u64, port: u16) -> Self {
        Self { cgroup: cgroup as u32, port, is_udp: false }
    }

    #[inline(always)]
    pub fn udp(port: u16) -> Self {
        Self { cgroup: 0, port: port.min(FIRST_EPHEMERAL_PORT), is_udp: true }
    }

    #[inline(always)]
    pub fn pack(self) -> u64 {
        u64::from(self.cgroup) << 32 | u64::from(self.is_udp) << 16 | u64::from(self.port)
    }

    #[inline(always)]
    pub fn unpack(word: u64) -> Option<Self> {
        let (cgroup, port, is_udp) = ((word >> 32) as u32, word as u16, word >> 16 & 1 != 0);
        (word != 0).then_some(Self { cgroup, port, is_udp })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pauses_within_the_last_minute_count() {
        const SECOND: u64 = 1_000_000_000;

        let longest = |arrivals: &[u64], now: u64| {
            let tally = Tally::default();
            arrivals.iter().for_each(|second| tally.note(second * SECOND));
            tally.pauses.longest_ms(now * SECOND)
        };
        assert_eq!(longest(&[10], 11), 0);
        assert_eq!(longest(&[100, 103, 104, 105], 106), 3000);
        assert_eq!(longest(&[100, 103, 104, 105], 150), 3000);
        assert_eq!(longest(&[100, 103, 104, 105], 180), 0);
        assert_eq!(longest(&[100, 170, 171], 172), 1000);
    }
}
