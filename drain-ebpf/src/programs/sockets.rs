//! What the filters ask of a connection's socket.

use core::ptr;

use aya_ebpf::{
    bindings::{BPF_SK_STORAGE_GET_F_CREATE, bpf_sock, bpf_tcp_sock},
    btf_maps::SkStorage,
    helpers::{self, bpf_sk_storage_delete, bpf_sk_storage_get},
};
use drain_ebpf::{Dial, Tuple};
use drain_wire::arrivals::Source;

use crate::{address::leaves_the_pod, maps::spend, origin};

/// A full TCP socket.
#[derive(Clone, Copy)]
pub struct Socket {
    pub common: *mut bpf_sock,
    pub tcp: &'static bpf_tcp_sock,
}

impl Socket {
    #[inline(always)]
    pub fn new(common: *mut bpf_sock) -> Option<Self> {
        // SAFETY: the helper gives null for anything but a full TCP socket.
        Some(Self { common, tcp: unsafe { helpers::bpf_tcp_sock(common).as_ref() }? })
    }

    /// The sequence number of the peer's first byte.
    #[inline(always)]
    pub fn first_received(self) -> u32 {
        self.tcp.rcv_nxt.wrapping_sub(self.tcp.bytes_received as u32)
    }
}

/// The socket's value in the map.
#[inline(always)]
pub fn stored<T>(map: &SkStorage<T>, socket: *mut bpf_sock) -> Option<&'static T> {
    get(map, socket, None)
}

/// Gives a socket that has no value a copy of `initial`, if the allowance has room.
#[inline(always)]
pub fn store<T>(map: &SkStorage<T>, socket: *mut bpf_sock, initial: &T) -> Option<&'static T> {
    /// What the kernel takes for a socket's first value, and for the header of each.
    const OVERHEAD: usize = 208;
    const HEADER: usize = 72;

    let cost = const { OVERHEAD + (HEADER + size_of::<T>()).next_power_of_two() };
    let create = || get(map, socket, Some(initial));
    // Of two CPUs that give a socket its first value, even in different maps, the second gets
    // nothing. So does the second of two that add one to the same map.
    let created = spend(cost as i64).then(|| create().or_else(create)).flatten();
    created.or_else(|| stored(map, socket))
}

/// Says whether the socket had a value.
#[inline(always)]
pub fn delete<T>(map: &SkStorage<T>, socket: *mut bpf_sock) -> bool {
    // SAFETY: the helper takes any socket, and RCU keeps the value for a program that is using it.
    unsafe { bpf_sk_storage_delete(ptr::from_ref(map).cast_mut().cast(), socket.cast()) == 0 }
}

#[inline(always)]
fn get<T>(map: &SkStorage<T>, socket: *mut bpf_sock, initial: Option<&T>) -> Option<&'static T> {
    let map = ptr::from_ref(map).cast_mut().cast();
    let flags = initial.map_or(0, |_| BPF_SK_STORAGE_GET_F_CREATE.into());
    let initial = initial.map_or(ptr::null(), ptr::from_ref).cast_mut().cast();
    // SAFETY: the helper only reads `initial`, and RCU keeps the value until the program returns.
    unsafe { bpf_sk_storage_get(map, socket.cast(), initial, flags).cast::<T>().as_ref() }
}

/// The netns and the packed source under which a client's connection is counted. `tuple` is as the
/// client sends it.
#[inline(always)]
pub fn counted_as(tuple: &Tuple) -> Option<(u64, u64)> {
    // On `lo`, a proxy's hop keeps its client's address, and what the pod asks of itself does not.
    let is_a_clients = leaves_the_pod(&tuple.destination, &tuple.source);
    let netns_cookie = origin::gated_netns(&tuple.destination).filter(|_| is_a_clients)?;
    let dial = Dial::of(tuple);
    Some((netns_cookie, Source::tcp(origin::cgroup_of(&dial), dial.port).pack()))
}
