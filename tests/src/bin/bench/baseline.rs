//! The last release, running beside today's build. Nothing may be slower than it is.

use std::{path::Path, process::Command};

use drain_tests::{
    agent::Agent,
    lab::{Lab, Pod},
    shell::{eventually, provided},
};
use serde_json::json;

pub const RUN_DIR: &str = "/run/released";

/// It has a run dir, pins and a port of its own.
pub fn start_agent(cgroup: &Path) -> Agent {
    let mut command = Command::new(provided("CNI_DRAIN_RELEASE").join("bin/drain-agent"));
    let options =
        ["--pin-dir=/sys/fs/bpf/released", "--listen=127.0.0.1:9753", "--run-dir", RUN_DIR];
    let agent = Agent::spawn(command.arg("run").args(options).arg("--cgroup").arg(cgroup));
    eventually("the released agent", || Path::new(RUN_DIR).join("agent.sock").exists());
    agent
}

pub fn pod(lab: &Lab, name: &str) -> Pod {
    lab.pod_with(name, json!({"runDir": RUN_DIR}))
}
