//! What was written against an earlier release keeps working. Run with
//! `cargo xtask test --layer release`.

mod guest;
mod maps;
mod mixed;
mod surface;
mod upgrade;

use std::{path::PathBuf, process::Command};

use drain_tests::{
    agent::{self, Agent},
    shell::{provided, succeed},
};
use serde_json::Value;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Release {
    V0_1,
    V0_2,
    V0_3,
}

impl Release {
    fn version(self) -> &'static str {
        ["0.1.0", "0.2.0", "0.3.0"][self as usize]
    }

    fn path(self, path: &str) -> PathBuf {
        provided("CNI_DRAIN_RELEASES").join(self.version()).join(path)
    }

    fn command(self, args: &[&str]) -> Command {
        let mut command = agent::with_test_paths(Command::new(self.path("bin/drain-agent")));
        command.args(args);
        command
    }

    fn agent(self) -> Agent {
        Agent::spawn(&mut self.command(&["run"]))
    }
}

/// Makes two tests of each function that takes a [`Release`].
macro_rules! for_each_release {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn v0_1() {
                super::$scenario(crate::Release::V0_1);
            }

            #[test]
            fn v0_2() {
                super::$scenario(crate::Release::V0_2);
            }
        }
    )*};
}
use for_each_release;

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
