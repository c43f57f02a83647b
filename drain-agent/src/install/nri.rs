//! Notices an NRI plugin that connects to containerd during a hold.
//!
//! containerd then waits for a lock that each DEL holds, and until it has that, it starts and stops no
//! container. Nothing announces the connection, so it is looked for while holds run.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use drain_core::{
    netlink::{NETLINK_SOCK_DIAG, Netlink, RawRequest, find_attribute},
    netns::Netns,
};
use nix::libc;
use tokio::{sync::watch, task, time};

const PERIOD: Duration = Duration::from_millis(500);

/// Calls `connected` for each time that a plugin connects while `is_holding`. Never returns.
pub async fn watch_plugins(
    netns_dir: PathBuf,
    mut is_holding: watch::Receiver<bool>,
    connected: impl Fn(),
) {
    let look = async || {
        let netns_dir = netns_dir.clone();
        task::spawn_blocking(move || connections(&netns_dir)).await.ok().flatten()
    };
    while is_holding.wait_for(|&is_holding| is_holding).await.is_ok() {
        let mut before = None;
        while *is_holding.borrow() {
            let now = look().await;
            if now.as_ref().zip(before.as_ref()).is_some_and(|(now, before)| !now.is_subset(before))
            {
                connected();
            }
            before = now;
            let _ = time::timeout(PERIOD, is_holding.wait_for(|&is_holding| !is_holding)).await;
        }
    }
    std::future::pending().await
}

/// The cookies of the runtime's ends of its plugins' connections. `None` on a node with no NRI.
fn connections(netns_dir: &Path) -> Option<BTreeSet<[u8; 8]>> {
    let mut sockets = named_sockets().ok()?;
    // A pod can give its own socket that name, but not the same file.
    let file = sockets.iter().find(|socket| socket.is_listener)?.file;
    // The kernel puts both ends of a connection into the netns of the one that dialled.
    for entry in fs::read_dir(netns_dir).into_iter().flatten().flatten() {
        let found =
            Netns::open(&entry.path()).ok().and_then(|netns| netns.enter(named_sockets).ok());
        sockets.extend(found.unwrap_or_default());
    }
    let accepted = sockets.iter().filter(|socket| socket.file == file && !socket.is_listener);
    Some(accepted.map(|socket| socket.cookie).collect())
}

struct Socket {
    cookie: [u8; 8],
    /// Its inode and device.
    file: [u8; 8],
    is_listener: bool,
}

/// The unix sockets of this thread's netns that have the name of NRI's.
fn named_sockets() -> io::Result<Vec<Socket>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const SHOW_NAME_AND_FILE: u32 = 0b11;
    const NAME: u16 = 0;
    const FILE: u16 = 1;
    const LISTEN: u8 = 10;

    // `struct unix_diag_req`: the family, the states, any inode, what to show, and any cookie.
    let words = [libc::AF_UNIX as u32, u32::MAX, 0, SHOW_NAME_AND_FILE, 0, 0];
    let payload = words.map(u32::to_le_bytes).concat();
    let parse = |message: &[u8]| {
        let (header, attributes) = message.split_first_chunk::<16>()?;
        let name = find_attribute(attributes, &[NAME])?.split(|&byte| byte == 0).next()?;
        name.ends_with(b"/nri.sock").then_some(())?;
        let file = *find_attribute(attributes, &[FILE])?.first_chunk()?;
        Some(Socket { cookie: *header.last_chunk()?, file, is_listener: header[2] == LISTEN })
    };
    let (request, mut found) = (RawRequest { kind: SOCK_DIAG_BY_FAMILY, payload }, Vec::new());
    Netlink::open(NETLINK_SOCK_DIAG)?.dump(request, |message| {
        found.extend(parse(message));
        Ok(())
    })?;
    Ok(found)
}
