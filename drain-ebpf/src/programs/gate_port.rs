//! Notices an app that wants the gate's port for itself. It allows every bind.

use aya_ebpf::{
    EbpfContext, Global, helpers::bpf_get_netns_cookie, macros::cgroup_sock_addr,
    programs::SockAddrContext,
};
use drain_ebpf::Event;

use crate::{arrivals, maps::send, packet::TCP};

#[unsafe(no_mangle)]
pub static GATE_PORT: Global<u16> = Global::new(0);

const ALLOW: i32 = 1;

#[cgroup_sock_addr(bind4)]
pub fn drain_bind4(ctx: SockAddrContext) -> i32 {
    note_bind(&ctx)
}

#[cgroup_sock_addr(bind6)]
pub fn drain_bind6(ctx: SockAddrContext) -> i32 {
    note_bind(&ctx)
}

#[inline(always)]
fn note_bind(ctx: &SockAddrContext) -> i32 {
    // SAFETY: the kernel passes a valid context.
    let (port, protocol) = unsafe { ((*ctx.sock_addr).user_port, (*ctx.sock_addr).protocol) };
    if u16::from_be(port as u16) == GATE_PORT.load() && protocol == TCP.into() {
        // SAFETY: the helper takes this context.
        let netns_cookie = unsafe { bpf_get_netns_cookie(ctx.as_ptr()) };
        if arrivals::clients(netns_cookie).is_some() {
            send(ctx, Event::new(Event::GATE_PORT_WANTED, netns_cookie));
        }
    }
    ALLOW
}
