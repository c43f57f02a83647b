//! What a loader needs.

use drain_wire::{
    arrivals,
    clients::Clients,
    endings::Endings,
    http1::{Http1State, ScrapePath},
    http2::Http2State,
};

use crate::{
    Arrivals, Call, Counts, CutSecond, Dial, Event, Faults, Flow, Layout, Notes, Origin, PodPort,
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
        // SAFETY: the type is `repr(C)`, has no padding and holds only integers.
        unsafe impl aya::Pod for $name {}
    )*};
}

plain_data!(
    Arrivals, Call, Counts, CutSecond, Dial, Event, Faults, Flow, Layout, Notes, Origin, PodPort,
    Stopwatch, Tail, TailSlot, Tuple, Watch
);

impl Event {
    /// Reads an entry of the ring buffer.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        // SAFETY: it is plain data.
        unsafe { read(bytes) }
    }
}

impl Notes {
    /// Reads a socket's storage, as sock_diag gives it.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        // SAFETY: it is plain data.
        unsafe { read(bytes) }
    }
}

/// A map value from `drain-wire`. That knows nothing of aya, which therefore sees only the bytes.
///
/// # Safety
///
/// The type must be `repr(C)`, have no padding and hold only integers.
pub unsafe trait WireValue: Sized {
    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        // SAFETY: the trait's promise.
        unsafe { read(bytes) }
    }

    /// The `&mut` shows that nothing changes the cells meanwhile.
    fn as_bytes(&mut self) -> &[u8] {
        // SAFETY: the trait's promise.
        unsafe { core::slice::from_raw_parts(core::ptr::from_mut(self).cast(), size_of::<Self>()) }
    }
}

// SAFETY: `drain-wire` promises this of each type that goes into a map.
unsafe impl WireValue for arrivals::Arrivals {}
// SAFETY: as above.
unsafe impl WireValue for Clients {}
// SAFETY: as above.
unsafe impl WireValue for Endings {}
// SAFETY: as above.
unsafe impl WireValue for Http1State {}
// SAFETY: as above.
unsafe impl WireValue for Http2State {}
// SAFETY: as above.
unsafe impl WireValue for ScrapePath {}

/// # Safety
///
/// Any bytes must make a valid `T`.
unsafe fn read<T>(bytes: &[u8]) -> Option<T> {
    // SAFETY: the length is right, and the rest is the caller's promise.
    (bytes.len() == size_of::<T>()).then(|| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}
