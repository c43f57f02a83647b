//! Keepalives tell a peer that has paused from one that has gone, and show how long resets would take.

use drain_api::{tcp::Flow, time::Uptime};

use super::HoldLoop;
use crate::{peers, schedule::MANY_FLOWS};

impl HoldLoop<'_> {
    pub(super) fn send_keepalives(&mut self, limit: Uptime) {
        let quiet = self.ledger.due_for_keepalive(&self.settings, Uptime::now());
        let sent = self.keep_alive(&quiet, limit);
        self.ledger.note_keepalives(&sent);
        if self.needs_pace() && self.pace.is_stale(Uptime::now()) {
            // The ledger is not told, so no peer is judged by these.
            self.keep_alive(&self.ledger.sample(), limit);
        }
    }

    fn keep_alive(&mut self, flows: &[Flow], limit: Uptime) -> Vec<u64> {
        if flows.is_empty() {
            return Vec::new();
        }
        // Without them the kernel's own probes still tell, only later.
        let round = peers::keep_alive(self.netns, flows, limit).unwrap_or_default();
        if self.needs_pace() && flows.len() >= MANY_FLOWS / 2 {
            self.pace.note_keepalives(round.poked, round.took, Uptime::now());
        }
        round.sent
    }

    fn needs_pace(&self) -> bool {
        self.settings.reset && self.ledger.open() >= MANY_FLOWS
    }
}
