//! Counts the live flows of each registered netns.

use core::ptr::NonNull;

use aya_ebpf::{
    EbpfContext, Global,
    bindings::{
        BPF_NOEXIST, BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB, BPF_SOCK_OPS_STATE_CB,
        BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TCP_CONNECT_CB, BPF_TCP_CLOSE, BPF_TCP_CLOSE_WAIT,
        BPF_TCP_CLOSING, BPF_TCP_ESTABLISHED, BPF_TCP_FIN_WAIT1, BPF_TCP_FIN_WAIT2,
        BPF_TCP_LAST_ACK,
    },
    helpers::{bpf_get_netns_cookie, bpf_get_socket_cookie},
    macros::sock_ops,
    programs::SockOpsContext,
};
use drain_ebpf::{Address, Counts, CutSecond, Dial, Event, Flow, LARGE_TAIL, Tail, TailSlot};
use drain_wire::{
    arrivals::Source,
    endings::{Close, is_tls_alert},
};

use crate::{
    address::{V4_MAPPED, is_loopback, leaves_the_pod},
    arrivals, endings,
    gate_port::GATE_PORT,
    goaway,
    kernel::TcpSock,
    maps::{
        add, atomic_add, drain_counts, drain_cuts, drain_flows, drain_tails, fault, send, spend,
        watch,
    },
    origin, ports,
};

/// The most entries that one sandbox may have in `drain_flows`.
#[unsafe(no_mangle)]
static FLOWS_PER_SANDBOX: Global<u32> = Global::new(0);

/// The cookie of the node's own netns. Only a dial from there can be kubelet's.
#[unsafe(no_mangle)]
static HOST_NETNS: Global<u64> = Global::new(0);

#[unsafe(no_mangle)]
static JIFFY_NS: Global<u64> = Global::new(0);

const AF_INET: u32 = 2;
const EEXIST: i32 = 17;

/// Enough for a GOAWAY and an alert under TLS, and for a FIN.
const LONGEST_GOODBYE: u32 = 128;

/// What the kernel takes for an entry of `drain_flows`.
const FLOW_BYTES: i64 = 104;

/// Reads a field of the context. The verifier accepts only plain loads at constant offsets,
/// which a volatile read keeps the compiler from merging.
macro_rules! field {
    ($ctx:expr, $($path:tt)+) => {{
        let ops = $ctx.ops;
        // SAFETY: the kernel passes a valid context.
        unsafe { (&raw const (*ops).$($path)+).read_volatile() }
    }};
}

#[sock_ops]
pub fn drain_count(ctx: SockOpsContext) -> u32 {
    match ctx.op() {
        BPF_SOCK_OPS_TCP_CONNECT_CB => connected(&ctx),
        BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB => accepted(&ctx),
        BPF_SOCK_OPS_STATE_CB => state_changed(&ctx, ctx.arg(0), ctx.arg(1)),
        _ => {}
    }
    1
}

#[inline(always)]
fn connected(ctx: &SockOpsContext) {
    let netns_cookie = netns_cookie(ctx);
    let (local, remote) = addresses(ctx);
    if let Some(counts) = drain_counts.get_ptr_mut(netns_cookie) {
        if leaves_the_pod(&local, &remote) {
            enter(ctx, counts, Flow { netns_cookie, origin_cgroup: 0 });
        }
    } else if netns_cookie == HOST_NETNS.load()
        && let Some(gated) = origin::gated_netns(&remote)
    {
        let (source_port, port) = ports(ctx);
        let cgroup = tcp_sock(ctx).map_or(0, TcpSock::cgroup_id);
        origin::note(&Dial { address: remote, port, source_port }, &local, cgroup);
        if port == GATE_PORT.load() {
            send(ctx, Event::new(Event::GATE_DIALLED, gated));
        }
    }
}

#[inline(always)]
fn accepted(ctx: &SockOpsContext) {
    let netns_cookie = netns_cookie(ctx);
    let Some(counts) = drain_counts.get_ptr_mut(netns_cookie) else { return };
    let (local, remote) = addresses(ctx);
    let (port, source_port) = ports(ctx);
    if !leaves_the_pod(&local, &remote) {
        if let Some(clients) = arrivals::clients(netns_cookie).filter(|_| port != GATE_PORT.load())
        {
            clients.inner.note(port, is_loopback(&local));
        }
        return;
    }
    ports::note(&local, port);
    let mut origin_cgroup = 0;
    if let Some(watch) = watch(netns_cookie)
        && watch.counts_arrivals != 0
    {
        origin_cgroup =
            origin::cgroup_of_accepted(&Dial { address: local, port, source_port }, &remote);
        if let Some(tables) = arrivals::tables(netns_cookie) {
            let source = Source::tcp(origin_cgroup, port);
            tables.note_connection(source, &remote, false, origin::now_ns());
        }
    }
    enter(ctx, counts, Flow { netns_cookie, origin_cgroup });
}

/// Puts the flow into the set. The count moves only if the set did.
#[inline(always)]
fn enter(ctx: &SockOpsContext, counts: *mut Counts, flow: Flow) {
    // SAFETY: `counts` came from a map lookup.
    let live = unsafe { (*counts).live };
    let most = i64::from(FLOWS_PER_SANDBOX.load());
    if live >= most && live >= most + watch(flow.netns_cookie).map_or(0, |w| i64::from(w.evicted)) {
        fault!(ctx, sandbox_full, "a sandbox has used its share of the flow map ({} flows missed)");
        return;
    }
    if !spend(FLOW_BYTES) {
        return;
    }
    match drain_flows.insert(socket_cookie(ctx), flow, BPF_NOEXIST.into()) {
        Ok(()) => {
            add!(counts.live, 1);
            add!(counts.opened, 1);
            // Other programs on the cgroup share these flags.
            let _ = ctx.set_cb_flags((ctx.cb_flags() | BPF_SOCK_OPS_STATE_CB_FLAG) as i32);
        }
        Err(error) if error == -EEXIST => {}
        Err(_) => fault!(ctx, flow_map_full, "the flow map is full ({} flows missed)"),
    }
}

#[inline(always)]
fn state_changed(ctx: &SockOpsContext, old: u32, new: u32) {
    if old == BPF_TCP_ESTABLISHED {
        note_end_of_use(ctx, new);
    }
    let ends = new == BPF_TCP_FIN_WAIT2 || (new == BPF_TCP_CLOSE && old != BPF_TCP_FIN_WAIT2);
    if !ends || drain_flows.remove(socket_cookie(ctx)).is_err() {
        return;
    }
    let netns_cookie = netns_cookie(ctx);
    let Some(counts) = drain_counts.get_ptr_mut(netns_cookie) else { return };
    add!(counts.live, -1);
    if new == BPF_TCP_CLOSE {
        note_cut(ctx, netns_cookie, old);
    } else {
        note_tail(ctx);
    }
    if watch(netns_cookie).is_some_and(|watch| watch.held != 0) {
        send(ctx, Event::new(Event::FLOW_ENDED, netns_cookie));
    }
}

/// For an inbound connection of a terminating pod, or one that a followed pod closes.
#[inline(always)]
fn note_end_of_use(ctx: &SockOpsContext, new_state: u32) -> Option<()> {
    let netns_cookie = netns_cookie(ctx);
    let may_be_own = new_state != BPF_TCP_CLOSE_WAIT;
    watch(netns_cookie)
        .filter(|watch| watch.is_terminating != 0 || (watch.counts_arrivals != 0 && may_be_own))?;
    let (socket, common) =
        (tcp_sock(ctx)?, NonNull::new(field!(ctx, __bindgen_anon_2.sk))?.as_ptr());
    // The kernel counts the peer's FIN as a byte.
    let fin = u64::from(new_state == BPF_TCP_CLOSE_WAIT);
    let (written, bytes_received) =
        (socket.write_seq(), field!(ctx, bytes_received).wrapping_sub(fin));
    // It has a loop, which the verifier checks again for each branch that comes before it.
    let read = endings::read(common, written, bytes_received);

    let port = ports(ctx).0;
    if !ports::has(ports::of(&addresses(ctx).0), port) {
        return None;
    }
    // SAFETY: the value is copied at once.
    let origin_cgroup = unsafe { drain_flows.get(socket_cookie(ctx)) }?.origin_cgroup;
    let is_reset = new_state == BPF_TCP_CLOSE && !socket.has_error();
    let now_ns = origin::now_ns();
    let idle_ns = u64::from(socket.jiffies_since_data_sent()) * JIFFY_NS.load();
    let close = Close {
        is_by_peer: !is_reset && new_state != BPF_TCP_FIN_WAIT1,
        is_abrupt: is_reset || socket.is_closed_by_exit(),
        written,
        has_unsent: written != field!(ctx, snd_nxt),
        has_peer_spoken_last: bytes_received > 0
            && socket.last_segment_seq() != field!(ctx, rcv_nxt)
            && written == field!(ctx, snd_una),
        last_sent_ns: if field!(ctx, data_segs_out) > 0 {
            now_ns.saturating_sub(idle_ns)
        } else {
            0
        },
        now_ns,
    };
    endings::note(netns_cookie, Source::tcp(origin_cgroup, port), common, &close, read);
    if close.is_by_peer {
        goaway::note_close(common, addresses(ctx).1);
    }
    Some(())
}

/// Notes what a socket has sent as it enters FIN_WAIT2, so that DEL can spare a peer that is reading.
#[inline(always)]
fn note_tail(ctx: &SockOpsContext) {
    let bytes_acked = field!(ctx, bytes_acked);
    if bytes_acked >= LARGE_TAIL {
        let idle_jiffies = tcp_sock(ctx).map_or(0, TcpSock::jiffies_since_data_sent).into();
        let tail = Tail { bytes_acked, closed_ns: origin::now_ns(), idle_jiffies };
        let socket = socket_cookie(ctx);
        if let Some(slot) = drain_tails.get_ptr_mut(TailSlot::index(socket)) {
            // SAFETY: `slot` came from a map lookup.
            unsafe { slot.write(slot.read().with(socket, tail)) };
        }
    }
}

/// Counts what a closed socket still owed when it was reset. Before DEL, only eBPF sees this.
#[inline(always)]
fn note_cut(ctx: &SockOpsContext, netns_cookie: u64, old_state: u32) {
    let Some(socket) = tcp_sock(ctx) else { return };
    let fin = u32::from(old_state != BPF_TCP_ESTABLISHED && old_state != BPF_TCP_CLOSE_WAIT);
    let owed = socket.write_seq().wrapping_sub(field!(ctx, snd_una));
    // A peer that has closed its side and then resets wants no more, not even a `close_notify`.
    let has_peer_left = old_state == BPF_TCP_LAST_ACK || old_state == BPF_TCP_CLOSING;
    let is_unwanted =
        (has_peer_left && owed <= LONGEST_GOODBYE) || is_tls_alert(owed.wrapping_sub(fin));
    if owed <= fin || is_unwanted || !socket.is_closed() {
        return;
    }
    let second = CutSecond { netns_cookie, second: origin::now_ns() / 1_000_000_000 };
    let _ = drain_cuts.insert(second, 0, BPF_NOEXIST.into());
    if let Some(bytes) = drain_cuts.get_ptr_mut(second) {
        // SAFETY: `bytes` came from a map lookup.
        unsafe { atomic_add(bytes, u64::from(owed - fin)) };
    }
}

/// The local and the remote address.
#[inline(always)]
fn addresses(ctx: &SockOpsContext) -> (Address, Address) {
    macro_rules! words {
        ($name:ident) => {
            [
                field!(ctx, $name[0]),
                field!(ctx, $name[1]),
                field!(ctx, $name[2]),
                field!(ctx, $name[3]),
            ]
        };
    }
    // Read before the branch, or the compiler shares one load between the families, at an offset
    // that the verifier cannot know.
    let v6 = (words!(local_ip6), words!(remote_ip6));
    let v4 =
        ([0, 0, V4_MAPPED, field!(ctx, local_ip4)], [0, 0, V4_MAPPED, field!(ctx, remote_ip4)]);
    if field!(ctx, family) == AF_INET { v4 } else { v6 }
}

/// The local and the remote port.
#[inline(always)]
fn ports(ctx: &SockOpsContext) -> (u16, u16) {
    (field!(ctx, local_port) as u16, u32::from_be(field!(ctx, remote_port)) as u16)
}

#[inline(always)]
fn tcp_sock(ctx: &SockOpsContext) -> Option<TcpSock> {
    TcpSock::new(field!(ctx, __bindgen_anon_2.sk).cast())
}

#[inline(always)]
fn netns_cookie(ctx: &SockOpsContext) -> u64 {
    // SAFETY: the helper takes this context.
    unsafe { bpf_get_netns_cookie(ctx.as_ptr()) }
}

#[inline(always)]
fn socket_cookie(ctx: &SockOpsContext) -> u64 {
    // SAFETY: the helper takes this context.
    unsafe { bpf_get_socket_cookie(ctx.as_ptr()) }
}
