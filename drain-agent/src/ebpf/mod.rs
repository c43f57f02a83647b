//! The user side of `drain-ebpf`. Where there is a bpffs it is pinned, and counts on while the agent restarts.

mod bind_watch;
mod btf;
mod filters;
mod gate_maps;
mod link;
mod load;
mod maps;
mod object;
mod pins;
mod shield;
mod shifter;
mod syscall;
mod tc;

pub use bind_watch::BindWatch;
pub use btf::kernel_offsets;
pub use filters::Filters;
pub use gate_maps::GateMaps;
pub use load::{Attachable, Loaded, Programs, Setup, has_loop, load};
pub use maps::Maps;
pub use pins::Pins;
pub use shield::Shield;
pub use shifter::attach_shifter;
pub use tc::{Found, IfPresent};
