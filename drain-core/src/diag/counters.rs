//! A netns's own TCP counters, which often make a walk of the whole node's socket table needless.

use std::{fs::File, os::unix::fs::FileExt};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sockets {
    /// Listeners and connections, orphans included.
    pub open: u64,
    /// In TIME_WAIT, or closed and in FIN_WAIT2.
    pub closed: u64,
}

/// Reads the netns in which it was opened.
pub struct Sockstat(Option<[File; 2]>);

impl Sockstat {
    pub fn open() -> Self {
        Self(open("sockstat").zip(open("sockstat6")).map(Into::into))
    }

    /// `None` in doubt.
    pub fn read(&self) -> Option<Sockets> {
        let once = || {
            let [v4, v6] = self.0.as_ref()?.each_ref().map(read::<512>);
            let open = number_after(&v4, "TCP:", "inuse")? + number_after(&v6, "TCP6:", "inuse")?;
            Some(Sockets { open, closed: number_after(&v4, "TCP:", "tw")? })
        };
        // The kernel adds up one counter for each CPU, and a socket that comes and goes
        // meanwhile can take one off the sum. Hence two readings.
        once().filter(|first| once() == Some(*first))
    }
}

/// The counters only ever grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpCounters {
    /// Connections made and accepted.
    pub opened: u64,
    pub accepted: u64,
    /// Connections that ended from ESTABLISHED or CLOSE_WAIT, and so with no orderly close.
    pub aborted: u64,
}

/// Reads the netns in which it was opened.
pub struct Snmp(Option<File>);

impl Snmp {
    pub fn open() -> Self {
        Self(open("snmp"))
    }

    pub fn read(&self) -> Option<TcpCounters> {
        let page = read::<4096>(self.0.as_ref()?);
        let mut lines =
            page.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
        let columns: Vec<_> = lines.next()?.zip(lines.next()?).collect();
        let get = |name| columns.iter().find(|(column, _)| *column == name)?.1.parse::<u64>().ok();
        Some(TcpCounters {
            opened: get("ActiveOpens")? + get("PassiveOpens")?,
            accepted: get("PassiveOpens")?,
            aborted: get("EstabResets")?,
        })
    }
}

fn open(name: &str) -> Option<File> {
    File::open(format!("/proc/thread-self/net/{name}")).ok()
}

fn read<const BYTES: usize>(file: &File) -> String {
    let mut page = [0; BYTES];
    let length = file.read_at(&mut page, 0).unwrap_or(0);
    String::from_utf8_lossy(&page[..length]).into_owned()
}

fn number_after(page: &str, line_start: &str, word: &str) -> Option<u64> {
    let line = page.lines().find(|line| line.starts_with(line_start))?;
    line.split(' ').skip_while(|&found| found != word).nth(1)?.parse().ok()
}
