//! What has arrived at a pod that has a gate, or is terminating: connections, HTTP/1 requests and datagrams.

/// The first port that Linux gives to clients, by default.
pub const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// A pause is filed under the period in which it ended. Four periods make a little over a minute.
const PERIOD_BITS: u32 = 34;
const PERIODS: usize = 4;
const MINUTE_NS: u64 = 60_000_000_000;

/// The value of `drain_arrivals`, keyed by netns cookie. The agent makes it, and eBPF changes it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrivals {
    /// Until when traffic may have come unseen, or 0 if the pod was watched from its start.
    pub unwatched_until_ns: u64,
    pub tallies: [Tally; 15],
    /// For the sources that found no tally free.
    pub others: Tally,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// A [`Source`], or 0 while the tally is free.
    pub source: u64,
    pub connections: u64,
    pub last_connection_ns: u64,
    pub last_ns: u64,
    /// Connections whose client was told to close.
    pub told: u64,
    /// While the pod terminates: those of `connections` that found no listener, the connections
    /// that it closed on a request, and when it last sent data on one that has ended.
    pub refused: u64,
    pub cut: u64,
    pub last_sent_ns: u64,
    pauses: [Pause; PERIODS],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
struct Pause {
    period: u32,
    longest_ms: u32,
}

impl Tally {
    /// Two CPUs at once can lose a pause. Traffic that dense has none that matters.
    #[inline(always)]
    pub fn note(&mut self, now_ns: u64) {
        let pause_ns = now_ns.saturating_sub(self.last_ns);
        if self.last_ns != 0 && pause_ns < MINUTE_NS {
            let (period, longest_ms) =
                ((now_ns >> PERIOD_BITS) as u32, (pause_ns / 1_000_000) as u32);
            let pause = &mut self.pauses[period as usize % PERIODS];
            if pause.period != period || pause.longest_ms < longest_ms {
                *pause = Pause { period, longest_ms };
            }
        }
        self.last_ns = now_ns;
    }

    /// The longest pause between two arrivals, in about the last minute.
    pub fn longest_pause_ms(&self, now_ns: u64) -> u32 {
        let now = (now_ns >> PERIOD_BITS) as u32;
        let recent = self.pauses.iter().filter(|pause| pause.period + PERIODS as u32 > now);
        recent.map(|pause| pause.longest_ms).max().unwrap_or(0)
    }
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
            let mut tally = Tally::default();
            arrivals.iter().for_each(|second| tally.note(second * SECOND));
            tally.longest_pause_ms(now * SECOND)
        };
        assert_eq!(longest(&[10], 11), 0);
        assert_eq!(longest(&[100, 103, 104, 105], 106), 3000);
        assert_eq!(longest(&[100, 103, 104, 105], 150), 3000);
        assert_eq!(longest(&[100, 103, 104, 105], 180), 0);
        assert_eq!(longest(&[100, 170, 171], 172), 1000);
    }
}
