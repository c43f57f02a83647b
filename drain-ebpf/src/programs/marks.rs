//! What the filters and the shifter tell each other of one packet. Each pod keeps its shifter through
//! upgrades of the filters, so these values must never change.

use aya_ebpf::{helpers::bpf_clone_redirect, programs::TcContext};

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Mark {
    None = 0,
    /// A copy of an outgoing segment, to be made into its lead. The first begins a GOAWAY's shift.
    Copy = 0x60a3_a717,
    /// An incoming segment from a peer that has what was inserted.
    Told = 0x60a3_a718,
    /// A copy that begins a header's shift. The shifter of version 0.3.0 passes it on as it is.
    Header = 0x60a3_a719,
}

impl Mark {
    #[inline(always)]
    pub fn is_on(self, ctx: &TcContext) -> bool {
        // SAFETY: the kernel passes a valid context.
        unsafe { (*ctx.skb.skb).cb[0] == self as u32 }
    }

    #[inline(always)]
    pub fn put_on(self, ctx: &TcContext) {
        // SAFETY: as above. These words of it are for programs to use.
        unsafe { (*ctx.skb.skb).cb[0] = self as u32 };
    }
}

/// The copy has no socket, and has been through all egress programs when this returns. Where there is
/// no shifter, it is a harmless duplicate.
#[inline(always)]
pub fn send_copy(ctx: &TcContext, mark: Mark) {
    mark.put_on(ctx);
    // SAFETY: the helper takes this context, and no packet pointer is held across it.
    unsafe { bpf_clone_redirect(ctx.skb.skb, (*ctx.skb.skb).ifindex, 0) };
    Mark::None.put_on(ctx);
}

/// The header goes after the first `before` bytes of the segment's payload.
#[inline(always)]
pub fn ask_for_header(ctx: &TcContext, before: u32) {
    // SAFETY: the kernel passes a valid context, and these words of it are for programs to use.
    unsafe { (*ctx.skb.skb).cb[1] = before };
    send_copy(ctx, Mark::Header);
}
