//! Runs the caller again as a machine of its own: new PID, mount, network, UTS, IPC and cgroup
//! namespaces. When that process ends, the kernel takes down all that it made.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{self, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::Duration,
};

use nix::sys::{prctl, resource, signal::Signal};

use crate::shell::{eventually, sh};

const INSIDE: &str = "CNI_DRAIN_ISOLATED";
const PREFIX: &str = "cni-drain-test-";
const ROOT: &str = "/sys/fs/cgroup";
const LONGEST_TEST: Duration = Duration::from_secs(900);

/// The cgroup v2 that holds every process of this machine, and no other.
pub fn cgroup() -> PathBuf {
    Path::new(ROOT).join(if is_hybrid() { "unified" } else { "" })
}

/// Moves this process to a child of [`cgroup`], as a pod's processes are in one.
pub fn enter_cgroup(name: &str) {
    sh(format!(
        "cd {}; mkdir -p {name}; echo {} >{name}/cgroup.procs",
        cgroup().display(),
        process::id()
    ));
}

/// A new cgroup with a memory limit. Gives its directory.
pub fn memory_cgroup(name: &str, bytes: usize) -> PathBuf {
    let (root, limit) =
        if is_hybrid() { ("memory", "memory.limit_in_bytes") } else { ("", "memory.max") };
    if !is_hybrid() {
        // Only a cgroup with no processes can hand its controllers down.
        sh(format!(
            "cd {ROOT}; mkdir -p rest; for pid in $(cat cgroup.procs); do echo $pid >rest/cgroup.procs || true; done
            echo +memory >cgroup.subtree_control"
        ));
    }
    let dir = Path::new(ROOT).join(root).join(name);
    fs::create_dir(&dir).and_then(|()| fs::write(dir.join(limit), bytes.to_string())).unwrap();
    dir
}

/// Runs the body of the current test in isolation.
pub fn isolated(scenario: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        thread::spawn(|| {
            // The full soak takes as long as its size makes it.
            thread::sleep(
                LONGEST_TEST * if env::var_os("CNI_DRAIN_SOAK").is_some() { 16 } else { 1 },
            );
            eprintln!("the test is stuck");
            process::exit(1);
        });
        furnish();
        return scenario();
    }
    let name = thread::current().name().expect("a test's thread has its name").to_owned();
    let cgroups = Cgroups::create();
    let output = cgroups
        .rerun()
        .args(["--exact", &name, "--nocapture", "--include-ignored"])
        .output()
        .unwrap();
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    println!("{stdout}{stderr}");
    assert!(output.status.success() && stdout.contains("1 passed"), "{name} failed");
}

/// The same for a program's `main`.
pub fn isolated_program(main: impl FnOnce(), args: &[String]) -> bool {
    if env::var_os(INSIDE).is_some() {
        furnish();
        main();
        process::exit(0);
    }
    Cgroups::create().rerun().args(args).status().unwrap().success()
}

/// One new cgroup in each hierarchy.
struct Cgroups(Vec<PathBuf>);

impl Cgroups {
    fn create() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);

        assert!(nix::unistd::geteuid().is_root(), "this needs root: run it with `cargo xtask`");
        let name = format!("{PREFIX}{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let mut cgroups = Self(Vec::new());
        for (hierarchy, own) in hierarchies() {
            // Under v1 the caller's limits should still apply. Under pure v2 a cgroup that has
            // processes cannot hand controllers down.
            let parent =
                hierarchy.dir().join(if is_hybrid() { own.trim_start_matches('/') } else { "" });
            remove_those_of_killed_runs(&parent);
            let dir = parent.join(&name);
            fs::create_dir(&dir).unwrap_or_else(|error| panic!("{}: {error}", dir.display()));
            for file in
                ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|_| hierarchy.0 == "cpuset")
            {
                fs::write(dir.join(file), fs::read(parent.join(file)).unwrap()).unwrap();
            }
            cgroups.0.push(dir);
        }
        cgroups
    }

    fn rerun(&self) -> Command {
        let join: String = self
            .0
            .iter()
            .map(|dir| format!("echo $$ >'{}/cgroup.procs'\n", dir.display()))
            .collect();
        // The inner shell stays as PID 1, to reap orphans.
        let unshare = r#"exec unshare --net --mount --pid --uts --ipc --cgroup --kill-child --mount-proc sh -c '"$@"; exit' init "$@""#;
        let mut command = Command::new("sh");
        command
            .args(["-ec", &(join + unshare), "isolate"])
            .arg(env::current_exe().unwrap())
            .env(INSIDE, "1")
            .stdin(Stdio::null());
        // SAFETY: `prctl` is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        command
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for dir in &self.0 {
            eventually("the cgroup's removal", || remove_tree(dir));
        }
    }
}

fn remove_tree(dir: &Path) -> bool {
    let children = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    children.filter(|child| child.is_dir()).all(|child| remove_tree(&child))
        && fs::remove_dir(dir).is_ok()
}

fn remove_those_of_killed_runs(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some((owner, _)) = name.strip_prefix(PREFIX).and_then(|rest| rest.split_once('-'))
            && !Path::new("/proc").join(owner).exists()
        {
            remove_tree(&entry.path());
        }
    }
}

/// A hierarchy's controllers, as `/proc/self/cgroup` names them. Empty for v2.
struct Hierarchy(String);

impl Hierarchy {
    fn dir(&self) -> PathBuf {
        if self.0.is_empty() {
            cgroup()
        } else {
            Path::new(ROOT).join(self.0.trim_start_matches("name="))
        }
    }
}

fn hierarchies() -> Vec<(Hierarchy, String)> {
    let table = fs::read_to_string("/proc/self/cgroup").unwrap();
    let rows = table.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    rows.map(|(controllers, path)| (Hierarchy(controllers.to_owned()), path.to_owned())).collect()
}

fn is_hybrid() -> bool {
    hierarchies().len() > 1
}

/// Gives the new machine its own `/sys`, `/run` and bpffs, with our cgroups as the roots.
fn furnish() {
    sh("umount -l /sys; mount -t sysfs sysfs /sys; mount -t bpf bpf /sys/fs/bpf");
    sh("mount -t tmpfs tmpfs /run; mkdir /run/netns; ip link set lo up");
    if is_hybrid() {
        sh(format!("mount -t tmpfs tmpfs {ROOT}"));
    }
    for (hierarchy, _) in hierarchies() {
        let options = match hierarchy.0.as_str() {
            "" => "-t cgroup2".to_owned(),
            named if named.starts_with("name=") => format!("-t cgroup -o none,{named}"),
            controllers => format!("-t cgroup -o {controllers}"),
        };
        sh(format!("mkdir -p {0}; mount {options} cgroup {0}", hierarchy.dir().display()));
    }
    let (_, most) = resource::getrlimit(resource::Resource::RLIMIT_NOFILE).unwrap();
    resource::setrlimit(resource::Resource::RLIMIT_NOFILE, most, most).unwrap();
}
