//! A small copy of what a watch shows. Whole Node objects would not fit a small Deployment.

use std::collections::{BTreeMap, HashSet};

use kube::runtime::watcher::Event;

/// What is worth keeping of the objects that a watch shows, by a key of the caller's.
pub struct Mirror<T> {
    pub items: BTreeMap<String, T>,
    /// The keys that a relist has shown so far.
    relisting: Option<HashSet<String>>,
}

impl<T> Mirror<T> {
    pub fn new() -> Self {
        Self { items: BTreeMap::new(), relisting: Some(HashSet::new()) }
    }

    pub fn is_current(&self) -> bool {
        self.relisting.is_none()
    }

    pub fn apply<K>(
        &mut self,
        event: Event<K>,
        key: fn(&K) -> String,
        keep: impl FnOnce(&K) -> Option<T>,
    ) {
        match event {
            Event::Init => self.relisting = Some(HashSet::new()),
            Event::Apply(object) | Event::InitApply(object) => {
                if let Some(listed) = &mut self.relisting {
                    listed.insert(key(&object));
                }
                match keep(&object) {
                    Some(item) => self.items.insert(key(&object), item),
                    None => self.items.remove(&key(&object)),
                };
            }
            Event::Delete(object) => drop(self.items.remove(&key(&object))),
            Event::InitDone => {
                let listed = self.relisting.take().unwrap_or_default();
                self.items.retain(|key, _| listed.contains(key));
            }
        }
    }
}
