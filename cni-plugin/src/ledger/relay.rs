//! What became of the bytes that wait between an app and ztunnel during a hold. Pure.

use std::time::Duration;

use drain_api::{
    flow::{Connection, Verdict},
    settings::{IdleAfter, Settings},
    tcp::Flow,
    time::Uptime,
};
use drain_core::relay::Hops;

use super::Owed;

pub struct Relay {
    hops: Hops,
    /// The hops' sockets, as they were last seen.
    pub sockets: Vec<Flow>,
    /// When the relay last had something to read, or was first seen.
    last_fed: Uptime,
    has_had_backlog: bool,
    /// The app's bytes have not reached the relay for `silentAfter`, though that has room for them.
    pub is_stuck: bool,
    /// A socket that owed bytes has gone, and may have been reset.
    pub has_lost_track: bool,
}

impl Relay {
    pub fn new(hops: Hops, mut sockets: Vec<Flow>, now: Uptime) -> Self {
        sockets.retain(|socket| hops.has(socket));
        let has_had_backlog = sockets.iter().any(|socket| hops.owed_by(socket).is_some());
        Self {
            hops,
            sockets,
            last_fed: now,
            has_had_backlog,
            is_stuck: false,
            has_lost_track: false,
        }
    }

    pub fn has(&self, socket: &Flow) -> bool {
        self.hops.has(socket)
    }

    /// `is_orderly` says that no connection of the netns has been aborted.
    pub fn update(
        &mut self,
        sockets: Vec<Flow>,
        is_orderly: bool,
        settings: &Settings,
        now: Uptime,
    ) {
        let is_there = |old: &Flow| sockets.iter().any(|new| new.cookie == old.cookie);
        self.has_lost_track |=
            !is_orderly && self.holders().any(|(old, _, bytes)| bytes > 0 && !is_there(old));
        self.sockets = sockets;
        if self.holders().any(|(_, why, _)| why == Verdict::ZeroWindow) {
            self.last_fed = now;
        }
        self.is_stuck = self.owed().flows > 0 && now.since(self.last_fed) >= settings.silent_after;
    }

    pub fn is_waiting(&self) -> bool {
        self.owed().flows > 0 && !self.is_stuck
    }

    pub fn owed(&self) -> Owed {
        Owed { bytes: self.holders().map(|(.., bytes)| bytes).sum(), flows: self.holders().count() }
    }

    pub fn held_by(&self) -> Option<(Verdict, Connection)> {
        let (socket, why, _) = self.holders().max_by_key(|&(.., bytes)| bytes)?;
        let Connection { local, peer } = socket.connection();
        // The connection is named as the app sees it, whichever end this is.
        let (local, peer) = if why == Verdict::ZeroWindow { (peer, local) } else { (local, peer) };
        Some((why, Connection { local, peer }))
    }

    /// The relay's tunnels carry only what its hops do. While those have had nothing, what moves in
    /// a tunnel is a ping.
    pub fn for_tunnels(&self, settings: &Settings) -> Settings {
        let mut settings = settings.clone();
        if !self.has_had_backlog && settings.idle_after != IdleAfter::Never {
            settings.idle_after = IdleAfter::After(Duration::ZERO);
        }
        settings
    }

    fn holders(&self) -> impl Iterator<Item = (&Flow, Verdict, u64)> {
        self.sockets.iter().filter_map(|socket| {
            let (why, bytes) = self.hops.owed_by(socket)?;
            Some((socket, why, bytes))
        })
    }
}
