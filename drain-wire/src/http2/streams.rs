//! The streams that a client has open on one connection.
//!
//! The two directions may be read on two CPUs at once, so each cell has only one of them as its writer.

use zerocopy::{FromBytes, IntoBytes};

use crate::shared::{Flag, Shared, opaque};

/// With more open at once, the connection's streams are not known from then on.
pub const MOST_STREAMS: u32 = 128;

/// Streams are numbered in a row, so the slot next to one that is taken is often taken too. This
/// step is odd, and so reaches them all.
const STRIDE: u32 = 37;

#[repr(C)]
#[derive(Debug, FromBytes, IntoBytes)]
pub struct Streams {
    slots: [Slot; MOST_STREAMS as usize],
    /// The client's: its newest stream, and the most steps that any has taken to its slot.
    newest: Shared<u32>,
    farthest: Shared<u32>,
    /// The server's: one more than the last stream that its own GOAWAY names, or 0.
    refused_from: Shared<u32>,
    /// Either may set this.
    is_lost: Flag,
    padding: [Shared<u8>; 3],
}

#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
struct Slot {
    /// The client's: the stream, or 0 once it has reset that.
    stream: Shared<u32>,
    /// The server's: twice the stream whose response has begun, and one more once that has ended.
    response: Shared<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OpenStreams {
    pub count: u32,
    /// The oldest whose response has not begun.
    pub oldest_asking: Option<u32>,
}

impl Default for Streams {
    fn default() -> Self {
        let (newest, farthest, refused_from, is_lost, padding) = Default::default();
        let slots = core::array::from_fn(|_| Slot::default());
        Self { slots, newest, farthest, refused_from, is_lost, padding }
    }
}

impl Streams {
    /// For the client's HEADERS. Those of a stream that it has opened before are trailers.
    #[inline(always)]
    pub fn open(&self, stream: u32) {
        if stream <= self.newest() {
            return;
        }
        self.newest.set(stream);
        for steps in 0..MOST_STREAMS {
            let slot = self.slot(stream, steps);
            if slot.open_stream().is_none() {
                self.farthest.set(steps.max(self.farthest.get()));
                return slot.stream.set(stream);
            }
        }
        self.give_up();
    }

    /// For the client's RST_STREAM.
    #[inline(always)]
    pub fn cancel(&self, stream: u32) {
        self.find(stream).inspect(|slot| slot.stream.set(0));
    }

    /// For the server's HEADERS, and for its last frame on the stream.
    #[inline(always)]
    pub fn answer(&self, stream: u32, has_ended: bool) {
        let open = self.find(stream).filter(|slot| slot.open_stream().is_some());
        open.inspect(|slot| slot.response.set(stream << 1 | u32::from(has_ended)));
    }

    /// For the server's own GOAWAY. The client repeats later streams elsewhere.
    #[inline(always)]
    pub fn refuse_after(&self, stream: u32) {
        self.refused_from.set(stream + 1);
    }

    #[inline(always)]
    pub fn give_up(&self) {
        self.is_lost.set(true);
    }

    #[inline(always)]
    pub fn is_lost(&self) -> bool {
        self.is_lost.get()
    }

    #[inline(always)]
    pub fn newest(&self) -> u32 {
        self.newest.get()
    }

    #[inline(always)]
    pub fn has_refusals(&self) -> bool {
        self.refused_from.get() != 0
    }

    #[inline(always)]
    pub fn count(&self) -> u32 {
        let last = self.last_served();
        self.slots.iter().map(|slot| slot.count_up_to(last)).sum()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    pub fn summary(&self) -> OpenStreams {
        let served = self.slots.iter().filter(|slot| slot.count_up_to(self.last_served()) > 0);
        let asking = served.filter(|slot| slot.response.get() >> 1 != slot.stream.get());
        OpenStreams {
            count: self.count(),
            oldest_asking: asking.map(|slot| slot.stream.get()).min(),
        }
    }

    #[inline(always)]
    fn last_served(&self) -> u32 {
        self.refused_from.get().wrapping_sub(1)
    }

    #[inline(always)]
    fn find(&self, stream: u32) -> Option<&Slot> {
        for steps in 0..MOST_STREAMS {
            let slot = self.slot(stream, steps);
            if slot.stream.get() == stream {
                return Some(slot);
            }
            if steps >= self.farthest.get() {
                break;
            }
        }
        None
    }

    #[inline(always)]
    fn slot(&self, stream: u32, steps: u32) -> &Slot {
        &self.slots[((stream / 2 + steps * STRIDE) % MOST_STREAMS) as usize]
    }
}

impl Slot {
    #[inline(always)]
    fn open_stream(&self) -> Option<u32> {
        let stream = self.stream.get();
        (stream != 0 && self.response.get() != stream << 1 | 1).then_some(stream)
    }

    /// 1 if it has an open stream that is not after `last`, and otherwise 0. It has no branch, as
    /// the verifier would follow each way through all the slots.
    #[inline(always)]
    fn count_up_to(&self, last: u32) -> u32 {
        let is_below =
            |one: u32, other: u32| opaque(u64::from(one).wrapping_sub(other.into())) >> 63;
        let stream = self.stream.get();
        let is_open = is_below(0, self.response.get() ^ (stream << 1 | 1));
        (is_open & is_below(stream.wrapping_sub(1), last)) as u32
    }
}
