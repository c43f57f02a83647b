//! Real clients that make one request after another, and print a line for each.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Child,
};

use crate::{
    debian,
    load::Tally,
    shell::{eventually, kill},
};

pub struct Client {
    name: &'static str,
    log: PathBuf,
    process: Child,
}

impl Client {
    /// It runs in this thread's netns. Any line but `200` or `OK` is a failure.
    pub fn start(name: &'static str, words: &str) -> Self {
        let (file, log): (File, _) =
            tempfile::NamedTempFile::new_in("/run").unwrap().keep().unwrap();
        let process =
            debian::command(words).stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
        Self { name, log, process }
    }

    pub fn await_more_requests(&self) {
        let before = self.lines().len();
        eventually(self.name, || self.lines().len() > before + 10);
    }

    /// Gives its failures, each with its name.
    pub fn stop(self) -> (Tally, Vec<String>) {
        let mut lines = self.lines();
        kill(self.process);
        // It may be half written.
        lines.pop();
        let failed = lines.iter().filter(|line| !matches!(line.as_str(), "200" | "OK"));
        let failures = Vec::from_iter(failed.map(|line| format!("{}: {line}", self.name)));
        (Tally { sent: lines.len(), failed: failures.len() }, failures)
    }

    fn lines(&self) -> Vec<String> {
        fs::read_to_string(&self.log).unwrap().lines().map(str::to_owned).collect()
    }
}

/// The requests that fail from before `work` until after it.
pub fn failures_during(
    clients: impl IntoIterator<Item = Client>,
    work: impl FnOnce(),
) -> Vec<String> {
    let clients = Vec::from_iter(clients);
    clients.iter().for_each(Client::await_more_requests);
    work();
    clients.iter().for_each(Client::await_more_requests);
    clients.into_iter().flat_map(|client| client.stop().1).collect()
}
