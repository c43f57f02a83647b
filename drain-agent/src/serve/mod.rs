//! A unix socket for the plugin and the command line, and read-only HTTP.

pub mod http;
pub mod socket;
