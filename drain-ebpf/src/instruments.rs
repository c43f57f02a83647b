//! Programs for tests and benchmarks. The product never loads them.

#![no_std]
#![no_main]
#![allow(non_upper_case_globals)]

use aya_ebpf::{
    EbpfContext,
    bindings::{
        BPF_F_CURRENT_NETNS, BPF_F_NO_PREALLOC, BPF_SK_STORAGE_GET_F_CREATE,
        BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB, BPF_SOCK_OPS_STATE_CB, BPF_SOCK_OPS_STATE_CB_FLAG,
        BPF_SOCK_OPS_TCP_CONNECT_CB, BPF_TCP_CLOSE, TC_ACT_OK, TC_ACT_SHOT, TC_ACT_UNSPEC,
        bpf_sock,
    },
    btf_maps::{Array, HashMap, PerCpuArray, SkStorage},
    helpers::{
        bpf_get_netns_cookie, bpf_get_socket_cookie, bpf_ktime_get_ns, bpf_redirect_peer,
        bpf_sk_release, bpf_sk_storage_get, bpf_skb_load_bytes, bpf_skc_lookup_tcp,
    },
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

/// The live flows of each netns, which the benchmark registers.
#[btf_map]
static flow_counts: HashMap<u64, i64, 4096, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

/// As `floor`, with the least that exact counts take: a set of flows, and a count that moves with it.
#[sock_ops]
pub fn floor_with_set(ctx: SockOpsContext) -> u32 {
    let (begins, ends) = (
        ctx.op() == BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB,
        ctx.op() == BPF_SOCK_OPS_STATE_CB && ctx.arg(1) == BPF_TCP_CLOSE,
    );
    if begins || ends {
        // SAFETY: the helpers take this context.
        let (socket, netns_cookie) =
            unsafe { (bpf_get_socket_cookie(ctx.as_ptr()), bpf_get_netns_cookie(ctx.as_ptr())) };
        let flow = Flow { netns_cookie, origin_cgroup: 0 };
        if let Some(count) = flow_counts.get_ptr_mut(netns_cookie)
            && (if begins { flow_set.insert(socket, flow, 0) } else { flow_set.remove(socket) })
                .is_ok()
        {
            // SAFETY: the pointer came from a lookup. The benchmark has one thread.
            unsafe { *count += if begins { 1 } else { -1 } };
        }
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

/// The start of a connection's last segment.
#[btf_map]
static copies: SkStorage<[u8; COPIED as usize]> = SkStorage::new();

const COPIED: u32 = 256;

/// Where the addresses begin, and the payload, in IPv4 with TCP's timestamps.
const ADDRESSES: u32 = 14 + 12;
const PAYLOAD: u32 = 14 + 20 + 32;

/// With `filter_floor_out`, the least that following a connection takes: to find its state, and to
/// copy a head. They parse nothing and count nothing.
#[classifier]
pub fn filter_floor_in(ctx: TcContext) -> i32 {
    let Ok(mut tuple) = ctx.load::<[u32; 3]>(ADDRESSES as usize) else { return TC_ACT_UNSPEC };
    let (length, netns) = (size_of_val(&tuple) as u32, BPF_F_CURRENT_NETNS as u64);
    // SAFETY: the helper only reads the tuple.
    let socket =
        unsafe { bpf_skc_lookup_tcp(ctx.as_ptr(), (&raw mut tuple).cast(), length, netns, 0) };
    if !socket.is_null() {
        copy_head(&ctx, socket);
        // SAFETY: the lookup took this reference.
        unsafe { bpf_sk_release(socket.cast()) };
    }
    TC_ACT_UNSPEC
}

#[classifier]
pub fn filter_floor_out(ctx: TcContext) -> i32 {
    // SAFETY: the kernel passes a valid context.
    let socket = unsafe { (*ctx.skb.skb).__bindgen_anon_2.sk };
    if !socket.is_null() && ctx.load::<[u32; 3]>(ADDRESSES as usize).is_ok() {
        copy_head(&ctx, socket);
    }
    TC_ACT_UNSPEC
}

#[inline(always)]
fn copy_head(ctx: &TcContext, socket: *mut bpf_sock) {
    let (map, create) = ((&raw const copies).cast_mut().cast(), BPF_SK_STORAGE_GET_F_CREATE.into());
    // SAFETY: the helper takes a map and a socket, and needs no first value.
    let copy = unsafe { bpf_sk_storage_get(map, socket.cast(), core::ptr::null_mut(), create) };
    if !copy.is_null() && ctx.len() > PAYLOAD {
        let length = (ctx.len() - PAYLOAD - 1) % COPIED + 1;
        // SAFETY: the bytes fit into the value.
        unsafe { bpf_skb_load_bytes(ctx.as_ptr(), PAYLOAD, copy, length) };
    }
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
