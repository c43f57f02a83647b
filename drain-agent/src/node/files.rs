//! What the agent does about a file of the run dir that it cannot use.

use drain_core::store::{self, Shelf};
use serde::{Serialize, de::DeserializeOwned};

use super::Node;
use crate::metrics::METRICS;

/// Goes on without a file that could not be read or written.
pub fn tolerate<T>(result: Result<T, store::Error>) -> Option<T> {
    result.inspect_err(|error| METRICS.fault(error.into(), error)).ok()
}

impl Node {
    /// A corrupt file is removed. One from a newer release is left for that release.
    pub(super) fn read_or_discard<T: Serialize + DeserializeOwned>(
        &mut self,
        shelf: &Shelf<T>,
        stem: &str,
    ) -> Option<T> {
        if self.skipped_files.contains(&shelf.path(stem)) {
            return None;
        }
        let result = shelf.get(stem);
        match &result {
            Err(store::Error::Corrupt { .. }) => self.discard(shelf, stem),
            Err(_) => drop(self.skipped_files.insert(shelf.path(stem))),
            Ok(_) => {}
        }
        tolerate(result).flatten()
    }

    pub(super) fn discard<T: Serialize + DeserializeOwned>(
        &mut self,
        shelf: &Shelf<T>,
        stem: &str,
    ) {
        shelf.remove(stem);
        if shelf.path(stem).exists() {
            self.skipped_files.insert(shelf.path(stem));
        }
    }
}
