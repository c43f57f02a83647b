//! Keeps the agent within its cgroup's memory limit, if it has one.
//!
//! What eBPF keeps for each connection is charged to the agent, and stays charged to its pod when the
//! agent is killed. So connections get only what leaves room for a gate to run, and for a restart.

use std::{
    fs, iter,
    path::{Path, PathBuf},
    process,
};

use drain_ebpf::Allowance;

/// For the agent's code, and for a start, during which the verifier is charged to it too.
const RESERVE: u64 = 8 << 20;

/// A gate's reading of its pod may take this part of the limit, and so much for each socket.
const READING_SHARE: u64 = 4;
const BYTES_PER_SOCKET: u64 = 512;

/// About the heap of an agent that is not reading.
const IDLE_HEAP: u64 = 4 << 20;

/// cgroup v1 shows no limit as a very large one.
const NO_LIMIT: u64 = 1 << 62;

/// The names of the limit, the usage, and the heap and the file pages in `memory.stat`, in v2 and in v1.
const FILES: [(&str, &str, [&str; 3]); 2] = [
    ("memory.max", "memory.current", ["anon", "active_file", "inactive_file"]),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ["total_rss", "total_active_file", "total_inactive_file"],
    ),
];

/// The agent's own cgroup and the one above it, which in a cluster is its pod's.
#[derive(Clone)]
pub struct Memory(Vec<PathBuf>);

/// The state of the cgroup that is nearest to its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub limit: u64,
    /// Without file pages, which the kernel can take back.
    used: u64,
    heap: u64,
}

impl Memory {
    /// `root` is the host's cgroup v2. On a hybrid host the memory controller is beside it.
    pub fn find(root: &Path) -> Self {
        let of_v1 = root.with_file_name("memory");
        let root = if root.ends_with("unified") && of_v1.exists() { &of_v1 } else { root };
        let own = cgroup_with(&process::id().to_string(), root);
        let cgroups = own.iter().flat_map(|own| own.ancestors().take(2));
        Self(cgroups.filter(|dir| dir.starts_with(root)).map(Path::to_owned).collect())
    }

    /// `None` with no limit. It is read each time, because a running pod can be resized.
    pub fn usage(&self) -> Option<Usage> {
        let all = self.0.iter().filter_map(|cgroup| Usage::read(cgroup));
        all.min_by_key(|usage| usage.allowance().bytes)
    }

    pub fn allowance(&self) -> Allowance {
        self.usage().map_or(Allowance::UNLIMITED, Usage::allowance)
    }

    /// The most sockets that one reading of a pod may have.
    pub fn most_sockets(&self) -> usize {
        let most = |usage: Usage| (usage.limit / READING_SHARE / BYTES_PER_SOCKET) as usize;
        self.usage().map_or(usize::MAX, most)
    }
}

impl Usage {
    pub fn allowance(self) -> Allowance {
        // What a reading has taken of its share is in `used` already.
        let in_readings = self.heap.saturating_sub(IDLE_HEAP);
        let kept = self.used + RESERVE + (self.limit / READING_SHARE).saturating_sub(in_readings);
        Allowance { bytes: self.limit.saturating_sub(kept).cast_signed() }
    }

    fn read(cgroup: &Path) -> Option<Self> {
        let text = |name| fs::read_to_string(cgroup.join(name)).ok();
        let number = |name| text(name)?.trim().parse::<u64>().ok();
        FILES.into_iter().find_map(|(limit, usage, rows)| {
            let (limit, stat) = (number(limit).filter(|&it| it < NO_LIMIT)?, text("memory.stat")?);
            let [heap, active, inactive] = rows.map(|name| {
                let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
                stat.lines().find_map(value).unwrap_or(0)
            });
            Some(Self { limit, used: number(usage)?.saturating_sub(active + inactive), heap })
        })
    }
}

/// A container cannot read its cgroup's path on the host, but the host's tree lists its processes.
fn cgroup_with(pid: &str, root: &Path) -> Option<PathBuf> {
    let mut unseen = vec![root.to_owned()];
    let mut all = iter::from_fn(|| {
        let cgroup = unseen.pop()?;
        let entries = fs::read_dir(&cgroup).into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        unseen.extend(children.map(|child| child.path()));
        Some(cgroup)
    });
    let has_pid = |pids: String| pids.lines().any(|line| line == pid);
    all.find(|cgroup| fs::read_to_string(cgroup.join("cgroup.procs")).is_ok_and(has_pid))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_reading_takes_nothing_from_new_connections_while_it_keeps_to_its_share() {
        let left = |reading: u64| {
            let (used, heap) = ((30 + reading) * MIB, IDLE_HEAP + reading * MIB);
            Usage { limit: 64 * MIB, used, heap }.allowance().bytes >> 20
        };
        assert_eq!([0, 12, 16, 19].map(left), [10, 10, 10, 7]);
    }

    #[test]
    fn the_tighter_of_the_containers_limit_and_the_pods_counts_and_no_other() {
        let root = tempfile::tempdir().unwrap();
        let make = |path: &str, limit: &str, used: u64, pid: u32| {
            let dir = root.path().join(path);
            fs::create_dir_all(&dir).unwrap();
            let stat = format!("file 1\nactive_file {MIB}\ninactive_file {MIB}\n");
            for (name, text) in [
                ("memory.max", limit.to_owned()),
                ("memory.current", ((used + 2) * MIB).to_string()),
                ("memory.stat", stat),
                ("cgroup.procs", format!("0\n{pid}\n")),
            ] {
                fs::write(dir.join(name), text).unwrap();
            }
        };
        let limit = (64 * MIB).to_string();
        make("pods", &limit, 64, 0);
        make("pods/ours", "max", 30, 0);
        make("pods/ours/agent", "max", 10, process::id());
        let memory = Memory::find(root.path());
        assert_eq!((memory.allowance(), memory.most_sockets()), (Allowance::UNLIMITED, usize::MAX));

        make("pods/ours/agent", &limit, 10, process::id());
        assert_eq!((memory.allowance().bytes, memory.most_sockets()), (30 << 20, 32_768));
        make("pods/ours", &limit, 30, 0);
        assert_eq!(memory.allowance().bytes, 10 << 20);
        make("pods/ours", &limit, 70, 0);
        assert_eq!(memory.allowance().bytes, 0);
    }
}
