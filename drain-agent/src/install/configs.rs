//! A copy in memory of the CNI config directory, and the edits that turn one copy into another.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::anyhow;
use drain_core::PLUGIN_NAME;

pub const LIST_EXTENSION: &str = "conflist";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Configs {
    pub dir: PathBuf,
    /// In the order in which the runtime tries them. Each has its text, or why it cannot be read.
    pub files: BTreeMap<PathBuf, Result<String, String>>,
    pub symlinks: BTreeSet<PathBuf>,
    /// The `.conf` files in its subdirectories. Each holds one more plugin for the network of that name.
    pub drop_ins: BTreeMap<PathBuf, String>,
    /// The configs that Cilium has renamed. It may build its own from one, or give it back.
    pub backups: BTreeMap<PathBuf, String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Edit {
    pub path: PathBuf,
    /// The file's text before and after. `None` where there is no such file.
    pub was: Option<String>,
    pub text: Option<String>,
    /// The file whose mode and owner it gets: itself, the one whose place it takes, or its list.
    pub replaces: PathBuf,
}

impl Configs {
    pub fn text(&self, path: &Path) -> anyhow::Result<&str> {
        match self.files.get(path) {
            Some(Ok(text)) => Ok(text),
            Some(Err(problem)) => Err(anyhow!("{problem}")),
            None => Err(anyhow!("it does not exist")),
        }
    }

    pub fn readable(&self) -> impl Iterator<Item = (&PathBuf, &str)> {
        self.files.iter().filter_map(|(path, text)| Some((path, text.as_deref().ok()?)))
    }

    pub fn set(&mut self, path: &Path, text: String) {
        self.files.insert(path.to_owned(), Ok(text));
    }

    /// In the order in which they must be made.
    pub fn edits_to(&self, after: &Self) -> Vec<Edit> {
        let (old, new) = (self.texts(), after.texts());
        let is_gone = |path: &Path| !new.contains_key(path) && !after.files.contains_key(path);
        let removed = Vec::from_iter(
            self.files.keys().chain(self.drop_ins.keys()).filter(|path| is_gone(path)),
        );
        let edit = |path: &Path| {
            let [was, text] =
                [&old, &new].map(|texts| texts.get(path).map(|&text| text.to_owned()));
            let renamed = removed
                .iter()
                .copied()
                .find(|old| old.with_extension("") == path.with_extension(""));
            let model = renamed.or(self.files.keys().next()).filter(|_| was.is_none());
            Edit {
                path: path.to_owned(),
                was,
                text,
                replaces: model.map_or(path, |model| model).to_owned(),
            }
        };
        // From the last, because Istio's own file sorts first, and copies what it lacks from a later one.
        let changed = new.keys().rev().copied().filter(|path| old.get(path) != new.get(path));
        let mut edits =
            Vec::from_iter(changed.chain(removed.iter().map(|path| path.as_path())).map(edit));
        edits.sort_by_key(|edit| edit.step(&self.dir));
        edits
    }

    fn texts(&self) -> BTreeMap<&Path, &str> {
        let others =
            self.drop_ins.iter().chain(&self.backups).map(|(path, text)| (path, text.as_str()));
        self.readable().chain(others).map(|(path, text)| (path.as_path(), text)).collect()
    }
}

/// An entry leaves one place before it enters another, so that it is never in a chain twice. A config
/// goes last, so that the runtime never finds the network missing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    ChangeOrRemoveEntry,
    AddEntry,
    RemoveConfig,
}

impl Edit {
    pub fn step(&self, dir: &Path) -> Step {
        let has_entry = |text: &Option<String>| text.as_deref().is_some_and(mentions_us);
        if self.text.is_none() && self.path.parent() == Some(dir) {
            Step::RemoveConfig
        } else if has_entry(&self.text) && !has_entry(&self.was) {
            Step::AddEntry
        } else {
            Step::ChangeOrRemoveEntry
        }
    }
}

pub fn mentions_us(text: &str) -> bool {
    text.contains(&format!("\"{PLUGIN_NAME}\""))
}

pub fn is_list(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == LIST_EXTENSION)
}
