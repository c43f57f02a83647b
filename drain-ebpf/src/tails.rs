//! What closed sockets had sent, so that DEL can spare a peer that is still reading.
//!
//! The kernel does not say when such a socket goes, and one that is forgotten too soon gets its peer
//! a reset. So nothing is evicted: sockets that need the same slot share it, and all are spared.

use zerocopy::{FromBytes, IntoBytes};

/// A socket that has sent less is not noted. Its peer is given a second for each such amount.
pub const LARGE_TAIL: u64 = 16 << 10;

/// A socket's slot is the remainder of its cookie by this.
pub const TAIL_SLOTS: usize = 16384;

/// A closed socket stays in FIN_WAIT2 for 60 s.
const LONGEST_SECONDS: u64 = 70;

/// A socket as it entered FIN_WAIT2.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes)]
pub struct Tail {
    pub bytes_acked: u64,
    pub closed_ns: u64,
    /// How long before that it last sent data. 0 on a kernel without BTF.
    pub idle_jiffies: u64,
}

/// The value of `drain_tails`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes)]
pub struct TailSlot {
    socket: u64,
    tail: Tail,
}

impl TailSlot {
    /// In place of a cookie: the tail is at least as large and as late as that of each socket.
    const SHARED: u64 = u64::MAX;

    #[inline(always)]
    pub fn index(socket: u64) -> u32 {
        (socket % TAIL_SLOTS as u64) as u32
    }

    #[inline(always)]
    pub fn with(self, socket: u64, tail: Tail) -> Self {
        let seconds = (self.tail.bytes_acked / LARGE_TAIL).min(LONGEST_SECONDS);
        if tail.closed_ns >= self.tail.closed_ns + seconds * 1_000_000_000 {
            return Self { socket, tail };
        }
        let tail = Tail {
            bytes_acked: tail.bytes_acked.max(self.tail.bytes_acked),
            closed_ns: tail.closed_ns.max(self.tail.closed_ns),
            idle_jiffies: 0,
        };
        Self { socket: Self::SHARED, tail }
    }

    pub fn tail_of(self, socket: u64) -> Option<Tail> {
        [socket, Self::SHARED].contains(&self.socket).then_some(self.tail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_is_forgotten_only_once_its_peer_has_had_its_time() {
        let tail = |amounts, second: u64| Tail {
            bytes_acked: amounts * LARGE_TAIL,
            closed_ns: second * 1_000_000_000,
            idle_jiffies: 0,
        };
        let first = TailSlot::default().with(1, tail(10, 100));
        assert_eq!([first.tail_of(1), first.tail_of(2)], [Some(tail(10, 100)), None]);
        assert_eq!(first.with(2, tail(1, 109)).tail_of(1), Some(tail(10, 109)));
        let later = first.with(2, tail(1, 110));
        assert_eq!([later.tail_of(1), later.tail_of(2)], [None, Some(tail(1, 110))]);
    }
}
