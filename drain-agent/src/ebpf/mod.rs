//! The user side of `drain-ebpf`. Where there is a bpffs it is pinned, and counts on while the agent restarts.

mod btf;
mod clsact;
mod filters;
mod gate_maps;
mod link;
mod load;
mod maps;
mod pins;
mod shield;
mod shifter;
mod syscall;
mod tcx;

pub use btf::kernel_offsets;
pub use filters::{Filters, Found, Job};
pub use gate_maps::GateMaps;
pub use load::{Loaded, Programs, Setup, has_loop, load};
pub use maps::Maps;
pub use pins::Pins;
pub use shield::{Place, Shield, ShieldJob};
