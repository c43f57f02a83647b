//! Attaches the gate's filters to a pod's interface.
//!
//! They are clsact filters, which need no pin: they outlive the agent and an uninstall, and go with
//! the pod. Each agent swaps in its own programs in one step.

use anyhow::ensure;
use aya::programs::{
    SchedClassifier, TcAttachType,
    tc::{self, NlOptions, SchedClassifierLink, SchedClassifierLinkId, TcAttachOptions, TcHandle},
};
use drain_core::netns::Netns;
use nix::{ifaddrs::getifaddrs, libc::ARPHRD_ETHER};

/// Near the front, because a filter that accepts a packet hides it from those behind it.
const PRIORITY: u16 = 7;

pub struct Filters {
    pub ingress: SchedClassifier,
    pub egress: SchedClassifier,
}

/// Whether a pod had both filters before they were attached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Found {
    Attached,
    Missing,
}

impl Filters {
    pub fn attach(&mut self, netns: &Netns, ifname: &str) -> anyhow::Result<Found> {
        netns.enter(|| Ok(self.attach_here(ifname)))?
    }

    /// Adds those that something has removed. It costs little where nothing has.
    pub fn put_back(&mut self, netns: &Netns, ifname: &str) -> anyhow::Result<Found> {
        let added = netns.enter(|| Ok(self.each(ifname).map(|mut filter| filter.add().is_ok())))?;
        Ok(if added.contains(&true) { Found::Missing } else { Found::Attached })
    }

    fn attach_here(&mut self, ifname: &str) -> anyhow::Result<Found> {
        let entries = getifaddrs()?.filter(|entry| entry.interface_name == ifname);
        let mut kinds = entries.filter_map(|entry| Some(entry.address?.as_link_addr()?.hatype()));
        ensure!(kinds.all(|kind| kind == ARPHRD_ETHER), "it does not carry Ethernet frames");
        let mut found = Found::Attached;
        for mut filter in self.each(ifname) {
            match filter.add() {
                Ok(()) => found = Found::Missing,
                Err(error) => filter.replace().map_err(|_| error)?,
            }
        }
        Ok(found)
    }

    /// It first adds their qdisc, which may be there already.
    fn each<'a>(&'a mut self, ifname: &'a str) -> [Filter<'a>; 2] {
        let _ = tc::qdisc_add_clsact(ifname);
        let filter = |program, direction, minor| Filter {
            program,
            ifname,
            direction,
            handle: TcHandle::new(0, minor),
        };
        [
            filter(&mut self.egress, TcAttachType::Egress, 9755),
            filter(&mut self.ingress, TcAttachType::Ingress, 9754),
        ]
    }
}

struct Filter<'a> {
    program: &'a mut SchedClassifier,
    ifname: &'a str,
    direction: TcAttachType,
    handle: TcHandle,
}

impl Filter<'_> {
    /// It fails if there is one already.
    fn add(&mut self) -> anyhow::Result<()> {
        let options = TcAttachOptions::Netlink(NlOptions {
            priority: PRIORITY,
            handle: self.handle,
            classid: None,
        });
        let id = self.program.attach_with_options(self.ifname, self.direction, options)?;
        self.keep(id)
    }

    fn replace(&mut self) -> anyhow::Result<()> {
        let earlier = SchedClassifierLink::attached(
            self.ifname,
            self.direction,
            PRIORITY,
            self.handle,
            None,
        )?;
        let id = self.program.attach_to_link(earlier)?;
        self.keep(id)
    }

    /// Dropping the link would detach the filter.
    fn keep(&mut self, id: SchedClassifierLinkId) -> anyhow::Result<()> {
        std::mem::forget(self.program.take_link(id)?);
        Ok(())
    }
}
