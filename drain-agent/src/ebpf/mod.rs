//! The user side of `drain-ebpf`. Where there is a bpffs it is pinned, and counts on while the agent restarts.

mod btf;
mod link;
mod load;
mod maps;
mod pins;
mod shield;

pub use btf::kernel_offsets;
pub use load::{Loaded, Programs, load};
pub use maps::Maps;
pub use pins::Pins;
pub use shield::Shield;
