//! The agent's use of the run dir, and what it does about a file that it cannot use.

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use drain_api::{
    drain::Drain,
    record::{Clock, Key, Sandbox},
};
use drain_core::store::{self, RecordDir, RunDir};
use serde::{Serialize, de::DeserializeOwned};

use crate::{journal::metrics::Metrics, model::Pod};

pub struct Records {
    run_dir: RunDir,
    metrics: Arc<Metrics>,
    /// Files that cannot be used or removed, so that each is reported once.
    skipped: HashSet<PathBuf>,
}

impl Records {
    pub fn new(run_dir: RunDir, metrics: Arc<Metrics>) -> Self {
        Self { run_dir, metrics, skipped: HashSet::new() }
    }

    pub fn sandboxes_other_than<'a>(
        &mut self,
        known: impl Iterator<Item = &'a Key>,
    ) -> Vec<Sandbox> {
        let (records, known) = (self.run_dir.sandboxes(), stems_of(known));
        let stems = records.stems().into_iter().filter(|stem| !known.contains(stem));
        stems.filter_map(|stem| self.read(&records, &stem)).collect()
    }

    pub fn has_sandbox(&self, key: &Key) -> bool {
        self.run_dir.sandboxes().path(&key.file_stem()).exists()
    }

    pub fn save_sandbox(&self, record: &Sandbox) {
        self.metrics.tolerate(self.run_dir.sandboxes().put(&record.key.file_stem(), record));
    }

    pub fn remove_sandbox(&mut self, key: &Key) {
        self.remove(&self.run_dir.sandboxes(), &key.file_stem());
    }

    /// Oldest first, each with its file's stem.
    pub fn results(&mut self) -> Vec<(String, Drain)> {
        self.read_all(&self.run_dir.results())
    }

    pub fn remove_result(&mut self, stem: &str) {
        self.remove(&self.run_dir.results(), stem);
    }

    pub fn clocks(&mut self) -> Vec<(String, Clock)> {
        self.read_all(&self.run_dir.clocks())
    }

    pub fn has_clock(&self, record: &Sandbox) -> bool {
        let clock = self.run_dir.clocks().get(&record.key.file_stem()).ok().flatten();
        clock.is_some_and(|clock| clock.netns_cookie == record.netns_cookie)
    }

    pub fn pods(&mut self) -> Vec<Pod> {
        self.read_all(&self.pod_dir()).into_iter().map(|(_, pod)| pod).collect()
    }

    pub fn save_pod(&self, key: &Key, pod: &Pod) {
        self.metrics.tolerate(self.pod_dir().put(&key.file_stem(), pod));
    }

    pub fn remove_pod(&self, key: &Key) {
        self.pod_dir().remove(&key.file_stem());
    }

    /// Removes the files of sandboxes that have gone, and what killed writers left.
    pub fn tidy<'a>(&mut self, known: impl Iterator<Item = &'a Key>) {
        let (pods, resets, known) = (self.pod_dir(), self.run_dir.resets(), stems_of(known));
        let has_gone = |stem: &String| !known.contains(stem);
        pods.stems().into_iter().filter(has_gone).for_each(|stem| pods.remove(&stem));
        resets.stems().into_iter().filter(has_gone).for_each(|stem| resets.remove(&stem));
        pods.remove_stale_drafts();
        self.run_dir.clocks().remove_stale_drafts();
        self.run_dir.sandboxes().remove_stale_drafts();
        self.run_dir.results().remove_stale_drafts();
        self.skipped.retain(|path| path.exists());
    }

    fn pod_dir(&self) -> RecordDir<Pod> {
        self.run_dir.record_dir("pods")
    }

    fn read_all<T: Serialize + DeserializeOwned>(
        &mut self,
        records: &RecordDir<T>,
    ) -> Vec<(String, T)> {
        let read = |stem: String| self.read(records, &stem).map(|value| (stem, value));
        records.stems().into_iter().filter_map(read).collect()
    }

    /// A corrupt file is removed. One from a newer release is left for that release.
    fn read<T: Serialize + DeserializeOwned>(
        &mut self,
        records: &RecordDir<T>,
        stem: &str,
    ) -> Option<T> {
        if self.skipped.contains(&records.path(stem)) {
            return None;
        }
        let result = records.get(stem);
        match &result {
            Err(store::Error::Corrupt { .. }) => self.remove(records, stem),
            Err(_) => drop(self.skipped.insert(records.path(stem))),
            Ok(_) => {}
        }
        self.metrics.tolerate(result).flatten()
    }

    fn remove<T: Serialize + DeserializeOwned>(&mut self, records: &RecordDir<T>, stem: &str) {
        records.remove(stem);
        if records.path(stem).exists() {
            self.skipped.insert(records.path(stem));
        }
    }
}

fn stems_of<'a>(keys: impl Iterator<Item = &'a Key>) -> HashSet<String> {
    keys.map(Key::file_stem).collect()
}
