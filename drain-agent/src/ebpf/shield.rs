//! Gives a terminating pod the shield, and the program that counts its refusals.

use aya::programs::SchedClassifier;
use drain_core::netns::Netns;

use super::tc::{self, IfPresent, slot, slot::Slot};

pub struct Shield {
    pub shield: SchedClassifier,
    pub refusals: SchedClassifier,
}

impl Shield {
    pub fn attach(&mut self, netns: &Netns, ifname: &str) -> anyhow::Result<()> {
        attach(netns, ifname, &slot::SHIELD, &mut self.shield)
    }

    pub fn count_refusals(&mut self, netns: &Netns, ifname: &str) -> anyhow::Result<()> {
        attach(netns, ifname, &slot::REFUSALS, &mut self.refusals)
    }
}

/// An earlier agent's program serves for the pod's last seconds, and nothing in the pod will want a
/// qdisc any more.
fn attach(
    netns: &Netns,
    ifname: &str,
    slot: &Slot,
    program: &mut SchedClassifier,
) -> anyhow::Result<()> {
    netns.enter(|| Ok(tc::attach(ifname, slot, program, IfPresent::Keep, None).map(drop)))?
}
