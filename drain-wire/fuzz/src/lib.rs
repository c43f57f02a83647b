//! What each fuzz target checks. The inputs in `seeds/` start the fuzzer off, and are tests too.

pub mod http1;
pub mod http2;
mod reference;
pub mod shift;
pub mod tables;
