//! A copy in memory of the CNI config directory, and the edits that turn one copy into another.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::anyhow;

pub const LIST_EXTENSION: &str = "conflist";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Configs {
    pub dir: PathBuf,
    /// In the order in which the runtime tries them. Each has its text, or why it cannot be read.
    pub files: BTreeMap<PathBuf, Result<String, String>>,
    pub symlinks: BTreeSet<PathBuf>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Edit {
    pub path: PathBuf,
    /// The file's text before and after. `None` where there is no such file.
    pub was: Option<String>,
    pub text: Option<String>,
    /// The file whose mode and owner it gets: itself, or the one whose place it takes.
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

    /// Writes come before removals, so that the runtime never finds the network missing.
    pub fn edits_to(&self, after: &Self) -> Vec<Edit> {
        let was = |path: &Path| self.text(path).ok().map(str::to_owned);
        let removed: Vec<_> =
            self.files.keys().filter(|path| !after.files.contains_key(*path)).collect();
        let mut edits = Vec::new();
        for (path, text) in
            after.readable().filter(|(path, text)| was(path).as_deref() != Some(text))
        {
            let renamed = removed.iter().find(|old| old.file_stem() == path.file_stem());
            let replaces = renamed.filter(|_| was(path).is_none()).map_or(path, |old| old).clone();
            let text = Some(text.to_owned());
            edits.push(Edit { path: path.clone(), was: was(path), text, replaces });
        }
        for path in removed {
            edits.push(Edit {
                path: path.clone(),
                was: was(path),
                text: None,
                replaces: path.clone(),
            });
        }
        edits
    }
}

pub fn is_list(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == LIST_EXTENSION)
}
