//! Finds the netns that have gone, and removes what they have left.

use drain_api::{record::Clock, time::Uptime};
use drain_core::store::RunDir;

use crate::{
    ebpf::Pins,
    model::Target,
    node::{
        Handle, Message,
        presence::{Presence, probe},
    },
};

/// containerd never calls GC, so a sandbox whose DEL did not reach us is found here.
pub fn sandboxes(node: &Handle, batch: &[Target]) {
    for target in batch.iter().filter(|target| probe(target, true) == Presence::Gone) {
        node.tell(Message::Gone(target.cookie));
    }
}

pub fn clocks(run_dir: &RunDir, clocks: Vec<(String, Clock)>) {
    for (stem, clock) in clocks {
        let is_over = clock.outcome.is_some() && clock.expires < Uptime::now();
        if probe(&Target { path: clock.netns, cookie: clock.netns_cookie }, is_over)
            == Presence::Gone
        {
            run_dir.clocks().remove(&stem);
        }
    }
}

pub fn shield_links(pins: &Pins, known: &[Target]) {
    pins.remove_shield_links(|netns| known.iter().all(|target| target.cookie != netns));
}
