//! When a preStop hook is answered, and why. Pure: the caller reads the kernel and the clock.
//!
//! Each time it looks, the agent gives a [`Reading`] to the hook's [`Wait`]. `snapshot.rs` keeps what
//! counts of that, and `safe.rs` or [`quiet`] judges it. `added.rs` ends a wait that the pod did not have before.
//! `moving.rs` says which clients to move meanwhile.

mod added;
mod call;
mod failures;
mod http;
mod look;
mod moving;
mod proxy;
pub mod quiet;
mod safe;
mod selector;
mod snapshot;
mod stayed;
mod timing;
mod traffic;
mod wait;

pub use self::{
    call::{HookCall, HookFacts},
    failures::{Failures, Scope},
    http::{Http, Http2},
    moving::{Moves, Poke, Shifter},
    selector::ArrivalSelector,
    snapshot::Reading,
    wait::{Answered, Next, Wait},
};
