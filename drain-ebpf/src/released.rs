//! The types that version 0.2.0 had here. Each is a plain copy of its successor in `drain-wire`,
//! byte for byte, and leaves the work to that. The product uses none of them.

use drain_wire::{
    arrivals,
    http1::{Http1State, Patch, Stage},
    payload::{self, WINDOW, Window},
};
use zerocopy::{FromBytes, IntoBytes, transmute};

/// See [`drain_wire::arrivals::Arrivals`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes)]
pub struct Arrivals {
    pub unwatched_until_ns: u64,
    pub tallies: [Tally; 15],
    pub others: Tally,
}

/// See [`drain_wire::arrivals::Tally`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes)]
pub struct Tally {
    pub source: u64,
    pub connections: u64,
    pub last_connection_ns: u64,
    pub last_ns: u64,
    pub told: u64,
    pub refused: u64,
    pub cut: u64,
    pub last_sent_ns: u64,
    pauses: [u64; 4],
}

/// See [`Http1State`].
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
pub struct Notes {
    pub requests: Reader,
    pub responses: Reader,
    pub netns_cookie: u64,
    pub source: u64,
    heads: u64,
    pub asked: u32,
    pub answered: u32,
    candidate: Patch,
    pub rewritten: Patch,
    of_response: [u8; 6],
    pub is_http: u8,
    of_head: [u8; 3],
    pub lacks_line: u8,
    pub was_told: u8,
    rest: [u8; 4],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
pub struct Reader {
    line: [u64; 10],
    pub first: u32,
    pub next: u32,
    pub lock: u32,
    rest: u32,
}

macro_rules! successors {
    ($($old:ty => $new:ty),*) => {$(
        impl $old {
            fn as_successor<T>(&mut self, work: impl FnOnce(&$new) -> T) -> T {
                let successor: $new = transmute!(*self);
                let result = work(&successor);
                *self = transmute!(successor);
                result
            }
        }
    )*};
}

successors!(Tally => arrivals::Tally, Notes => Http1State);

impl Tally {
    pub fn note(&mut self, now_ns: u64) {
        self.as_successor(|tally| tally.note(now_ns));
    }

    pub fn longest_pause_ms(&self, now_ns: u64) -> u32 {
        { *self }.as_successor(|tally| tally.pauses.longest_ms(now_ns))
    }
}

impl Notes {
    pub const UNKNOWN: Self = transmute!([0_u8; size_of::<Notes>()]);

    pub fn begin(&mut self, first_received: u32, first_sent: u32) {
        self.as_successor(|state| state.begin(first_received, first_sent));
    }

    pub fn read_request(&mut self, payload: &impl Payload) -> bool {
        self.as_successor(|state| state.read_request(&Adapter(payload), || None))
    }

    pub fn begin_segment(&mut self, seq: u32, ack: u32) -> bool {
        self.as_successor(|state| state.begin_segment(seq, ack))
    }

    pub fn read_response(&mut self, payload: &impl Payload) -> bool {
        self.as_successor(|state| state.read_response(&Adapter(payload)))
    }

    pub fn line_to_rewrite(&self, ack: u32) -> Option<Patch> {
        { *self }.as_successor(|state| state.line_to_rewrite(ack))
    }

    pub fn stage(&self, bytes_received: u64, bytes_acked: u64) -> Option<Stage> {
        { *self }.as_successor(|state| state.stage(bytes_received, bytes_acked))
    }

    pub fn is_cut_at(&self, written: u32) -> bool {
        { *self }.as_successor(|state| state.is_cut_at(written))
    }

    pub fn give_up(&mut self) -> bool {
        self.as_successor(Http1State::give_up)
    }
}

/// See [`drain_wire::payload::Payload`].
pub trait Payload {
    fn seq(&self) -> u32;

    fn length(&self) -> u32;

    fn copy(&self, offset: u32, length: u32, window: &mut [u8; WINDOW as usize], at: u32) -> bool;
}

struct Adapter<'a, P>(&'a P);

impl<P: Payload> payload::Payload for Adapter<'_, P> {
    fn seq(&self) -> u32 {
        self.0.seq()
    }

    fn length(&self) -> u32 {
        self.0.length()
    }

    fn copy(&self, offset: u32, length: u32, window: &Window, at: u32) -> bool {
        let mut bytes = [0; WINDOW as usize];
        self.0.copy(offset, length, &mut bytes, at)
            && payload::Slice { seq: 0, bytes: &bytes }.copy(at, length, window, at)
    }
}
