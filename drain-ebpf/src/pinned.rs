//! The one table of the pinned maps. Each has a version of its own, so that one can be replaced alone.

use drain_wire::{
    arrivals::Arrivals,
    clients::{Clients, Crowd},
    endings::Endings,
    heard::Heard,
    http1::{Http1State, ScrapePath},
    http2::{Http2State, Http2StateV1},
};

use crate::{
    Address, Allowance, Counts, CutSecond, Dial, Faults, Flow, Layout, Origin, PendingCall,
    PodPort, Ports, TailSlot, Tuple, Watch,
};

#[derive(Clone, Copy, Debug)]
pub struct PinnedMap {
    /// Its name in the object.
    pub name: &'static str,
    /// Raise this when the meaning of its keys or values changes. It is part of the pin's name.
    pub version: u32,
    pub key_size: usize,
    pub value_size: usize,
}

const fn map<K, V>(name: &'static str, version: u32) -> PinnedMap {
    PinnedMap { name, version, key_size: size_of::<K>(), value_size: size_of::<V>() }
}

pub const PINNED_MAPS: [PinnedMap; 26] = [
    map::<u32, Allowance>("drain_allowance", 1),
    map::<u64, Arrivals>("drain_arrivals", 1),
    map::<Tuple, PendingCall>("drain_calls", 1),
    map::<u64, Clients>("drain_clients", 2),
    map::<PodPort, u64>("drain_closing", 1),
    map::<u32, Http1State>("drain_connections", 1),
    map::<u64, Counts>("drain_counts", 1),
    map::<u32, Crowd>("drain_crowd", 1),
    map::<CutSecond, u64>("drain_cuts", 1),
    map::<Tuple, Http1State>("drain_early", 1),
    map::<u64, Endings>("drain_endings", 1),
    map::<(), ()>("drain_events", 1),
    map::<u64, u64>("drain_fallback_sleeps", 1),
    map::<u32, Faults>("drain_faults", 1),
    map::<u64, Flow>("drain_flows", 1),
    map::<Address, u64>("drain_gated", 1),
    map::<u32, Heard>("drain_heard", 1),
    map::<u32, Http2State>("drain_http2", 2),
    map::<Tuple, Http2State>("drain_http2_early", 2),
    map::<u32, Layout>("drain_layout", 1),
    map::<Tuple, PendingCall>("drain_node_calls", 1),
    map::<Dial, Origin>("drain_origins", 1),
    map::<Address, Ports>("drain_ports", 1),
    map::<u64, ScrapePath>("drain_scrape_paths", 1),
    map::<u32, TailSlot>("drain_tails", 2),
    map::<u64, Watch>("drain_watches", 1),
];

/// Only a program can reach a socket's storage. So version 1 of `drain_http2` stays pinned where an
/// earlier release has left it, and the filters convert each value at its connection's next segment.
pub const HTTP2_V1: PinnedMap = map::<u32, Http2StateV1>("drain_http2", 1);

/// Each of these counts the entries of the one before it, so they are kept or replaced together.
pub const COUNTING_MAPS: [&str; 3] = ["drain_flows", "drain_counts", "drain_watches"];

/// The names under which version 0.2.0 pinned two of the maps, and their names now.
pub const RENAMED_MAPS: [(&str, &str); 2] =
    [("drain_notes", "drain_connections"), ("drain_stand_ins", "drain_fallback_sleeps")];
