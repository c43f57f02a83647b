//! Keeps kubelet waiting while no agent answers its hook, so that the hook acts as a sleep.
//!
//! No timer is needed. TCP repeats what is dropped here, and the first late repeat gets through.

use aya_ebpf::bindings::{BPF_ANY, TC_ACT_STOLEN};
use drain_ebpf::{Call, Tuple};

use crate::{
    maps::{drain_calls, drain_fallback_sleeps},
    origin::{gated_netns, now_ns},
    packet::NEXT,
    segment::{ACK, FIN, RST, SYN, Segment},
};

/// Drops the packet and tells TCP that it was sent. After errors TCP would soon give up.
const LOSE: i32 = TC_ACT_STOLEN;

#[inline(always)]
pub fn note_call(segment: &Segment) -> Option<()> {
    if segment.flags & (SYN | ACK) != SYN {
        return None;
    }
    // SAFETY: the value is copied at once.
    let wait_ns = *unsafe { drain_fallback_sleeps.get(gated_netns(&segment.tuple.destination)?) }?;
    let seq = segment.seq.into();
    if call(&segment.tuple).is_some_and(|known| known.seq == seq) {
        return None;
    }
    let began_ns = now_ns();
    let call = Call { began_ns, kept_until_ns: began_ns.saturating_add(wait_ns), seq };
    drain_calls.insert(segment.tuple, call, BPF_ANY.into()).ok()
}

/// For a segment from the gate's port.
#[inline(always)]
pub fn verdict(segment: &Segment) -> i32 {
    let tuple = segment.tuple.reversed();
    let Some(call) = call(&tuple) else { return NEXT };
    if segment.payload_len > 0 {
        let _ = drain_calls.remove(tuple);
        return NEXT;
    }
    let is_lost = if now_ns() < call.kept_until_ns {
        // Nothing listens, or the agent has died.
        segment.flags & (RST | FIN) != 0
    } else {
        // The agent is frozen. With its keepalive probes lost, the kernel resets the connection.
        segment.flags == ACK
    };
    if is_lost { LOSE } else { NEXT }
}

#[inline(always)]
fn call(tuple: &Tuple) -> Option<Call> {
    // SAFETY: the value is copied at once.
    unsafe { drain_calls.get(tuple) }.copied()
}
