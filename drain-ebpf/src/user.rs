//! What a loader needs.

use zerocopy::{FromBytes, IntoBytes};

use crate::{
    Allowance, Counts, CutSecond, Dial, Event, Faults, Flow, Layout, Origin, PendingCall, PodPort,
    Stopwatch, Tail, TailSlot, Tuple, Watch,
};

#[cfg(target_endian = "big")]
compile_error!("the committed eBPF objects are little-endian");

/// The product's programs.
pub static OBJECT: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/object/drain.o"));

/// The programs that insert a GOAWAY. They are loaded anew for each pod that needs them.
pub static SHIFTER: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/object/shifter.o"));

/// Programs for tests and benchmarks.
pub static INSTRUMENTS: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/object/instruments.o"));

macro_rules! plain_data {
    ($($name:ty),*) => {$(
        // SAFETY: the bounds show that it has no padding, and that any bytes make one.
        unsafe impl aya::Pod for $name where Self: FromBytes + IntoBytes {}
    )*};
}

plain_data!(
    Allowance,
    PendingCall,
    Counts,
    CutSecond,
    Dial,
    Event,
    Faults,
    Flow,
    Layout,
    Origin,
    PodPort,
    Stopwatch,
    Tail,
    TailSlot,
    Tuple,
    Watch
);

impl Event {
    /// Reads an entry of the ring buffer.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes).ok()
    }
}
