//! Attaches the shield to a pod's interface. An attach waits for an RCU grace period.

use std::collections::{HashMap, HashSet};

use aya::programs::{
    LinkOrder, ProgramId, SchedClassifier, TcAttachType,
    links::FdLink,
    tc::{self, NlOptions, TcAttachOptions},
};
use drain_core::netns::Netns;

use super::{Pins, pins::SHIELD_PROGRAM, shifter, tcx::Tcx};

const LINK_PREFIX: &str = "drain_shield_link_";

pub struct Shield {
    program: SchedClassifier,
    links: Links,
}

impl Shield {
    pub fn new(program: SchedClassifier, pins: Option<&Pins>) -> Self {
        let links = pins.cloned().map_or_else(|| Links::Owned(HashMap::new()), Links::Pinned);
        Self { program, links }
    }

    pub fn attach(&mut self, netns: &Netns, ifname: &str) -> anyhow::Result<()> {
        let name = link_name(netns.cookie(), ifname);
        if self.links.has(&name) {
            return Ok(());
        }
        let link = netns.enter(|| Ok(attach_here(&mut self.program, ifname)))??;
        link.map_or(Ok(()), |link| self.links.keep(name, link))
    }

    /// A clsact filter has no link. It goes with its interface, and is idle until then.
    pub fn detach(&mut self, netns: u64, ifname: &str) -> anyhow::Result<()> {
        self.links.remove(&link_name(netns, ifname))
    }

    /// Removes what an earlier agent attached, but for these netns and interfaces.
    pub fn detach_all_but(&mut self, kept: &[(u64, String)]) -> anyhow::Result<()> {
        let Links::Pinned(pins) = &self.links else { return Ok(()) };
        let kept: HashSet<_> =
            kept.iter().map(|(netns, ifname)| link_name(*netns, ifname)).collect();
        let is_stale = |name: &String| name.starts_with(LINK_PREFIX) && !kept.contains(name);
        pins.names().into_iter().filter(is_stale).try_for_each(|name| Ok(pins.remove(&name)?))
    }
}

fn link_name(netns: u64, ifname: &str) -> String {
    // bpffs allows no dot in a name.
    let ifname: String = ifname.bytes().map(|byte| format!("{byte:02x}")).collect();
    format!("{LINK_PREFIX}{netns}_{ifname}")
}

/// What keeps tcx links attached, by name.
enum Links {
    Pinned(Pins),
    Owned(HashMap<String, FdLink>),
}

impl Links {
    fn has(&self, name: &str) -> bool {
        match self {
            Self::Pinned(pins) => pins.path(name).exists(),
            Self::Owned(links) => links.contains_key(name),
        }
    }

    fn keep(&mut self, name: String, link: FdLink) -> anyhow::Result<()> {
        match self {
            Self::Pinned(pins) => drop(link.pin(pins.path(&name))?),
            Self::Owned(links) => drop(links.insert(name, link)),
        }
        Ok(())
    }

    fn remove(&mut self, name: &str) -> anyhow::Result<()> {
        match self {
            Self::Pinned(pins) => pins.remove(name)?,
            Self::Owned(links) => drop(links.remove(name)),
        }
        Ok(())
    }
}

/// Gives the tcx link, or `None` for a clsact filter.
fn attach_here(program: &mut SchedClassifier, ifname: &str) -> anyhow::Result<Option<FdLink>> {
    let ingress = TcAttachType::Ingress;
    // First in line, because a program that accepts a packet hides it from those behind it. But it
    // compares acknowledgements with the socket's numbers, and so must follow a shifter.
    let find_shifter =
        || Some(Tcx::read(ifname, ingress).ok()?.find(shifter::INGRESS_PROGRAM)?.id());
    loop {
        let shifter = find_shifter();
        let order = shifter.map_or_else(LinkOrder::first, |id| {
            // SAFETY: the id is that of a program which stays for as long as the interface.
            LinkOrder::after_program_id(unsafe { ProgramId::new(id) })
        });
        let Ok(id) = program.attach_with_options(ifname, ingress, TcAttachOptions::TcxOrder(order))
        else {
            break;
        };
        let link = program.take_link(id)?;
        // Another thread may have attached the shifter meanwhile.
        if find_shifter() == shifter {
            return Ok(Some(link.try_into()?));
        }
    }
    // tcx came with Linux 6.6. The qdisc, and an earlier agent's filter, may be there already.
    let _ = tc::qdisc_add_clsact(ifname);
    let _ = tc::qdisc_detach_program(ifname, ingress, SHIELD_PROGRAM);
    let id = program.attach_with_options(
        ifname,
        ingress,
        TcAttachOptions::Netlink(NlOptions::default()),
    )?;
    // Dropping the link would detach by interface index, in whatever netns the thread is in then.
    std::mem::forget(program.take_link(id)?);
    Ok(None)
}
