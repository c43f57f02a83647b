//! Named network namespaces, as a runtime makes them.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    thread,
};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, setns, unshare},
};

use crate::shell::sh;

#[derive(Clone)]
pub struct Netns(PathBuf);

impl Netns {
    pub fn create(name: &str) -> Self {
        let path = Path::new("/run/netns").join(name);
        File::create(&path).unwrap();
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            mount(
                Some("/proc/thread-self/ns/net"),
                &path,
                None::<&str>,
                MsFlags::MS_BIND,
                None::<&str>,
            )
            .unwrap();
            skip_duplicate_address_detection();
        };
        thread::scope(|scope| scope.spawn(make).join()).unwrap();
        Self(path)
    }

    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Runs `work` with this thread inside. Sockets, threads and processes that it makes stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let home = File::open("/proc/thread-self/ns/net").unwrap();
        setns(File::open(&self.0).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        let result = work();
        setns(home, CloneFlags::CLONE_NEWNET).unwrap();
        result
    }

    pub fn sh(&self, script: impl AsRef<str>) -> String {
        self.enter(|| sh(script))
    }

    pub fn remove(&self) {
        umount2(&self.0, MntFlags::MNT_DETACH).unwrap();
        fs::remove_file(&self.0).unwrap();
    }
}

/// Sets a sysctl of this thread's netns.
pub fn sysctl(name: &str, value: &str) {
    fs::write(Path::new("/proc/sys/net").join(name), value).unwrap();
}

pub fn skip_duplicate_address_detection() {
    sysctl("ipv6/conf/all/accept_dad", "0");
    sysctl("ipv6/conf/default/accept_dad", "0");
}
