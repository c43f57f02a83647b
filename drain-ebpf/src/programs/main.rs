//! The kernel side of cni-drain.

#![no_std]
#![no_main]
// The BPF target has no atomic read-modify-write in `core::sync`.
#![feature(core_intrinsics)]
#![allow(internal_features)]

mod address;
mod arrivals;
mod close;
mod count;
mod datagram;
mod endings;
mod fallback_sleep;
mod filters;
mod gate_port;
mod goaway;
mod http1;
mod http2;
mod kernel;
mod maps;
mod marks;
mod origin;
mod packet;
mod payload;
mod ports;
mod proxy;
mod refusals;
mod segment;
mod shield;
mod sockets;
mod terminating;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}
