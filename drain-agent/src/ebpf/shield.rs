//! Attaches the shield to a terminating pod's interface, and the program that counts its refusals.
//! An attach waits for an RCU grace period.

use std::{
    collections::{HashMap, HashSet},
    fmt,
};

use anyhow::ensure;
use aya::programs::{
    LinkOrder, ProgramId, SchedClassifier, TcAttachType,
    links::FdLink,
    tc::{self, NlOptions, TcAttachOptions},
};
use drain_core::netns::Netns;

use super::{
    Pins,
    clsact::{self, Qdisc},
    pins::SHIELD_PROGRAM,
    shifter,
    tcx::Tcx,
};

const LINK_PREFIX: &str = "drain_shield_link_";

pub const REFUSALS_PROGRAM: &str = "drain_refusals";

pub struct Shield {
    program: SchedClassifier,
    refusals: SchedClassifier,
    links: Links,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ShieldJob {
    Shield,
    CountRefusals,
}

/// One of the two programs on one interface.
#[derive(Clone)]
pub struct Place {
    pub netns: u64,
    pub ifname: String,
    pub job: ShieldJob,
}

impl Shield {
    pub fn new(program: SchedClassifier, refusals: SchedClassifier, pins: Option<&Pins>) -> Self {
        let links = pins.cloned().map_or_else(|| Links::Owned(HashMap::new()), Links::Pinned);
        Self { program, refusals, links }
    }

    pub fn attach(&mut self, netns: &Netns, place: &Place) -> anyhow::Result<()> {
        let name = place.link_name();
        if self.links.has(&name) {
            return Ok(());
        }
        let link = netns.enter(|| {
            Ok(match place.job {
                ShieldJob::Shield => attach_shield(&mut self.program, &place.ifname),
                ShieldJob::CountRefusals => attach_refusals(&mut self.refusals, &place.ifname),
            })
        })??;
        link.map_or(Ok(()), |link| self.links.keep(name, link))
    }

    /// A clsact filter has no link. It goes with its interface, and is idle until then.
    pub fn detach(&mut self, place: &Place) -> anyhow::Result<()> {
        self.links.remove(&place.link_name())
    }

    /// Removes what an earlier agent attached, but for these.
    pub fn detach_all_but(&mut self, kept: &[Place]) -> anyhow::Result<()> {
        let Links::Pinned(pins) = &self.links else { return Ok(()) };
        let kept: HashSet<_> = kept.iter().map(Place::link_name).collect();
        let is_stale = |name: &String| name.starts_with(LINK_PREFIX) && !kept.contains(name);
        pins.names().into_iter().filter(is_stale).try_for_each(|name| Ok(pins.remove(&name)?))
    }
}

impl Place {
    /// Both have the one prefix, so that an older agent removes both after a rollback.
    fn link_name(&self) -> String {
        // bpffs allows no dot in a name.
        let ifname: String = self.ifname.bytes().map(|byte| format!("{byte:02x}")).collect();
        let kind = if self.job == ShieldJob::Shield { "" } else { "out_" };
        format!("{LINK_PREFIX}{kind}{}_{ifname}", self.netns)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let program =
            if self.job == ShieldJob::Shield { "the shield" } else { "the counter of refusals" };
        write!(f, "{program} to {}", self.ifname)
    }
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
fn attach_shield(program: &mut SchedClassifier, ifname: &str) -> anyhow::Result<Option<FdLink>> {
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
    attach_to_qdisc(program, SHIELD_PROGRAM, ifname, ingress).map(|()| None)
}

/// The same. It goes last, and so comes between no two programs that must stay together.
fn attach_refusals(program: &mut SchedClassifier, ifname: &str) -> anyhow::Result<Option<FdLink>> {
    let (egress, last) = (TcAttachType::Egress, TcAttachOptions::TcxOrder(LinkOrder::last()));
    if let Ok(id) = program.attach_with_options(ifname, egress, last) {
        return Ok(Some(program.take_link(id)?.try_into()?));
    }
    ensure!(
        clsact::qdisc(ifname)? != Some(Qdisc::Ingress),
        "it has an ingress qdisc, beside which that can run only from Linux 6.6"
    );
    attach_to_qdisc(program, REFUSALS_PROGRAM, ifname, egress).map(|()| None)
}

/// tcx came with Linux 6.6.
fn attach_to_qdisc(
    program: &mut SchedClassifier,
    name: &str,
    ifname: &str,
    direction: TcAttachType,
) -> anyhow::Result<()> {
    // The qdisc, and an earlier agent's filter, may be there already.
    let _ = tc::qdisc_add_clsact(ifname);
    let _ = tc::qdisc_detach_program(ifname, direction, name);
    let options = TcAttachOptions::Netlink(NlOptions::default());
    let id = program.attach_with_options(ifname, direction, options)?;
    // Dropping the link would detach by interface index, in whatever netns the thread is in then.
    std::mem::forget(program.take_link(id)?);
    Ok(())
}
