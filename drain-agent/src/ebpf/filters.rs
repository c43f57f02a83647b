//! Gives a pod the gate's two filters. Each agent swaps in its own.

use anyhow::ensure;
use aya::programs::SchedClassifier;
use drain_core::netns::Netns;
use nix::{
    ifaddrs::getifaddrs,
    libc::{ARPHRD_ETHER, ARPHRD_LOOPBACK},
};

use super::tc::{self, Found, IfPresent, slot};

pub struct Filters {
    pub ingress: SchedClassifier,
    pub egress: SchedClassifier,
}

impl Filters {
    /// `qdisc_user` names what may want to add a qdisc of its own to the interface.
    pub fn attach(
        &mut self,
        netns: &Netns,
        ifname: &str,
        if_present: IfPresent,
        qdisc_user: Option<&str>,
    ) -> anyhow::Result<Found> {
        let attach =
            |slot, program: &mut _| tc::attach(ifname, slot, program, if_present, qdisc_user);
        let mut both = || {
            let is_first_time = if_present == IfPresent::Replace;
            ensure!(!is_first_time || is_ethernet(ifname)?, "it does not carry Ethernet frames");
            let egress = attach(&slot::GATE_OUT, &mut self.egress)?;
            Ok(egress.max(attach(&slot::GATE_IN, &mut self.ingress)?))
        };
        netns.enter(|| Ok(both()))?
    }
}

fn is_ethernet(ifname: &str) -> nix::Result<bool> {
    let entries = getifaddrs()?.filter(|entry| entry.interface_name == ifname);
    let mut kinds = entries.filter_map(|entry| Some(entry.address?.as_link_addr()?.hatype()));
    Ok(kinds.all(|kind| matches!(kind, ARPHRD_ETHER | ARPHRD_LOOPBACK)))
}
