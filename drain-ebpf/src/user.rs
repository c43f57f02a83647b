//! What a loader needs.

use crate::{
    Arrivals, Call, Counts, CutSecond, Dial, Event, Faults, Flow, Layout, Notes, Origin, PodPort,
    Stopwatch, Tail, Tuple, Watch,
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
    Arrivals, Call, Counts, CutSecond, Dial, Event, Faults, Flow, Layout, Notes, Origin, PodPort,
    Stopwatch, Tail, Tuple, Watch
);

impl Event {
    /// Reads an entry of the ring buffer.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        read(bytes)
    }
}

impl Notes {
    /// Reads a socket's storage, as sock_diag gives it.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        read(bytes)
    }
}

fn read<T: aya::Pod>(bytes: &[u8]) -> Option<T> {
    // SAFETY: the length is right, and any bytes make a valid `T`.
    (bytes.len() == size_of::<T>()).then(|| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}
