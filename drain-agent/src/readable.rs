//! Waits, on the runtime, for a descriptor that some other type reads.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use tokio::io::{Interest, unix::AsyncFd};

pub struct Readable(AsyncFd<OwnedFd>);

impl Readable {
    pub fn new(source: &impl AsFd) -> io::Result<Self> {
        let own = source.as_fd().try_clone_to_owned()?;
        // SAFETY: the `AsyncFd` owns this descriptor, so it stays open and the same.
        Ok(Self(unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }?))
    }

    /// The caller must then read all that there is, or it will not be woken for the rest.
    pub async fn wait(&self) -> io::Result<()> {
        self.0.readable().await.map(|mut ready| ready.clear_ready())
    }
}
