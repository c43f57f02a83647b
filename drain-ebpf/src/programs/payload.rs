//! Has a connection's state read a segment's payload, step by step.

use core::ffi::c_void;

use aya_ebpf::{
    Global,
    bindings::__sk_buff,
    helpers::{bpf_loop, bpf_skb_load_bytes},
    programs::TcContext,
};
use drain_wire::{
    payload::{Payload, Window},
    shared::opaque,
};

use crate::segment::Segment;

/// Whether the kernel has `bpf_loop`, from Linux 5.17. If not, the verifier drops all that reads HTTP.
#[unsafe(no_mangle)]
pub static HAS_LOOP: Global<u8> = Global::new(0);

/// The steps change only the state, which the verifier does not track, so it checks one pass.
#[repr(C)]
pub struct Reading<'a, S> {
    pub skb: *mut __sk_buff,
    pub state: &'a S,
    pub seq: u32,
    pub start: u32,
    pub length: u32,
}

/// Gives 1 when there is no other.
pub type Step<S> = extern "C" fn(u64, &Reading<'_, S>) -> u64;

/// Defines the [`Step`] `$name` from `$body`, which says whether there may be another.
///
/// The body goes into the global function `$global`. Inside the loop the verifier would check it
/// again for each path that leads there, and some kernels keep all of those states in memory.
macro_rules! step {
    ($name:ident, $global:ident, |$reading:ident: $state:ty| $body:expr) => {
        extern "C" fn $name(_: u64, reading: &Reading<'_, $state>) -> u64 {
            let &Reading { skb, state, seq, start, length } = reading;
            // SAFETY: these are the fields of a `Reading`.
            let has_more = unsafe { $global(skb, state, seq, start, length) };
            // The compiler knows that this is 0 or 1, and the verifier does not.
            (drain_wire::shared::opaque(has_more) == 0).into()
        }

        /// # Safety
        ///
        /// `skb` is the program's context, and `state` is null or valid for the call.
        #[unsafe(no_mangle)]
        #[inline(never)]
        unsafe extern "C" fn $global(
            skb: *mut aya_ebpf::bindings::__sk_buff,
            state: *const $state,
            seq: u32,
            start: u32,
            length: u32,
        ) -> i32 {
            // SAFETY: by the caller's promise.
            let state = unsafe { state.as_ref() };
            // Old kernels check and keep a global function even if nothing calls it.
            let Some(state) = state.filter(|_| $crate::payload::HAS_LOOP.load() != 0) else {
                return 0;
            };
            let $reading = &Reading { skb, state, seq, start, length };
            bool::into($body)
        }
    };
}
pub(crate) use step;

/// Says whether `most_steps` were enough.
#[inline(always)]
pub fn read<S>(
    ctx: &TcContext,
    segment: &Segment,
    state: &S,
    step: Step<S>,
    most_steps: u32,
) -> bool {
    let (seq, start, length) = (segment.seq, segment.payload_start(), segment.payload_len);
    let mut reading = Reading { skb: ctx.skb.skb, state, seq, start, length };
    // SAFETY: the helper calls `step` with `reading`, which outlives the call.
    let steps = unsafe { bpf_loop(most_steps, step as *mut c_void, (&raw mut reading).cast(), 0) };
    steps < most_steps.into()
}

impl<S> Payload for Reading<'_, S> {
    #[inline(always)]
    fn seq(&self) -> u32 {
        self.seq
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        self.length
    }

    #[inline(always)]
    fn copy<const WORDS: usize>(
        &self,
        offset: u32,
        length: u32,
        window: &Window<WORDS>,
        at: u32,
    ) -> bool {
        let size = size_of_val(window) as u32;
        // The compiler knows these bounds. It must not leave them out, or the verifier would not.
        let (at, last) = (opaque(at), opaque(length - 1));
        let to = window.as_ptr().cast::<u8>().wrapping_add((at % size) as usize).cast_mut();
        let (from, length) = (self.start + offset, last % size + 1);
        // SAFETY: the bytes fit, by the trait's promise. The window is made of cells, which only the
        // holder of its direction's lock uses.
        unsafe { bpf_skb_load_bytes(self.skb.cast(), from, to.cast(), length) == 0 }
    }
}
