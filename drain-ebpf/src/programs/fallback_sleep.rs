//! Keeps kubelet waiting while no agent answers its hook, so that the hook acts as a sleep.
//!
//! No timer is needed. TCP repeats what is dropped here, and the first late repeat gets through.

use aya_ebpf::{bindings::BPF_ANY, helpers::bpf_redirect};
use drain_ebpf::{Address, Dial, PendingCall, Tuple};

use crate::{
    maps::{drain_calls, drain_fallback_sleeps, drain_node_calls},
    origin::{self, gated_netns, now_ns},
    packet::NEXT,
    segment::{ACK, FIN, RST, SYN, Segment},
};

/// Drops the packet and tells TCP that it was sent. After errors TCP would soon give up. tcx has no
/// verdict for that, but a redirect to no interface has the same effect.
#[inline(always)]
fn lose() -> i32 {
    // SAFETY: the helper takes only numbers.
    unsafe { bpf_redirect(0, 0) as i32 }
}

/// A call from the node is noted in any case: that shows the agent that the filters see packets.
#[inline(always)]
pub fn note_call(segment: &Segment) -> Option<()> {
    let (tuple, seq) = (&segment.tuple, segment.seq.into());
    if segment.flags & (SYN | ACK) != SYN || call(tuple).is_some_and(|known| known.seq == seq) {
        return None;
    }
    let (began_ns, sleep_ns) = (now_ns(), sleep_ns(&tuple.destination));
    let call = PendingCall {
        began_ns,
        kept_until_ns: began_ns.saturating_add(sleep_ns.unwrap_or(0)),
        seq,
    };
    forget(tuple);
    if origin::of(&Dial::of(tuple)).is_some()
        && drain_node_calls.insert(tuple, call, BPF_ANY.into()).is_ok()
    {
        return Some(());
    }
    sleep_ns?;
    drain_calls.insert(tuple, call, BPF_ANY.into()).ok()
}

/// For a segment from the gate's port.
#[inline(always)]
pub fn verdict(segment: &Segment) -> i32 {
    let tuple = segment.tuple.reversed();
    let Some(call) = call(&tuple) else { return NEXT };
    let is_answer = segment.payload_len > 0;
    if !is_answer && sleep_ns(&tuple.destination).is_some_and(|ns| is_lost(segment.flags, call, ns))
    {
        return lose();
    }
    if is_answer || segment.flags & (RST | FIN) != 0 {
        forget(&tuple);
    }
    NEXT
}

#[inline(always)]
fn is_lost(flags: u8, call: PendingCall, sleep_ns: u64) -> bool {
    let now_ns = now_ns();
    if flags & RST != 0 {
        // Nothing listens. Only the sleep counts here: the kernel never repeats the reset with which
        // it gives up on a frozen agent's connection, and that agent may have woken since.
        now_ns < call.began_ns.saturating_add(sleep_ns)
    } else if now_ns < call.kept_until_ns {
        // The agent has died.
        flags & FIN != 0
    } else {
        // The agent is frozen. With its keepalive probes lost, the kernel resets the connection.
        flags == ACK
    }
}

#[inline(always)]
fn sleep_ns(pod: &Address) -> Option<u64> {
    // SAFETY: the value is copied at once.
    unsafe { drain_fallback_sleeps.get(gated_netns(pod)?) }.copied()
}

#[inline(always)]
fn call(tuple: &Tuple) -> Option<PendingCall> {
    // SAFETY: the value is copied at once.
    unsafe { drain_calls.get(tuple).or_else(|| drain_node_calls.get(tuple)) }.copied()
}

#[inline(always)]
fn forget(tuple: &Tuple) {
    let _ = drain_node_calls.remove(tuple);
    let _ = drain_calls.remove(tuple);
}
