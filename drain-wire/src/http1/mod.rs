//! Follows the framing of HTTP/1 in both directions of a connection, and skips bodies unread.

mod line;
mod monitoring;
mod patch;
mod reader;
mod state;

pub use self::{
    monitoring::ScrapePath,
    patch::{Chance, Patch},
    state::{Http1State, Received, Stage},
};
