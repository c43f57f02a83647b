//! The maps. `drain_ebpf::PINNED_MAPS` has the version of each.

#![allow(non_upper_case_globals)]

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::{
    EbpfContext,
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{Array, HashMap, LruHashMap, RingBuf, SkStorage},
    macros::btf_map,
};
use drain_ebpf::{
    Address, Allowance, Counts, CutSecond, Dial, Event, Faults, Flow, Layout, MAX_SANDBOXES,
    Origin, PendingCall, PodPort, Ports, TAIL_SLOTS, TailSlot, Tuple, Watch,
};
use drain_wire::{
    arrivals::Arrivals,
    clients::{Clients, Crowd},
    endings::Endings,
    heard::Heard,
    http1::{Http1State, ScrapePath},
    http2::{Http2State, Http2StateV1},
};

const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

/// Not LRU: an eviction would leave a count that nothing brings down. The loader sets the size.
#[btf_map]
pub static drain_flows: HashMap<u64, Flow, 1, ON_DEMAND> = HashMap::new();

/// A netns is counted while it has an entry here.
#[btf_map]
pub static drain_counts: HashMap<u64, Counts, MAX_SANDBOXES, ON_DEMAND> = HashMap::new();

#[btf_map]
pub static drain_watches: HashMap<u64, Watch, MAX_SANDBOXES, ON_DEMAND> = HashMap::new();

/// The netns cookie for each address of a sandbox that has a gate.
#[btf_map]
pub static drain_gated: HashMap<Address, u64, { 2 * MAX_SANDBOXES }, ON_DEMAND> = HashMap::new();

#[btf_map]
pub static drain_origins: LruHashMap<Dial, Origin, 8192> = LruHashMap::new();

#[btf_map]
pub static drain_arrivals: HashMap<u64, Arrivals, MAX_SANDBOXES, ON_DEMAND> = HashMap::new();

#[btf_map]
pub static drain_clients: HashMap<u64, Clients, MAX_SANDBOXES, ON_DEMAND> = HashMap::new();

#[btf_map]
pub static drain_crowd: Array<Crowd, 1> = Array::new();

#[btf_map]
pub static drain_endings: HashMap<u64, Endings, MAX_SANDBOXES, ON_DEMAND> = HashMap::new();

/// Only for the sockets of a terminating pod.
#[btf_map]
pub static drain_heard: SkStorage<Heard> = SkStorage::new();

#[btf_map]
pub static drain_scrape_paths: HashMap<u64, ScrapePath, MAX_SANDBOXES, ON_DEMAND> = HashMap::new();

/// The kernel frees a socket's state with it.
#[btf_map]
pub static drain_connections: SkStorage<Http1State> = SkStorage::new();

/// The state of connections whose first request came before they had a socket.
#[btf_map]
pub static drain_early: LruHashMap<Tuple, Http1State, 1024> = LruHashMap::new();

/// The state of HTTP/2. Only a connection that may be HTTP/2 has a value.
#[btf_map]
pub static drain_http2: SkStorage<Http2State> = SkStorage::new();

#[btf_map]
pub static drain_http2_early: LruHashMap<Tuple, Http2State, 512> = LruHashMap::new();

/// See `drain_ebpf::HTTP2_V1`.
#[btf_map]
pub static drain_http2_old: SkStorage<Http2StateV1> = SkStorage::new();

#[btf_map]
pub static drain_closing: LruHashMap<PodPort, u64, MAX_SANDBOXES> = LruHashMap::new();

/// For how many nanoseconds a netns's hooks are kept waiting when no agent answers them.
#[btf_map]
pub static drain_fallback_sleeps: HashMap<u64, u64, MAX_SANDBOXES, ON_DEMAND> = HashMap::new();

/// The calls that the node itself has dialled, as kubelet does. Not LRU, so that none is evicted.
#[btf_map]
pub static drain_node_calls: HashMap<Tuple, PendingCall, MAX_SANDBOXES, ON_DEMAND> = HashMap::new();

/// All other calls. A flood of them evicts only its like.
#[btf_map]
pub static drain_calls: LruHashMap<Tuple, PendingCall, MAX_SANDBOXES> = LruHashMap::new();

/// Only the last few seconds are ever read, so the oldest entries can make room.
#[btf_map]
pub static drain_cuts: LruHashMap<CutSecond, u64, MAX_SANDBOXES> = LruHashMap::new();

#[btf_map]
pub static drain_tails: Array<TailSlot, TAIL_SLOTS> = Array::new();

#[btf_map]
pub static drain_ports: LruHashMap<Address, Ports, MAX_SANDBOXES> = LruHashMap::new();

/// Marks the sockets that `Counts::shielded` already includes.
#[btf_map]
pub static drain_shielded: SkStorage<u32> = SkStorage::new();

#[btf_map]
pub static drain_events: RingBuf<Event, { 256 * 1024 }> = RingBuf::new();

#[btf_map]
pub static drain_faults: Array<Faults, 1> = Array::new();

#[btf_map]
pub static drain_allowance: Array<Allowance, 1> = Array::new();

#[btf_map]
pub static drain_layout: Array<Layout, 1> = Array::new();

/// Adds atomically to a field of a map value.
macro_rules! add {
    ($value:ident.$field:ident, $amount:expr) => {{
        let amount = $amount;
        // SAFETY: `$value` came from a map lookup, so RCU keeps it until the program returns.
        unsafe { $crate::maps::atomic_add(&raw mut (*$value).$field, amount) }
    }};
}

/// Counts a fault, and logs its 1st, 2nd, 4th, 8th... occurrence.
macro_rules! fault {
    ($ctx:expr, $field:ident, $message:literal) => {
        if let Some(faults) = $crate::maps::drain_faults.get_ptr_mut(0) {
            $crate::maps::add!(faults.$field, 1);
            // SAFETY: as in `add`.
            let times = unsafe { (*faults).$field };
            if times & times.wrapping_sub(1) == 0 {
                aya_log_ebpf::warn!($ctx, $message, times);
            }
        }
    };
}

pub(crate) use {add, fault};

/// # Safety
///
/// `target` must point into a map value.
#[inline(always)]
pub unsafe fn atomic_add<T: Copy>(target: *mut T, amount: T) {
    // SAFETY: the caller's promise.
    unsafe { atomic_xadd::<T, T, { AtomicOrdering::Relaxed }>(target, amount) };
}

/// Says whether a connection may take so much kernel memory.
#[inline(always)]
pub fn spend(bytes: i64) -> bool {
    let Some(allowance) = drain_allowance.get_ptr_mut(0) else { return false };
    // SAFETY: `allowance` came from a map lookup.
    let left = unsafe { allowance.read_volatile() };
    if left != Allowance::UNLIMITED && left.bytes > 0 {
        add!(allowance.bytes, -bytes);
    }
    left.bytes > 0
}

#[inline(always)]
pub fn watch(netns_cookie: u64) -> Option<&'static Watch> {
    // SAFETY: the map is not preallocated, and the value is only read, before the program returns.
    unsafe { drain_watches.get(netns_cookie) }
}

#[inline(always)]
pub fn send(ctx: &impl EbpfContext, event: Event) {
    if drain_events.output(event, 0).is_err() {
        fault!(ctx, ring_full, "the event ring is full, so holds poll ({} events lost)");
    }
}
