//! Attaches the gate's filters to a pod's interface.
//!
//! They are clsact filters, which need no pin: they outlive the agent and an uninstall, and go with
//! the pod. Each agent swaps in its own programs in one step.

use anyhow::ensure;
use aya::programs::{
    SchedClassifier, TcAttachType,
    tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle},
};
use drain_core::netns::Netns;
use nix::{ifaddrs::getifaddrs, libc::ARPHRD_ETHER};

/// Near the front, because a filter that accepts a packet hides it from those behind it.
const PRIORITY: u16 = 7;

pub struct Filters {
    pub ingress: SchedClassifier,
    pub egress: SchedClassifier,
}

impl Filters {
    pub fn attach(&mut self, netns: &Netns, ifname: &str) -> anyhow::Result<()> {
        netns.enter(|| Ok(self.attach_here(ifname)))?
    }

    fn attach_here(&mut self, ifname: &str) -> anyhow::Result<()> {
        let entries = getifaddrs()?.filter(|entry| entry.interface_name == ifname);
        let mut kinds = entries.filter_map(|entry| Some(entry.address?.as_link_addr()?.hatype()));
        ensure!(kinds.all(|kind| kind == ARPHRD_ETHER), "it does not carry Ethernet frames");
        // It may be there already.
        let _ = tc::qdisc_add_clsact(ifname);
        put(&mut self.egress, ifname, TcAttachType::Egress, TcHandle::new(0, 9755))?;
        put(&mut self.ingress, ifname, TcAttachType::Ingress, TcHandle::new(0, 9754))
    }
}

fn put(
    program: &mut SchedClassifier,
    ifname: &str,
    direction: TcAttachType,
    handle: TcHandle,
) -> anyhow::Result<()> {
    let options = NlOptions { priority: PRIORITY, handle, classid: None };
    let id = match program.attach_with_options(ifname, direction, TcAttachOptions::Netlink(options))
    {
        Ok(id) => id,
        Err(error) => {
            let earlier = SchedClassifierLink::attached(ifname, direction, PRIORITY, handle, None)?;
            program.attach_to_link(earlier).map_err(|_| error)?
        }
    };
    // Dropping the link would detach the filter.
    std::mem::forget(program.take_link(id)?);
    Ok(())
}
