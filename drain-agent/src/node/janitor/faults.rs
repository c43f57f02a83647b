//! Counts the faults of the eBPF programs, which log them themselves.

use drain_core::protocol::Fault;
use drain_ebpf::Faults;

use crate::{ebpf::Maps, journal::metrics::Metrics};

pub fn count_new(seen: &mut Faults, maps: &Maps, metrics: &Metrics) {
    let old = std::mem::replace(seen, maps.faults());
    metrics.count_faults(Fault::FlowMapFull, seen.flow_map_full.saturating_sub(old.flow_map_full));
    metrics.count_faults(Fault::SandboxFull, seen.sandbox_full.saturating_sub(old.sandbox_full));
    metrics.count_faults(Fault::RingFull, seen.ring_full.saturating_sub(old.ring_full));
}
