//! A network namespace as an owned descriptor with an identity.

use std::{
    fs::{self, File},
    io,
    os::unix::{
        fs::{MetadataExt, OpenOptionsExt},
        net::UnixDatagram,
    },
    path::Path,
};

use nix::{
    errno::Errno,
    getsockopt_impl, libc,
    sched::{CloneFlags, setns},
    sockopt_impl,
    sys::{
        socket::getsockopt,
        statfs::{NSFS_MAGIC, statfs},
    },
};

sockopt_impl!(NetnsCookie, GetOnly, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, u64);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is gone")]
    Gone,
    #[error("it is not a network namespace")]
    NotNetns,
    #[error("it is the host's own network namespace")]
    Host,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::ENOENT | Errno::ENOTDIR => Self::Gone,
            errno => Self::Io(errno.into()),
        }
    }
}

/// A pod's netns. The descriptor keeps the namespace alive, so keep this briefly.
#[derive(Debug)]
pub struct Netns {
    file: File,
    cookie: u64,
}

impl Netns {
    pub fn open(path: &Path) -> Result<Self, Error> {
        // Checked first, because merely opening a device or a FIFO can block or act.
        if statfs(path)?.filesystem_type() != NSFS_MAGIC {
            return Err(Error::NotNetns);
        }
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let cookie = match visit(&file, current_cookie) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Err(Error::NotNetns),
            result => Ok(result?),
        }?;
        let inode = file.metadata()?.ino();
        let is_inits = fs::metadata("/proc/1/ns/net").is_ok_and(|init| init.ino() == inode);
        if is_inits || cookie == current_cookie()? {
            return Err(Error::Host);
        }
        Ok(Self { file, cookie })
    }

    /// Opens a netns that was seen before. Paths and inode numbers are reused; cookies are not.
    pub fn reopen(path: &Path, cookie: u64) -> Result<Self, Error> {
        match Self::open(path) {
            Ok(netns) if netns.cookie == cookie => Ok(netns),
            Err(Error::Io(error)) => Err(Error::Io(error)),
            _ => Err(Error::Gone),
        }
    }

    /// Whether a netns that was seen before is surely gone. One that cannot be opened may not be.
    pub fn is_gone(path: &Path, cookie: u64) -> bool {
        matches!(Self::reopen(path, cookie), Err(Error::Gone))
    }

    pub fn cookie(&self) -> u64 {
        self.cookie
    }

    /// Runs `work` with this thread inside the netns. Sockets that it opens stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        visit(&self.file, work)
    }
}

fn visit<T>(target: &File, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    /// Brings the thread back, even when `work` panics.
    struct Home(File);

    impl Drop for Home {
        fn drop(&mut self) {
            if setns(&self.0, CloneFlags::CLONE_NEWNET).is_err() {
                // Going on would do the host's work inside a pod.
                std::process::abort();
            }
        }
    }

    let home = File::open("/proc/thread-self/ns/net")?;
    setns(target, CloneFlags::CLONE_NEWNET)?;
    let _home = Home(home);
    work()
}

/// The cookie of this thread's netns, by which eBPF knows it.
pub fn current_cookie() -> io::Result<u64> {
    Ok(getsockopt(&UnixDatagram::unbound()?, NetnsCookie)?)
}
