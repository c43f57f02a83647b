//! Tells that a netns has no TCP socket, without a walk of the whole node's socket table.

use std::{fs::File, os::unix::fs::FileExt};

/// Reads the netns in which it was opened.
pub struct Sockstat(Option<[File; 2]>);

impl Sockstat {
    pub fn open() -> Self {
        let open = |name| File::open(format!("/proc/thread-self/net/{name}")).ok();
        Self(open("sockstat").zip(open("sockstat6")).map(Into::into))
    }

    /// Orphans count; sockets in TIME_WAIT do not. In doubt, `false`.
    pub fn is_empty(&self) -> bool {
        // The kernel adds up one counter for each CPU, and a socket that comes and goes
        // meanwhile can take one off the sum. Hence two readings.
        self.0.as_ref().is_some_and(|files| files.iter().chain(files).all(shows_no_tcp))
    }
}

fn shows_no_tcp(file: &File) -> bool {
    let mut page = [0; 512];
    let length = file.read_at(&mut page, 0).unwrap_or(0);
    let is_zero = |line: &str| {
        matches!(line.split(' ').take(3).collect::<Vec<_>>()[..], ["TCP:" | "TCP6:", "inuse", "0"])
    };
    String::from_utf8_lossy(&page[..length]).lines().any(is_zero)
}
