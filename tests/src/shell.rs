//! Commands, and waiting on conditions.

use std::{
    env,
    path::PathBuf,
    process::{Child, Command, Output},
    thread::sleep,
    time::{Duration, Instant},
};

use nix::{sys::signal::Signal, unistd::Pid};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Runs a script that must succeed, and gives what it printed.
#[track_caller]
pub fn sh(script: impl AsRef<str>) -> String {
    succeed(Command::new("sh").args(["-ec", script.as_ref()]))
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", printed(&output));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a command that must fail, and gives all that it printed.
#[track_caller]
pub fn fail(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?} succeeded: {}", printed(&output));
    printed(&output)
}

pub fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep((began.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(200)));
    }
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

pub fn signal(child: &Child, signal: Signal) {
    nix::sys::signal::kill(Pid::from_raw(child.id().cast_signed()), signal).unwrap();
}

/// Ends the process with SIGKILL, and waits until it has gone.
pub fn kill(mut child: Child) {
    child.kill().and_then(|()| child.wait()).unwrap();
}

/// A directory that `cargo xtask` has prepared.
pub fn provided(variable: &str) -> PathBuf {
    env::var_os(variable)
        .unwrap_or_else(|| panic!("{variable} is not set: run this with `cargo xtask`"))
        .into()
}

pub fn product(binary: &str) -> PathBuf {
    provided("CNI_DRAIN_BINARIES").join(binary)
}

/// A file of the checkout.
pub fn project(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}
