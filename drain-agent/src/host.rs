//! What the agent needs from the host. Each error says how to get it.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use aya::util::KernelVersion;
use drain_api::flow::State;
use drain_core::{diag::Diag, netns};
use nix::sys::statfs::{BPF_FS_MAGIC, CGROUP2_SUPER_MAGIC, FsType, statfs};

/// Some distributions backport the helpers, so the version is to blame only if nothing `has_loaded`.
pub fn kernel(has_loaded: bool) -> anyhow::Result<String> {
    let version = KernelVersion::current().context("cannot read the kernel's version")?;
    ensure!(
        has_loaded || version >= KernelVersion::new(5, 15, 0),
        "nothing is loaded, and Linux {version} is too old unless it has the eBPF helpers of 5.15: \
         the agent's log says whether it does"
    );
    Ok(format!("Linux {version}"))
}

pub fn capabilities() -> anyhow::Result<()> {
    const NEEDED: [(u32, &str); 2] = [(21, "CAP_SYS_ADMIN"), (12, "CAP_NET_ADMIN")];

    let status =
        std::fs::read_to_string("/proc/self/status").context("cannot read /proc: mount it")?;
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    for (bit, name) in NEEDED {
        ensure!(
            mask.unwrap_or(0) >> bit & 1 == 1,
            "{name} is missing: run as root, or add it to the container"
        );
    }
    Ok(())
}

pub fn sock_diag() -> anyhow::Result<()> {
    let snapshot = Diag::open().and_then(|mut diag| diag.snapshot(&[State::TimeWait]));
    snapshot.map(drop).context(
        "the kernel does not list TCP sockets, so DEL can hold nothing: run `modprobe tcp_diag`, \
         or use a kernel built with CONFIG_INET_DIAG",
    )
}

pub fn sock_destroy() -> anyhow::Result<()> {
    let can_destroy = Diag::open().and_then(|mut diag| diag.can_destroy());
    ensure!(
        can_destroy.context("cannot try SOCK_DESTROY")?,
        "the kernel lacks CONFIG_INET_DIAG_DESTROY: a pod whose firewall drops our resets leaves \
         its clients hanging. Holds work as usual"
    );
    Ok(())
}

/// What the plugin's DEL needs of the kernel. With less it would let every pod go at once.
pub fn plugin_can_hold() -> anyhow::Result<()> {
    netns::current_cookie()
        .context("the kernel has no netns cookies, so DEL can hold nothing: it takes Linux 5.14")?;
    sock_diag()
}

/// The cgroup v2 at `given`, or beneath it on a hybrid host. By default, the host's root.
pub fn cgroup(given: Option<&Path>) -> anyhow::Result<PathBuf> {
    let base = given.unwrap_or(Path::new("/sys/fs/cgroup"));
    let Some(found) = [base.to_owned(), base.join("unified")]
        .into_iter()
        .find(|dir| is_on(dir, CGROUP2_SUPER_MAGIC))
    else {
        bail!(
            "there is no cgroup v2 at {}: mount one with `mount -t cgroup2 none DIR` and pass --cgroup DIR",
            base.display()
        );
    };
    // Only the true root lacks this file.
    if given.is_none() && found.join("cgroup.type").exists() {
        bail!(
            "{} shows only this container's cgroup: mount the host's /sys/fs/cgroup and name it with --cgroup",
            found.display()
        );
    }
    Ok(found)
}

pub fn bpffs(pin_dir: &Path) -> anyhow::Result<()> {
    ensure!(
        pin_dir.ancestors().find(|dir| dir.exists()).is_some_and(|dir| is_on(dir, BPF_FS_MAGIC)),
        "{} is not on a bpffs, so the eBPF programs are not pinned: while the agent restarts, \
         nothing counts flows or shields pods. Holds go on. To pin them, run \
         `mount -t bpf bpf /sys/fs/bpf` on the host, or pass another --pin-dir",
        pin_dir.display()
    );
    Ok(())
}

fn is_on(path: &Path, filesystem: FsType) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == filesystem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_directory_is_refused_with_the_remedy() {
        let dir = tempfile::tempdir().unwrap();
        assert!(cgroup(Some(dir.path())).unwrap_err().to_string().contains("mount -t cgroup2"));
        assert!(bpffs(&dir.path().join("pins")).unwrap_err().to_string().contains("mount -t bpf"));
    }
}
