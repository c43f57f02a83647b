//! Searches for the netns of pods that are older than the install.

use std::{collections::BTreeSet, fs, path::PathBuf};

use drain_core::{attachment, netns::Netns};

use crate::{
    model::Input,
    node::{Handle, Message},
};

pub struct Adopter {
    netns_dir: PathBuf,
    /// The UIDs of the pods whose netns was last searched for.
    sought: BTreeSet<String>,
}

impl Adopter {
    pub fn new(netns_dir: PathBuf) -> Self {
        Self { netns_dir, sought: BTreeSet::new() }
    }

    /// Searches when a pod turns up with no sandbox, and again each round while it has none.
    pub fn search(
        &mut self,
        node: &Handle,
        unplaced: BTreeSet<String>,
        is_new_round: bool,
    ) -> Option<()> {
        let has_news = !unplaced.is_subset(&self.sought);
        self.sought = unplaced;
        if self.sought.is_empty() || !(has_news || is_new_round) {
            return Some(());
        }
        let known = node.ask_blocking(Message::ReadRunDir)?;
        let known = BTreeSet::from_iter(known.into_iter().map(|target| target.path));
        let entries = fs::read_dir(&self.netns_dir).into_iter().flatten().flatten();
        for path in entries.map(|entry| entry.path()).filter(|path| !known.contains(path)) {
            if let Ok(netns) = Netns::open(&path)
                && let Ok(addresses) = netns.enter(attachment::addresses)
            {
                node.send(Input::NetnsFound { path, cookie: netns.cookie(), addresses });
            }
        }
        Some(())
    }
}
