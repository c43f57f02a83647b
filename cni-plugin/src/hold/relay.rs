//! Reads the hops between an app and ztunnel, for the ledger.

use std::io;

use drain_api::{flow::State, settings::HoldPolicy, time::Uptime};
use drain_core::{protocol::Fault, relay::Hops};

use super::HoldLoop;
use crate::{ledger::Relay, peers};

impl HoldLoop<'_> {
    /// The app has gone, so there will be no more hops than these.
    pub(super) fn find_hops(&mut self) -> io::Result<()> {
        if self.attachment.addresses.is_empty() || !Hops::has_relay(&self.not_live) {
            return Ok(());
        }
        // A relay that has passed its client's FIN on still receives.
        let sockets = self.sockets.with_diag(|diag| diag.snapshot(&[State::FinWait2]))?;
        let relay = Relay::new(Hops::among(&sockets, &self.attachment), sockets, Uptime::now());
        self.not_live.retain(|socket| !relay.has(socket));
        self.ledger.relay = Some(relay);
        Ok(())
    }

    /// containerd has set `lo` down, and the app's last bytes must cross it.
    pub(super) fn restore_loopback(&mut self) {
        if self.ledger.relay.as_ref().is_some_and(Relay::is_waiting)
            && matches!(self.policy().0, HoldPolicy::Hold { .. })
            && let Err(error) = self.netns.enter(peers::set_loopback_up)
        {
            self.agent.fault(Fault::Netns, format!("cannot set the pod's lo up: {error}"));
        }
    }

    /// If they cannot be read, what was last seen of them stands.
    pub(super) fn look_at_hops(&mut self) {
        let Some(relay) = &mut self.ledger.relay else { return };
        if let Ok(sockets) = self.sockets.with_diag(|diag| diag.refresh(&relay.sockets)) {
            relay.update(sockets, !self.sockets.has_seen_an_abort(), &self.settings, Uptime::now());
        }
    }
}
