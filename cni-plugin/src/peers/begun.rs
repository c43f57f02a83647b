//! Keeps the resets that a DEL has begun, for its retry to finish if it is killed.

use std::collections::{HashMap, HashSet};

use drain_api::{
    flow::Connection,
    record::{BegunReset, Sandbox},
    tcp::Flow,
};
use drain_core::store::{RecordDir, RunDir};

pub struct BegunResets {
    records: RecordDir<BegunReset>,
    stem: String,
    /// The newest line for each connection that an earlier DEL left.
    inherited: HashMap<Connection, BegunReset>,
}

impl BegunResets {
    /// Writes nothing.
    pub fn open(run_dir: &RunDir, sandbox: &Sandbox) -> Self {
        let (records, stem) = (run_dir.resets(), sandbox.key.file_stem());
        let lines = records.lines(&stem).filter(|one| one.netns_cookie == sandbox.netns_cookie);
        let inherited = lines.map(|one| (one.connection, one)).collect();
        Self { records, stem, inherited }
    }

    pub fn has_inherited(&self) -> bool {
        !self.inherited.is_empty()
    }

    /// Gives an earlier DEL's resets, once. Those of `flows` still have a socket, and begin anew.
    pub(super) fn take_inherited(&mut self, flows: &[Flow]) -> Vec<BegunReset> {
        let open: HashSet<_> = flows.iter().map(Flow::connection).collect();
        let inherited = self.inherited.drain().filter(|(connection, _)| !open.contains(connection));
        inherited.map(|(_, reset)| reset).collect()
    }

    /// With a run dir that cannot be written, the resets go on unrecorded.
    pub(super) fn recorder(&self) -> impl Fn(&BegunReset) + use<> {
        let append = self.records.appender(&self.stem).ok();
        move |reset| append.iter().for_each(|append| append(reset))
    }
}
