//! Calls a CNI plugin as libcni does.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
};

use serde_json::Value;

use crate::shell::{printed, product, provided};

#[derive(Clone)]
pub struct Call {
    program: PathBuf,
    variables: BTreeMap<String, String>,
    pub config: Vec<u8>,
}

impl Call {
    /// A call of the plugin that the config's `type` names.
    pub fn new(verb: &str, config: &Value) -> Self {
        let plugins = provided("CNI_DRAIN_CNI_PLUGINS");
        let program = match config["type"].as_str().unwrap() {
            "cni-drain" => product("cni-drain"),
            reference => plugins.join(reference),
        };
        let unused = ["CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME", "CNI_ARGS"]
            .map(|name| (name.to_owned(), String::new()));
        let call =
            Self { program, variables: unused.into(), config: config.to_string().into_bytes() };
        call.set("CNI_COMMAND", verb).set_path("CNI_PATH", &plugins)
    }

    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.variables.insert(name.to_owned(), value.to_owned());
        self
    }

    pub fn set_path(self, name: &str, path: &Path) -> Self {
        self.set(name, path.to_str().unwrap())
    }

    /// Hands the same call to another program.
    pub fn through(self, program: PathBuf) -> Self {
        Self { program, ..self }
    }

    /// Runs it under strace, with these options.
    pub fn traced(self, options: &str) -> Self {
        let script = PathBuf::from("/run/traced");
        fs::write(
            &script,
            format!("#!/bin/sh\nexec strace {options} {}\n", self.program.display()),
        )
        .unwrap();
        fs::set_permissions(&script, Permissions::from_mode(0o755)).unwrap();
        self.through(script)
    }

    pub fn spawn(&self) -> Child {
        let mut command = Command::new(&self.program);
        command
            .envs(&self.variables)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        // A plugin may stop reading a config that is too long.
        let _ = child.stdin.take().unwrap().write_all(&self.config);
        child
    }

    pub fn output(&self) -> Output {
        self.spawn().wait_with_output().unwrap()
    }

    /// The result of a call that must succeed. Null if it printed none.
    #[track_caller]
    pub fn result(&self) -> Value {
        let output = self.output();
        assert!(output.status.success(), "{}: {}", self.program.display(), printed(&output));
        if output.stdout.is_empty() {
            Value::Null
        } else {
            serde_json::from_slice(&output.stdout).unwrap()
        }
    }
}

/// What a DEL of cni-drain wrote to stderr.
#[derive(Clone, Debug)]
pub struct DelLog(pub String);

impl DelLog {
    /// Every DEL must exit 0 and print nothing.
    #[track_caller]
    pub fn of(output: &Output) -> Self {
        assert!(
            output.status.success() && output.stdout.is_empty(),
            "DEL: {:?}: {}",
            output.status,
            printed(output)
        );
        Self(String::from_utf8(output.stderr.clone()).unwrap())
    }

    /// A `key=value` of the one line that reports the DEL.
    #[track_caller]
    pub fn field(&self, key: &str) -> &str {
        let lines: Vec<_> =
            self.0.lines().filter(|line| line.starts_with("cni-drain: DEL pod=")).collect();
        assert_eq!(lines.len(), 1, "{self:?}");
        lines[0].split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('=')).unwrap()
    }

    #[track_caller]
    pub fn outcome(&self) -> &str {
        self.field("outcome")
    }

    #[track_caller]
    pub fn number(&self, key: &str) -> usize {
        self.field(key).parse().unwrap_or_else(|_| panic!("{key} in {self:?}"))
    }
}
