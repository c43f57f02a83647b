//! Programs for tests and benchmarks. The product never loads them.

#![no_std]
#![no_main]
#![allow(non_upper_case_globals)]

use aya_ebpf::{
    EbpfContext,
    bindings::{
        BPF_F_NO_PREALLOC, BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB, BPF_SOCK_OPS_STATE_CB,
        BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TCP_CONNECT_CB, BPF_TCP_CLOSE, TC_ACT_OK,
        TC_ACT_SHOT,
    },
    btf_maps::{Array, HashMap, PerCpuArray},
    helpers::{bpf_get_netns_cookie, bpf_get_socket_cookie, bpf_ktime_get_ns, bpf_redirect_peer},
    macros::{btf_map, classifier, sock_ops},
    programs::{SockOpsContext, TcContext},
};
use drain_ebpf::{Flow, Stopwatch};

#[btf_map]
static stopwatch: PerCpuArray<Stopwatch, 1> = PerCpuArray::new();

/// The cookie of the netns whose callbacks the stopwatch adds up.
#[btf_map]
static timed_netns: Array<u64, 1> = Array::new();

/// Asks for the callbacks that `drain_count` asks for in a watched netns, and does nothing.
#[sock_ops]
pub fn floor(ctx: SockOpsContext) -> u32 {
    set_flags_at_start(&ctx, ctx.cb_flags() | BPF_SOCK_OPS_STATE_CB_FLAG)
}

#[btf_map]
static flow_set: HashMap<u64, Flow, 262_144, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

/// As `floor`, and keeps the set of flows that exact counts take. It counts nothing.
#[sock_ops]
pub fn floor_with_set(ctx: SockOpsContext) -> u32 {
    // SAFETY: the helper takes this context.
    let socket = || unsafe { bpf_get_socket_cookie(ctx.as_ptr()) };
    if ctx.op() == BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB {
        let _ = flow_set.insert(socket(), Flow { netns_cookie: 0, origin_cgroup: 0 }, 0);
    } else if ctx.op() == BPF_SOCK_OPS_STATE_CB && ctx.arg(1) == BPF_TCP_CLOSE {
        let _ = flow_set.remove(socket());
    }
    set_flags_at_start(&ctx, ctx.cb_flags() | BPF_SOCK_OPS_STATE_CB_FLAG)
}

/// The floor for a netns that is not watched, where `drain_count` asks for no callbacks.
#[sock_ops]
pub fn empty(_: SockOpsContext) -> u32 {
    1
}

/// A careless neighbour that overwrites the callback flags.
#[sock_ops]
pub fn clobber(ctx: SockOpsContext) -> u32 {
    set_flags_at_start(&ctx, 0)
}

/// Attached just before the program to be timed.
#[sock_ops]
pub fn stopwatch_start(_: SockOpsContext) -> u32 {
    if let Some(watch) = stopwatch.get_ptr_mut(0) {
        // SAFETY: the value is this CPU's own, and the helper takes no arguments.
        unsafe { (*watch).started_ns = bpf_ktime_get_ns() };
    }
    1
}

/// Attached just after it.
#[sock_ops]
pub fn stopwatch_stop(ctx: SockOpsContext) -> u32 {
    // SAFETY: the first helper takes no arguments, and the second takes this context.
    let (now, netns) = unsafe { (bpf_ktime_get_ns(), bpf_get_netns_cookie(ctx.as_ptr())) };
    if timed_netns.get(0) == Some(&netns)
        && let Some(watch) = stopwatch.get_ptr_mut(0)
    {
        // SAFETY: the value is this CPU's own.
        unsafe { (*watch).total_ns += now.saturating_sub((*watch).started_ns) };
    }
    1
}

/// Keeps every packet from the programs behind it.
#[classifier]
pub fn accept_all(_: TcContext) -> i32 {
    TC_ACT_OK
}

/// For each pod's IPv4 address: the index of the node's end of its veth.
#[btf_map]
static pod_links: HashMap<[u8; 4], u32, 64> = HashMap::new();

/// Takes a packet from the node's uplink straight into its pod, past the node's own stack.
#[classifier]
pub fn redirect_to_pod(ctx: TcContext) -> i32 {
    const IPV4: u16 = 0x0800;
    const DESTINATION: usize = 14 + 16;

    let address = ctx.load::<[u8; 4]>(DESTINATION).ok();
    let address = address.filter(|_| ctx.skb.protocol() == IPV4.to_be().into());
    // SAFETY: the value is copied at once.
    let Some(index) = address.and_then(|to| unsafe { pod_links.get(to) }.copied()) else {
        return TC_ACT_OK;
    };
    // SAFETY: the helper takes only numbers.
    unsafe { bpf_redirect_peer(index, 0) }.try_into().unwrap_or(TC_ACT_SHOT)
}

#[inline(always)]
fn set_flags_at_start(ctx: &SockOpsContext, flags: u32) -> u32 {
    if matches!(ctx.op(), BPF_SOCK_OPS_TCP_CONNECT_CB | BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB) {
        let _ = ctx.set_cb_flags(flags as i32);
    }
    1
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}
