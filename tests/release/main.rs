//! What was written against an earlier release keeps working. Run with
//! `cargo xtask test --layer release`.

mod guest;
mod maps;
mod mixed;
mod stored;
mod surface;
mod upgrade;

use std::{path::PathBuf, process::Command};

use drain_tests::{
    agent::{self, Agent},
    shell::{provided, succeed},
};
use serde_json::Value;

/// Version 0.3.0, as it was built from its commit.
mod release {
    use super::*;

    pub fn path(path: &str) -> PathBuf {
        provided("CNI_DRAIN_RELEASE").join(path)
    }

    pub fn command(args: &[&str]) -> Command {
        let mut command = agent::with_test_paths(Command::new(path("bin/drain-agent")));
        command.args(args);
        command
    }

    pub fn agent() -> Agent {
        Agent::spawn(&mut command(&["run"]))
    }
}

fn json_from(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command.arg("--json"))).unwrap()
}

/// `new` has all that `old` has, and may have more fields.
#[track_caller]
fn assert_whole(old: &Value, new: &Value) {
    match (old, new) {
        (Value::Object(fields), Value::Object(_)) => {
            for (key, field) in fields {
                assert_whole(
                    field,
                    new.get(key).unwrap_or_else(|| panic!("{key} is gone from {new}")),
                );
            }
        }
        (Value::Array(items), Value::Array(others)) if items.len() == others.len() => {
            items.iter().zip(others).for_each(|(item, other)| assert_whole(item, other));
        }
        _ => assert_eq!(old, new),
    }
}
