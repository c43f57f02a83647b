//! Does to the root cgroup and to its conflist what Cilium's agent does, by `pkg/socketlb/cgroup.go`
//! and `daemon/cmd/cni/config.go`.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle},
};

use aya::programs::loaded_programs;
use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::inotify::{AddWatchFlags, InitFlags, Inotify},
};

use crate::{bpf, cgroup};

/// `bind`, `connect`, `post_bind`, `sendmsg`, `recvmsg` and `getpeername` of both families, and
/// `sock_release`.
const SOCKET_HOOKS: [u32; 13] = [8, 9, 10, 11, 12, 13, 14, 15, 19, 20, 29, 30, 34];

/// Detaches every program from those hooks of the root cgroup. At an error no pod gets a network.
pub fn start_datapath() -> io::Result<()> {
    let root = File::open(cgroup())?;
    for hook in SOCKET_HOOKS {
        let attached = bpf::attached(root.as_fd(), hook)?;
        for program in loaded_programs().flatten().filter(|one| attached.contains(&one.id())) {
            let program = program.fd().unwrap();
            let fds = [root.as_raw_fd(), program.as_fd().as_raw_fd()].map(i32::cast_unsigned);
            bpf::command(bpf::PROG_DETACH, &mut [fds[0], fds[1], hook])?;
        }
    }
    Ok(())
}

/// With `cni.exclusive=true`. It stops when it is dropped.
pub struct Cilium {
    writes: Arc<AtomicUsize>,
    has_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Cilium {
    pub fn start(conflist: impl Into<PathBuf>, text: &str) -> Self {
        start_datapath().expect("Cilium's datapath");
        let (conflist, text) = (conflist.into(), text.to_owned());
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
        let changes = AddWatchFlags::IN_MODIFY
            | AddWatchFlags::IN_MOVE
            | AddWatchFlags::IN_CREATE
            | AddWatchFlags::IN_DELETE
            | AddWatchFlags::IN_ATTRIB;
        inotify.add_watch(conflist.parent().unwrap(), changes).unwrap();
        restore(&conflist, &text);
        let (writes, has_stopped) = (Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        let (count, stop) = (writes.clone(), has_stopped.clone());
        let thread = thread::spawn(move || {
            while !stop.load(Ordering::Relaxed) {
                let _ = poll(&mut [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)], 50u8);
                if inotify.read_events().is_ok() && restore(&conflist, &text) {
                    count.fetch_add(1, Ordering::Relaxed);
                }
            }
        });
        Self { writes, has_stopped, thread: Some(thread) }
    }

    /// How often it has put its file back since it started.
    pub fn restores(&self) -> usize {
        self.writes.load(Ordering::Relaxed)
    }
}

impl Drop for Cilium {
    fn drop(&mut self) {
        self.has_stopped.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Says whether the file had to be written. Every other config is renamed.
fn restore(conflist: &Path, text: &str) -> bool {
    let is_changed = fs::read_to_string(conflist).ok().as_deref() != Some(text);
    if is_changed {
        let draft = conflist.with_file_name(".05-cilium.conflist123");
        fs::write(&draft, text).and_then(|()| fs::rename(draft, conflist)).unwrap();
    }
    for path in fs::read_dir(conflist.parent().unwrap()).unwrap().flatten().map(|one| one.path()) {
        let is_config =
            ["conf", "conflist", "json"].iter().any(|end| path.extension() == Some(end.as_ref()));
        if is_config && path != conflist && !path.is_dir() {
            fs::rename(&path, path.with_added_extension("cilium_bak")).unwrap();
        }
    }
    is_changed
}
