//! Finished holds and gates, in memory and as one file each in the run dir.

use std::{collections::VecDeque, sync::Arc};

use drain_api::{
    drain::Drain,
    gate::GateRun,
    record::{Key, PodName},
    time::Uptime,
};
use drain_core::store::{self, RecordDir};
use serde::{Serialize, de::DeserializeOwned};

use super::metrics::Metrics;

const PER_POD: usize = 5;
const PER_NODE: usize = 1000;

pub trait Finished: Serialize + DeserializeOwned {
    fn sandbox(&self) -> (&Key, &PodName);

    fn ended(&self) -> Uptime;

    fn stem(&self) -> String;

    /// Goes by name, so that a StatefulSet's pod keeps one history through its replacements.
    fn is_same_pod(&self, other: &Self) -> bool {
        let ((key, name), (other_key, other_name)) = (self.sandbox(), other.sandbox());
        (&name.namespace, &name.pod) == (&other_name.namespace, &other_name.pod)
            && (!name.pod.is_empty() || key == other_key)
    }
}

impl Finished for Drain {
    fn sandbox(&self) -> (&Key, &PodName) {
        (&self.key, &self.name)
    }

    fn ended(&self) -> Uptime {
        self.ended
    }

    fn stem(&self) -> String {
        self.file_stem()
    }
}

impl Finished for GateRun {
    fn sandbox(&self) -> (&Key, &PodName) {
        (&self.key, &self.name)
    }

    fn ended(&self) -> Uptime {
        self.ended
    }

    fn stem(&self) -> String {
        format!("{}-{}", self.ended, self.key.file_stem())
    }
}

pub struct History<T> {
    records: RecordDir<T>,
    metrics: Arc<Metrics>,
    /// Oldest first.
    entries: VecDeque<T>,
}

impl<T: Finished> History<T> {
    pub fn open(records: RecordDir<T>, metrics: Arc<Metrics>) -> Self {
        let mut history = Self { records, metrics, entries: VecDeque::new() };
        history.records.remove_stale_drafts();
        for stem in history.records.stems() {
            let read = history.records.get(&stem);
            if let Err(store::Error::Corrupt { .. }) = read {
                history.records.remove(&stem);
            }
            if let Some(Some(entry)) = history.metrics.tolerate(read) {
                history.insert(entry);
            }
        }
        history
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().rev()
    }

    pub fn put(&mut self, entry: T) {
        self.metrics.tolerate(self.records.put(&entry.stem(), &entry));
        self.insert(entry);
    }

    /// Replaces its earlier version, if that is still kept.
    pub fn amend(&mut self, entry: T) {
        let is_it = |kept: &&mut T| kept.ended() == entry.ended() && kept.stem() == entry.stem();
        if let Some(kept) = self.entries.iter_mut().find(is_it) {
            self.metrics.tolerate(self.records.put(&entry.stem(), &entry));
            *kept = entry;
        }
    }

    fn insert(&mut self, entry: T) {
        // An entry from the future is from before a reboot, and older than any other.
        let now = Uptime::now();
        let order = |entry: &T| (entry.ended() <= now, entry.ended());
        let at = self.entries.partition_point(|kept| order(kept) <= order(&entry));
        self.entries.insert(at, entry);

        let mut same_pod = (0..self.entries.len())
            .rev()
            .filter(|&index| self.entries[index].is_same_pod(&self.entries[at]));
        let surplus = same_pod.nth(PER_POD).or((self.entries.len() > PER_NODE).then_some(0));
        if let Some(dropped) = surplus.and_then(|index| self.entries.remove(index)) {
            self.records.remove(&dropped.stem());
        }
    }
}

#[cfg(test)]
mod tests {
    use drain_api::record::{Outcome, Sandbox};
    use drain_core::store::RunDir;

    use super::*;

    fn drain(pod: &str, id: usize) -> Drain {
        let key = Key { id: id.to_string(), ifname: "eth0".to_owned() };
        let name = PodName { pod: pod.to_owned(), ..PodName::default() };
        let ended = Uptime::from_nanos(1000 * id as u64);
        Drain { ended, ..Drain::new(&Sandbox { key, name, ..Sandbox::default() }, Outcome::Idle) }
    }

    fn ids(history: &History<Drain>) -> Vec<&str> {
        history.newest_first().map(|drain| drain.key.id.as_str()).collect()
    }

    /// Never edit these samples: every later release must read what this one wrote.
    #[test]
    fn format_1_of_the_agents_own_files_opens_whole() {
        fn assert_whole<T: Serialize + DeserializeOwned>(name: &str) {
            let records = RunDir::new("tests/format-1").record_dir::<T>(name);
            let read = serde_json::to_value(records.get("sample").unwrap().unwrap()).unwrap();
            let stored: serde_json::Map<_, _> =
                serde_json::from_slice(&std::fs::read(records.path("sample")).unwrap()).unwrap();
            for (key, field) in stored.iter().filter(|(key, _)| *key != "version") {
                assert_eq!(&read[key], field, "{name}: {key}");
            }
        }
        assert_whole::<GateRun>("gates");
        assert_whole::<crate::model::Pod>("pods");
    }

    #[test]
    fn an_amendment_leaves_another_pod_of_the_same_instant_alone() {
        let dir = tempfile::tempdir().unwrap();
        let mut history =
            History::open(RunDir::new(dir.path()).record_dir("history"), Arc::default());
        let second = Drain { ended: drain("first", 1).ended, ..drain("second", 2) };
        history.put(drain("first", 1));
        history.put(second.clone());
        history.amend(Drain { waited_ms: 7, ..second });
        assert_eq!(ids(&history), ["2", "1"]);
        assert_eq!(Vec::from_iter(history.newest_first().map(|it| it.waited_ms)), [7, 0]);
    }

    #[test]
    fn keeps_the_newest_of_each_pod_under_a_cap_for_the_node() {
        let dir = tempfile::tempdir().unwrap();
        let open = || {
            History::<Drain>::open(RunDir::new(dir.path()).record_dir("history"), Arc::default())
        };
        let mut history = open();
        history.put(drain("rare", 0));
        for id in [1, 2, 3, 7, 5, 6, 4] {
            history.put(drain("web", id));
        }
        assert_eq!(ids(&history), ["7", "6", "5", "4", "3", "0"]);
        assert_eq!(ids(&open()), ids(&history));

        for id in 10..1010 {
            history.put(drain(&format!("job-{id}"), id));
        }
        assert_eq!((ids(&history).len(), ids(&history).last()), (1000, Some(&"10")));
        assert_eq!(history.records.stems().len(), 1000);
    }
}
