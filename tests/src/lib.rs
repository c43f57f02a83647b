//! The harness for the black-box tests, the demo and the benchmarks.
//!
//! Everything runs inside [`isolated`]: namespaces and cgroups of its own, with no route out.
//! Failures panic, as they should in a test.

pub mod agent;
pub mod bpf;
pub mod cilium;
pub mod clients;
pub mod cluster;
pub mod cni;
pub mod crowd;
pub mod datapath;
pub mod debian;
pub mod exchanges;
pub mod filters;
pub mod gate;
pub mod http;
pub mod http2;
pub mod instruments;
mod isolation;
pub mod lab;
pub mod load;
pub mod mesh;
pub mod netns;
pub mod nginx;
pub mod nri;
pub mod peers;
pub mod posts;
pub mod shell;
pub mod traffic;

pub use isolation::{cgroup, enter_cgroup, isolated, isolated_program, memory_cgroup};
