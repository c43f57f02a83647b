//! The keys and values of cni-drain's eBPF maps. Those that say what packets mean are in `drain-wire`.
//!
//! Every type in a map is `repr(C)` and has no padding, so its bytes can cross the kernel boundary.

#![no_std]

mod pinned;
mod tails;

pub use drain_wire::Address;
pub use pinned::{COUNTING_MAPS, HTTP2_V1, PINNED_MAPS, PinnedMap, RENAMED_MAPS};
pub use tails::{LARGE_TAIL, TAIL_SLOTS, Tail, TailSlot};
use zerocopy::{FromBytes, IntoBytes};

/// The version of the pin directory as a whole. With another, the agent replaces every pin. For a
/// change to one map, raise its version in [`PINNED_MAPS`].
pub const LAYOUT_VERSION: u64 = 1;

/// Sandboxes that one node can count.
pub const MAX_SANDBOXES: usize = 4096;

/// The value of `drain_layout`: what the pins beside it were made for.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes)]
pub struct Layout {
    pub version: u64,
    pub cgroup_id: u64,
}

/// The value of `drain_flows`, the set of live flows, keyed by socket cookie.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
pub struct Flow {
    pub netns_cookie: u64,
    /// The cgroup on this node that dialled a gated sandbox, or 0.
    pub origin_cgroup: u64,
}

/// The value of `drain_counts`, keyed by netns cookie. Only eBPF changes it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes)]
pub struct Counts {
    /// Entries that eBPF put into `drain_flows`, less those that it took out.
    pub live: i64,
    pub opened: u64,
    pub shielded: u64,
    /// Not written any more. They keep the size that pins of layout 1 have.
    pub cut_bytes: u64,
    pub cut_since_ns: u64,
}

/// The key of `drain_cuts`, whose value is the bytes that closed sockets dropped in that second.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
pub struct CutSecond {
    pub netns_cookie: u64,
    /// By the monotonic clock.
    pub second: u64,
}

/// The value of `drain_watches`, keyed by netns cookie. Only the agent changes it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes)]
pub struct Watch {
    /// Dead entries that the agent took out of `drain_flows`. `Counts::live` still includes them.
    pub evicted: u32,
    /// Send an event when a flow ends.
    pub held: u8,
    /// Note the origin of inbound flows, and count them in `drain_arrivals`.
    pub counts_arrivals: u8,
    /// The pod is terminating: count refused connections and cut requests there too.
    pub is_terminating: u8,
    pub shielded: u8,
}

/// The key of `drain_origins`: a connection from this node to a gated sandbox.
///
/// The source address is left out, because some meshes rewrite it.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
pub struct Dial {
    pub address: Address,
    pub port: u16,
    pub source_port: u16,
}

impl Dial {
    #[inline(always)]
    pub fn of(tuple: &Tuple) -> Self {
        let [source_port, port] = tuple.ports.map(u16::from_be);
        Self { address: tuple.destination, port, source_port }
    }

    /// The key under which it is found after a REDIRECT, which changes the port. Both addresses
    /// must fit then, so they are mixed into one.
    #[inline(always)]
    pub fn to_any_port(&self, source: &Address) -> Self {
        let ([a, b, c, d], [e, f, g, h]) = (self.address, *source);
        Self { address: [a ^ e, b ^ f, c ^ g, d ^ h], port: 0, source_port: self.source_port }
    }
}

/// The value of `drain_origins`.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
pub struct Origin {
    /// 0 on a kernel without BTF.
    pub cgroup: u64,
    pub dialled_ns: u64,
}

/// The value of `drain_ports`, keyed by a pod's address: where it has last accepted connections.
pub type Ports = [u16; 8];

/// One TCP connection to a pod. It is laid out as `bpf_sock_tuple` is for IPv6.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
pub struct Tuple {
    pub source: Address,
    pub destination: Address,
    /// In network order.
    pub ports: [u16; 2],
}

impl Tuple {
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        let Self { source, destination, ports: [from, to] } = *self;
        Self { source: destination, destination: source, ports: [to, from] }
    }
}

/// The value of `drain_calls` and `drain_node_calls`, keyed by [`Tuple`]: a call to a gate's port
/// that has no answer yet.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
pub struct PendingCall {
    pub began_ns: u64,
    /// Until then the caller is kept waiting. An agent that is working on it moves this on.
    pub kept_until_ns: u64,
    /// The SYN's sequence number, which tells a repeat from a new call.
    pub seq: u64,
}

/// The key of `drain_closing`, whose value is until when this port's clients are told to leave.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes)]
pub struct PodPort {
    pub netns_cookie: u64,
    /// With bit 16 set for the clients that speak HTTP/2, and bit 17 for those that need a header inserted.
    pub port: u64,
}

impl PodPort {
    #[inline(always)]
    pub fn for_http1(netns_cookie: u64, port: u16) -> Self {
        Self { netns_cookie, port: port.into() }
    }

    #[inline(always)]
    pub fn for_http2(netns_cookie: u64, port: u16) -> Self {
        Self { netns_cookie, port: 1 << 16 | u64::from(port) }
    }

    #[inline(always)]
    pub fn for_header(netns_cookie: u64, port: u16) -> Self {
        Self { netns_cookie, port: 1 << 17 | u64::from(port) }
    }
}

/// An entry of the ring buffer `drain_events`. Programs of earlier releases write to the same ring.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
pub struct Event {
    pub netns_cookie: u64,
    _unused: u64,
    pub kind: u32,
    _padding: u32,
}

impl Event {
    pub const FLOW_ENDED: u32 = 0;
    /// The node is connecting to the pod's gate.
    pub const GATE_DIALLED: u32 = 2;
    /// A socket in the pod asks for the gate's port.
    pub const GATE_PORT_WANTED: u32 = 3;

    #[inline(always)]
    pub fn new(kind: u32, netns_cookie: u64) -> Self {
        Self { netns_cookie, _unused: 0, kind, _padding: 0 }
    }
}

/// The value of `drain_faults`: how often the programs could not do their job.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes)]
pub struct Faults {
    pub flow_map_full: u64,
    pub sandbox_full: u64,
    pub ring_full: u64,
}

/// The value of `drain_allowance`: the kernel memory that new connections may still take.
///
/// The kernel charges it to the agent's cgroup, and lets it go past the limit there. So the agent
/// renews this from what is left below that limit, and the programs spend it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes)]
pub struct Allowance {
    pub bytes: i64,
}

impl Allowance {
    /// It is never spent, so that CPUs do not contend for it.
    pub const UNLIMITED: Self = Self { bytes: i64::MAX };
}

/// A global of the object, and the member of a kernel struct whose offset the loader puts there.
///
/// Rust has no CO-RE. The globals are read-only, so the verifier sees constants all the same.
pub struct KernelField {
    pub global: &'static str,
    pub structure: &'static str,
    pub member: &'static str,
}

pub const KERNEL_FIELDS: [KernelField; 11] = [
    KernelField { global: "SK_ERROR", structure: "sock", member: "sk_err" },
    KernelField { global: "TCP_LAST_SEGMENT", structure: "tcp_sock", member: "snd_wl1" },
    KernelField { global: "SK_SHUTDOWN", structure: "sock", member: "sk_shutdown" },
    KernelField { global: "SK_CGROUP", structure: "sock", member: "sk_cgrp_data" },
    KernelField { global: "SK_NET", structure: "sock_common", member: "skc_net" },
    KernelField { global: "TCP_WRITE_SEQ", structure: "tcp_sock", member: "write_seq" },
    KernelField { global: "TCP_LAST_SENT", structure: "tcp_sock", member: "lsndtime" },
    KernelField { global: "NET_COOKIE", structure: "net", member: "net_cookie" },
    KernelField { global: "CGROUP_NODE", structure: "cgroup", member: "kn" },
    KernelField { global: "NODE_ID", structure: "kernfs_node", member: "id" },
    KernelField { global: "TASK_FLAGS", structure: "task_struct", member: "flags" },
];

/// The value of `stopwatch`, in the instruments object.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes)]
pub struct Stopwatch {
    pub started_ns: u64,
    pub total_ns: u64,
}

#[cfg(feature = "user")]
mod user;
#[cfg(feature = "user")]
pub use user::{INSTRUMENTS, OBJECT, SHIFTER};
