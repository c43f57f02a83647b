//! The streams that a client has open on one connection.
//!
//! Each takes 16 bits, so that a connection costs under 1 KiB. A slot has only the low bits of its
//! stream's number, the *tag*. A long call can still be open when a new one gets the same tag, and is
//! then marked as old, so that the two are told apart.

use zerocopy::{FromBytes, IntoBytes};

use super::v1::StreamsV1;
use crate::shared::{Flag, Shared, opaque};

/// With more open at once, the connection's streams are not known from then on.
pub const MOST_STREAMS: u32 = 128;
const WORDS: u32 = MOST_STREAMS / 2;

/// Streams are numbered in a row, so the slot next to one that is taken is often taken too. This
/// step is odd, and so reaches them all.
const STRIDE: u32 = 37;

// The bits of a slot. A client's streams are odd, so only a free slot has the tag 0.
const TAG: u32 = 0x3fff;
const ANSWERED: u32 = 0x4000;
const OLD: u32 = 0x8000;

#[repr(C)]
#[derive(Debug, FromBytes, IntoBytes)]
pub struct Streams {
    /// Two slots each, because the BPF target can swap no fewer than 32 bits. Both directions write them.
    words: [Shared<u32>; WORDS as usize],
    /// The client's newest stream.
    newest: Shared<u32>,
    /// One more than the last stream that the server's own GOAWAY names, or 0.
    refused_from: Shared<u32>,
    /// The most steps that any stream has taken to its slot.
    farthest: Shared<u8>,
    is_lost: Flag,
    padding: [Shared<u8>; 2],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OpenStreams {
    pub count: u32,
    /// The oldest whose response has not begun. One that is marked as old is given as 1.
    pub oldest_asking: Option<u32>,
    pub youngest: Option<u32>,
}

impl Default for Streams {
    fn default() -> Self {
        let (newest, refused_from, farthest, is_lost, padding) = Default::default();
        let words = core::array::from_fn(|_| Shared::default());
        Self { words, newest, refused_from, farthest, is_lost, padding }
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
        let tag = stream & TAG;
        if let Some(older) = self.find(tag) {
            self.change(older, tag, OLD | ANSWERED | TAG, OLD);
            // Two old ones with one tag could not be told apart.
            if self.count_of(tag | OLD) > 1 {
                self.give_up();
            }
        }
        let free = (0..MOST_STREAMS).find(|&steps| self.slot(probe(tag, steps)) == 0);
        let Some(steps) = free.filter(|_| stream % 2 == 1) else { return self.give_up() };
        self.farthest.set(self.farthest.get().max(steps as u8));
        self.change(probe(tag, steps), 0, 0, tag);
    }

    /// For the server's HEADERS, and for whatever ends the stream.
    #[inline(always)]
    pub fn answer(&self, stream: u32, has_ended: bool) {
        let Some(age) = self.newest().checked_sub(stream).filter(|_| stream % 2 == 1) else {
            return;
        };
        let (tag, is_old) = (stream & TAG, age > TAG);
        let (kept, added) = if has_ended { (0, 0) } else { (OLD | TAG, ANSWERED) };
        match self.find(if is_old { tag | OLD } else { tag }) {
            Some(index) => self.change(index, tag, kept, added),
            // A client that skips numbers can leave an old stream unmarked.
            None if is_old && self.count_of(tag) > 0 => self.give_up(),
            None => {}
        }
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
        let served = self.served();
        self.sum(|slot| served.count(slot))
    }

    pub fn summary(&self) -> OpenStreams {
        let (served, slots) = (self.served(), (0..MOST_STREAMS).map(|index| self.slot(index)));
        let open = slots.filter(|&slot| served.count(slot) > 0);
        let asking = open.clone().filter(|slot| slot & ANSWERED == 0);
        let number = |slot| served.newest.saturating_sub(served.age(slot)).max(1);
        OpenStreams {
            count: self.count(),
            oldest_asking: asking.map(number).min(),
            youngest: open.map(number).max(),
        }
    }

    /// Each stream keeps its slot, as version 1 probed in the same way.
    #[inline(always)]
    pub fn take_over(&self, old: &StreamsV1) {
        let newest = old.newest.get();
        let slot = |index: u32| {
            let [stream, response] = old.slots[index as usize].each_ref().map(Shared::get);
            let has_begun = is_below(response >> 1 ^ stream, 1);
            let is_open = stream & !(has_begun & response) & 1;
            let marks = (has_begun * ANSWERED) | (is_below(TAG, newest.wrapping_sub(stream)) * OLD);
            is_open * (marks | stream & TAG)
        };
        for (index, word) in (0..).zip(&self.words) {
            word.set(slot(index) | slot(index + WORDS) << 16);
        }
        self.newest.set(newest);
        self.refused_from.set(old.refused_from.get());
        self.farthest.set(old.farthest.get() as u8);
        self.is_lost.set(old.is_lost.get());
    }

    #[inline(always)]
    fn served(&self) -> Served {
        let (newest, last) = (self.newest(), self.refused_from.get().wrapping_sub(1));
        Served { newest, least_age: newest.wrapping_sub(last) * is_below(last, newest) }
    }

    /// The slot with this tag and this mark of age.
    #[inline(always)]
    fn find(&self, key: u32) -> Option<u32> {
        for steps in 0..MOST_STREAMS {
            let index = probe(key, steps);
            if self.slot(index) & !ANSWERED == key {
                return Some(index);
            }
            if steps >= self.farthest.get().into() {
                break;
            }
        }
        None
    }

    #[inline(always)]
    fn count_of(&self, key: u32) -> u32 {
        self.sum(|slot| is_below(slot & !ANSWERED ^ key, 1))
    }

    /// `each` must have no branch, or the verifier would follow every way through all the slots.
    #[inline(always)]
    fn sum(&self, each: impl Fn(u32) -> u32) -> u32 {
        self.words.iter().map(Shared::get).map(|word| each(word & 0xffff) + each(word >> 16)).sum()
    }

    #[inline(always)]
    fn slot(&self, index: u32) -> u32 {
        self.words[(index % WORDS) as usize].get() >> (index / WORDS * 16) & 0xffff
    }

    /// Keeps some of a slot's bits and adds others, unless the other direction has freed it.
    #[inline(always)]
    fn change(&self, index: u32, tag: u32, kept: u32, added: u32) {
        const TRIES: u32 = 3;

        let (word, shift) = (&self.words[(index % WORDS) as usize], index / WORDS * 16);
        let cleared = (!kept & 0xffff) << shift;
        for _ in 0..TRIES {
            let old = word.get();
            if old >> shift & TAG != tag || word.replace(old, old & !cleared | added << shift) {
                return;
            }
        }
        self.give_up();
    }
}

/// Tells the streams that the server will serve from those that its GOAWAY has refused.
struct Served {
    newest: u32,
    least_age: u32,
}

impl Served {
    /// By how much the slot's stream is behind the newest. An old one is behind all others.
    #[inline(always)]
    fn age(&self, slot: u32) -> u32 {
        self.newest.wrapping_sub(slot) & TAG | (slot & OLD) << 16
    }

    /// 1 if the slot has such a stream, and otherwise 0.
    #[inline(always)]
    fn count(&self, slot: u32) -> u32 {
        slot & !is_below(self.age(slot), self.least_age) & 1
    }
}

/// The slot that a stream tries after so many others.
#[inline(always)]
fn probe(tag: u32, steps: u32) -> u32 {
    (tag / 2 + steps * STRIDE) % MOST_STREAMS
}

/// 1 or 0, with no branch.
#[inline(always)]
fn is_below(one: u32, other: u32) -> u32 {
    (opaque(u64::from(one).wrapping_sub(other.into())) >> 63) as u32
}
