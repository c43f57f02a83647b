//! Follows the frames of cleartext HTTP/2 in both directions of a connection. It reads their headers,
//! and skips what they carry.

mod frame;
mod goaway;
mod library;
mod reader;
mod state;
mod streams;
mod v1;

pub use self::{
    goaway::HIDDEN_KIND,
    state::{Http2State, LEAST_AGE_NS, Passage, Sent},
    streams::{MOST_STREAMS, OpenStreams},
    v1::Http2StateV1,
};
