//! The shifter: it inserts a GOAWAY or a header where a marked copy of a segment says, and from then
//! on keeps the connection's sequence numbers apart on the wire. `drain_wire::shift` has the arithmetic.
//!
//! It stands between the gate's filters and the wire. To take it away, or to lose an entry, would
//! corrupt streams. So each pod has programs and a map of its own, which nothing pins, replaces or
//! removes: they go with its interface. A segment that cannot be changed is dropped.

#![no_std]
#![no_main]
#![allow(non_upper_case_globals)]

/// What it shares with the filters, which use more of it.
#[allow(dead_code)]
#[path = "../programs"]
mod shared {
    pub mod address;
    pub mod marks;
    pub mod packet;
    pub mod segment;
}
mod edit;
mod sack;

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST, TC_ACT_SHOT},
    btf_maps::HashMap,
    helpers::bpf_sk_fullsock,
    macros::{btf_map, classifier},
    programs::TcContext,
};
use drain_ebpf::Tuple;
use drain_wire::shift::{Change, MOST_BEFORE, Outgoing, Shift, Text};

use self::{
    edit::Editable,
    shared::{
        address,
        marks::{self, Mark},
        packet::{self, NEXT},
        segment::{self, ACK, FIN, RST, SYN, Segment},
    },
};

/// By the tuple as the pod sends it, because an entry must outlive its socket. Nothing is evicted:
/// when it is full, nothing more is inserted.
#[btf_map]
static drain_shifts: HashMap<Tuple, Shift, 16384, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

#[classifier]
pub fn drain_shift_out(ctx: TcContext) -> i32 {
    Editable::parse(&ctx).map_or(NEXT, |editable| verdict(send(&ctx, &editable)))
}

#[classifier]
pub fn drain_shift_in(ctx: TcContext) -> i32 {
    Editable::parse(&ctx).map_or(NEXT, |editable| verdict(receive(&ctx, &editable)))
}

#[inline(always)]
fn send(ctx: &TcContext, editable: &Editable) -> Option<()> {
    let segment @ &Segment { seq, flags, .. } = &editable.segment;
    if flags & SYN != 0 {
        // The tuple has a new connection.
        let _ = drain_shifts.remove(segment.tuple);
        return Some(());
    }
    if let Some(wanted) = wanted_of_copy(ctx) {
        return lead(ctx, editable, wanted);
    }
    let Some(shift) = shift_of(&segment.tuple).filter(|_| !is_forged(ctx, segment)) else {
        return Some(());
    };
    let (is_fin, is_reset) = (flags & FIN != 0, flags & RST != 0);
    match shift.send(Outgoing { seq, length: editable.longest_payload(), is_fin, is_reset }) {
        Change::Keep => Some(()),
        Change::Trim(length) => editable.trim(ctx, length),
        Change::Renumber(new) => editable.set_seq(ctx, new),
        Change::Lead { seq, before } => {
            marks::send_copy(ctx, Mark::Copy);
            editable.follow_lead(ctx, shift.text(), before)?;
            editable.set_seq(ctx, seq)
        }
    }
}

/// For a marked copy: what to insert after how many of its bytes, if there is no shift yet.
#[inline(always)]
fn wanted_of_copy(ctx: &TcContext) -> Option<(Text, u32)> {
    // SAFETY: the kernel passes a valid context.
    let (socket, before) = unsafe { ((*ctx.skb.skb).__bindgen_anon_2.sk, (*ctx.skb.skb).cb[1]) };
    if !socket.is_null() {
        None
    } else if Mark::Header.is_on(ctx) {
        Some((Text::Header, before))
    } else {
        Mark::Copy.is_on(ctx).then_some((Text::Goaway, 0))
    }
}

/// A shift begins only once its first lead has been made, so one that was lost can be made again.
#[inline(always)]
fn lead(ctx: &TcContext, editable: &Editable, wanted: (Text, u32)) -> Option<()> {
    let Segment { tuple, seq, payload_len, .. } = editable.segment;
    let of = |shift: &Shift| Some((shift.text(), shift.bytes_before(seq)?));
    let (text, before) = shift_of(&tuple).map_or(Some(wanted), of)?;
    if before > payload_len.min(MOST_BEFORE) {
        return None;
    }
    editable.make_lead(ctx, text, before)?;
    let shift = Shift::new(text, seq.wrapping_add(before));
    let _ = drain_shifts.insert(tuple, shift, BPF_NOEXIST.into());
    (of(shift_of(&tuple)?)? == (text, before)).then_some(())
}

#[inline(always)]
fn receive(ctx: &TcContext, editable: &Editable) -> Option<()> {
    let segment = &editable.segment;
    let has_ack = segment.flags & (SYN | ACK) == ACK;
    let Some(shift) = shift_of(&segment.tuple.reversed()).filter(|_| has_ack) else {
        return Some(());
    };
    editable.set_ack(ctx, shift.acknowledge(segment.ack))?;
    if shift.is_acknowledged() {
        Mark::Told.put_on(ctx);
    }
    sack::unshift(ctx, segment, shift)
}

/// The hold forges segments from those that it overhears on the wire, so they are shifted already.
/// The kernel's own resets for IPv4 come from a raw socket too, whose protocol is TCP.
#[inline(always)]
fn is_forged(ctx: &TcContext, segment: &Segment) -> bool {
    const SOCK_RAW: u32 = 3;
    const IPPROTO_RAW: u32 = 255;

    // SAFETY: the kernel passes a valid context.
    let socket = unsafe { (*ctx.skb.skb).__bindgen_anon_2.sk };
    if socket.is_null() {
        return false;
    }
    // SAFETY: the packet holds a reference to its socket. The helper gives null for a partial one.
    let full = unsafe { bpf_sk_fullsock(socket).as_ref() };
    full.is_some_and(|it| it.type_ == SOCK_RAW && (it.protocol == IPPROTO_RAW || !segment.is_v4))
}

#[inline(always)]
fn shift_of(tuple: &Tuple) -> Option<&'static Shift> {
    // SAFETY: RCU keeps the value until the program returns, and it is made of shared cells.
    unsafe { drain_shifts.get(tuple) }
}

#[inline(always)]
fn verdict(changed: Option<()>) -> i32 {
    changed.map_or(TC_ACT_SHOT, |()| NEXT)
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}
