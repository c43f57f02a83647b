//! Decides which sandboxes have the shield.

use drain_core::{record::Key, settings::Policy};

use super::Node;
use crate::ebpf::Target;

impl Node {
    /// Armed as soon as the pod terminates, to cover the time between the server's close and DEL.
    pub(super) fn sync_shield(&mut self, key: &Key) {
        let (Some(shield), Some(tracked)) = (&self.shield, self.sandboxes.get(key)) else { return };
        let is_wanted = if tracked.held_since.is_some() {
            self.settings(&tracked.record).shield
        } else {
            let is_terminating = tracked.pod.as_ref().is_some_and(|pod| pod.is_terminating);
            (tracked.is_shielded || is_terminating)
                && self.settings(&tracked.record).shield
                && matches!(self.policy(tracked), Policy::Hold { .. })
        };
        match (tracked.is_shielded, is_wanted) {
            (false, true) => shield.attach(Target::of(&tracked.record)),
            (true, false) => shield.detach(&Target::of(&tracked.record)),
            _ => {}
        }
        self.sandboxes.entry(key.clone()).and_modify(|tracked| tracked.is_shielded = is_wanted);
    }
}
