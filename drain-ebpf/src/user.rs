//! What a loader needs.

use crate::{
    ArrivalKind, Arrivals, Counts, CutSecond, Dial, Event, Faults, Flow, Layout, Origin, Stopwatch,
    Tail, Watch,
};

#[cfg(target_endian = "big")]
compile_error!("the committed eBPF objects are little-endian");

/// The product's programs.
pub static OBJECT: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/object/drain.o"));

/// Programs for tests and benchmarks.
pub static INSTRUMENTS: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/object/instruments.o"));

macro_rules! plain_data {
    ($($name:ty),*) => {$(
        // SAFETY: the type is `repr(C)`, has no padding and holds only integers.
        unsafe impl aya::Pod for $name {}
    )*};
}

plain_data!(
    ArrivalKind,
    Arrivals,
    Counts,
    CutSecond,
    Dial,
    Faults,
    Flow,
    Layout,
    Origin,
    Stopwatch,
    Tail,
    Watch
);

impl Event {
    /// Reads an entry of the ring buffer.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        // SAFETY: the length is right, and any bytes make a valid `Event`.
        (bytes.len() == size_of::<Self>())
            .then(|| unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() })
    }
}
