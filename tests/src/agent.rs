//! The real agent, as a process on the test's machine.

use std::{
    fs::{self, File},
    net::SocketAddr,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::{Child, Command},
    time::Duration,
};

use nix::{
    sys::{
        signal::{Signal, kill},
        socket::{getsockopt, sockopt},
    },
    time::clock_getcpuclockid,
    unistd::Pid,
};
use serde_json::Value;

use crate::{
    cgroup, http,
    shell::{self, eventually, product, succeed, wait_for},
};

pub const RUN_DIR: &str = "/run/cni-drain";
pub const PIN_DIR: &str = "/sys/fs/bpf/cni-drain";
pub const CONF_DIR: &str = "/run/net.d";
pub const BIN_DIR: &str = "/run/cni-bin";
const LOG: &str = "/run/agent.log";

pub struct Agent(Child);

impl Agent {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(args: &[&str]) -> Self {
        Self::spawn(command(&["run"]).args(args))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let log = File::options().create(true).append(true).open(LOG).unwrap();
        let mut agent = Self(command.stderr(log).spawn().unwrap());
        eventually("the agent", || {
            assert!(agent.0.try_wait().unwrap().is_none(), "the agent exited");
            get("/healthz").is_some()
        });
        agent
    }

    pub fn signal(&self, signal: Signal) {
        shell::signal(&self.0, signal);
    }

    /// Stops it as a service manager would.
    pub fn stop(mut self) {
        self.signal(Signal::SIGTERM);
        assert!(self.0.wait().unwrap().success());
    }

    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(LOG).unwrap()
    }

    pub fn proc(&self) -> PathBuf {
        PathBuf::from("/proc").join(self.0.id().to_string())
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(self.proc().join("fd")).unwrap().count()
    }

    pub fn cpu_time(&self) -> Duration {
        clock_getcpuclockid(Pid::from_raw(self.0.id().cast_signed()))
            .and_then(|clock| clock.now())
            .unwrap()
            .into()
    }

    /// A figure of `/proc/PID/status` in KiB, such as `VmHWM`.
    pub fn memory(&self, figure: &str) -> usize {
        let status = fs::read_to_string(self.proc().join("status")).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(figure)?.split_whitespace().nth(1)?.parse().ok())
            .unwrap()
    }
}

/// Dropping the agent kills it.
impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
        if std::thread::panicking() {
            eprintln!("--- the agent's log ---\n{}", self.log());
        }
    }
}

/// `drain-agent`, pointed at this machine's cgroup and at CNI directories that no runtime uses.
pub fn command(args: &[&str]) -> Command {
    through(&["env"], args)
}

/// The same, started by a program such as `setpriv` or `strace`.
pub fn through(wrapper: &[&str], args: &[&str]) -> Command {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(product("drain-agent")).args(args);
    with_test_paths(command)
}

/// The same command, in the cgroup with this directory.
pub fn in_cgroup(dir: &Path, command: &Command) -> Command {
    let mut inside = Command::new("sh");
    inside.args(["-ec", r#"echo $$ >"$0/cgroup.procs"; exec "$@""#]).arg(dir);
    inside.arg(command.get_program()).args(command.get_args());
    with_test_paths(inside)
}

pub fn with_test_paths(mut command: Command) -> Command {
    command
        .env("CNI_DRAIN_CGROUP", cgroup())
        .env("CNI_DRAIN_CNI_CONF_DIR", CONF_DIR)
        .env("CNI_DRAIN_CNI_BIN_DIR", BIN_DIR);
    command
}

/// One array of a subcommand's JSON.
#[track_caller]
pub fn list(args: &[&str], key: &str) -> Vec<Value> {
    let json: Value = serde_json::from_str(&succeed(command(args).arg("--json"))).unwrap();
    json[key].as_array().unwrap().clone()
}

pub fn sandboxes() -> Vec<Value> {
    list(&["status"], "sandboxes")
}

pub fn sandbox(pod: &str) -> Option<Value> {
    sandboxes().into_iter().find(|sandbox| sandbox["pod"] == pod)
}

/// Waits until `status` shows this value for the pod.
#[track_caller]
pub fn await_status(pod: &str, key: &str, value: impl Into<Value>) {
    let value = value.into();
    // In a cluster the agent may be starting.
    let answers = || command(&["status"]).output().unwrap().status.success();
    eventually(&format!("{pod} to show {key}: {value}"), || {
        answers() && sandbox(pod).is_some_and(|sandbox| sandbox[key] == value)
    });
}

pub fn drains() -> Vec<Value> {
    list(&["history"], "drains")
}

/// Waits for the pod's newest drain.
#[track_caller]
pub fn drain(pod: &str) -> Value {
    wait_for(&format!("{pod} in history"), || {
        drains().into_iter().find(|drain| drain["pod"] == pod)
    })
}

/// Waits for the pod's newest gate.
#[track_caller]
pub fn gate(pod: &str) -> Value {
    wait_for(&format!("{pod}'s gate in history"), || {
        list(&["history"], "gates").into_iter().find(|gate| gate["pod"] == pod)
    })
}

/// The process that listens on the agent's socket, in a pod or not.
pub fn pid() -> Pid {
    let socket = UnixStream::connect(format!("{RUN_DIR}/agent.sock")).unwrap();
    Pid::from_raw(getsockopt(&socket, sockopt::PeerCredentials).unwrap().pid())
}

pub fn signal(signal: Signal) {
    kill(pid(), signal).unwrap();
}

/// The line of one of `doctor`'s checks, whether or not they all pass.
pub fn finding(args: &[&str], check: &str) -> String {
    let report = shell::printed(&command(&["doctor"]).args(args).output().unwrap());
    let line = report.lines().find(|line| line[6..].starts_with(&format!("{check}  ")));
    line.unwrap_or_else(|| panic!("no {check} in {report}")).to_owned()
}

/// Makes it look as if the runtime finds these plugins in `BIN_DIR`.
pub fn provide_plugins(names: &str) {
    shell::sh(format!("mkdir -p {BIN_DIR}; cd {BIN_DIR}; touch {names}"));
}

pub fn get(path: &str) -> Option<http::Response> {
    http::get(SocketAddr::from(([127, 0, 0, 1], 9754)), path).ok()
}

/// The value of one series, named without the `cni_drain_`.
pub fn metric(series: &str) -> Option<f64> {
    http::metric(&get("/metrics")?, series)
}

#[track_caller]
pub fn await_fault(fault: &str) {
    eventually(fault, || metric(&format!("faults_total{{fault=\"{fault}\"}}")) > Some(0.0));
}
