//! Attaches the gate's filters to a pod's interface.
//!
//! They need no pin: they outlive the agent and an uninstall, and go with the pod. Each agent swaps
//! in its own programs in one step.

use anyhow::{bail, ensure};
use aya::programs::{SchedClassifier, TcAttachType};
use drain_core::netns::Netns;
use nix::{
    ifaddrs::getifaddrs,
    libc::{ARPHRD_ETHER, ARPHRD_LOOPBACK},
};

use super::{
    clsact::{self, Clsact, Qdisc, Role},
    shifter::{self, Shifters},
    tcx::Tcx,
};

pub const EGRESS_PROGRAM: &str = "drain_gate_out";
pub const INGRESS_PROGRAM: &str = "drain_gate_in";

pub struct Filters {
    both: [Filter; 2],
    shifters: Shifters,
    has_tcx: bool,
}

struct Filter {
    name: &'static str,
    direction: TcAttachType,
    program: SchedClassifier,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Job {
    /// Adds them, or swaps this agent's in.
    Attach,
    /// Adds those that something has removed. It costs little where nothing has.
    PutBack,
    /// The same, for filters that have missed a packet. Where it can, it moves them to the front.
    PutFirst,
}

/// Whether a pod had both filters in their place before the job.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Found {
    Attached,
    Missing,
}

impl Filters {
    pub fn new(ingress: SchedClassifier, egress: SchedClassifier) -> nix::Result<Self> {
        let both = [
            Filter { name: EGRESS_PROGRAM, direction: TcAttachType::Egress, program: egress },
            Filter { name: INGRESS_PROGRAM, direction: TcAttachType::Ingress, program: ingress },
        ];
        let has_tcx = Tcx::is_supported();
        Ok(Self { both, shifters: Shifters::new(has_tcx)?, has_tcx })
    }

    /// On the same thread as [`Self::run`], so that neither moves a program under the other.
    pub fn attach_shifter(
        &mut self,
        netns: &Netns,
        ifname: &str,
        qdisc_user: Option<&str>,
    ) -> anyhow::Result<()> {
        netns.enter(|| Ok(self.shifters.attach(ifname, qdisc_user)))?
    }

    /// `qdisc_user` is what may want to add a qdisc of its own to the interface.
    pub fn run(
        &mut self,
        job: Job,
        netns: &Netns,
        ifname: &str,
        qdisc_user: Option<&str>,
    ) -> anyhow::Result<Found> {
        netns.enter(|| Ok(self.run_here(job, ifname, qdisc_user)))?
    }

    fn run_here(
        &mut self,
        job: Job,
        ifname: &str,
        qdisc_user: Option<&str>,
    ) -> anyhow::Result<Found> {
        ensure!(job != Job::Attach || is_ethernet(ifname)?, "it does not carry Ethernet frames");
        let (qdisc, mut found) = (clsact::qdisc(ifname)?, Found::Attached);
        for filter in &mut self.both {
            let place = Clsact { ifname, direction: filter.direction, role: Role::Filter };
            let tcx = self.has_tcx.then(|| Tcx::read(ifname, filter.direction)).transpose()?;
            let is_on_qdisc = qdisc.is_some() && place.is_taken()?;
            // One that an earlier agent left there stays, because no move could be made in one step.
            let may_stay = |tcx: &Tcx| tcx.find(filter.name).is_none() && job != Job::PutFirst;
            if is_on_qdisc && qdisc == Some(Qdisc::Clsact) && tcx.as_ref().is_none_or(may_stay) {
                if job == Job::Attach {
                    place.replace(&mut filter.program)?;
                }
                continue;
            }
            if is_on_qdisc {
                place.remove()?;
            }
            found = found.max(match (tcx, qdisc, qdisc_user) {
                (Some(tcx), ..) => filter.attach_by_tcx(&tcx, job)?,
                (None, Some(Qdisc::Ingress), _) => {
                    bail!("it has an ingress qdisc, beside which they can run only from Linux 6.6")
                }
                (None, _, Some(user)) => {
                    bail!("before Linux 6.6 they need a qdisc, which could be in the way of {user}")
                }
                (None, _, None) => place.add(&mut filter.program).map(|()| Found::Missing)?,
            });
        }
        Ok(found)
    }
}

impl Filter {
    fn attach_by_tcx(&self, tcx: &Tcx, job: Job) -> anyhow::Result<Found> {
        match tcx.find(self.name) {
            Some(old) if job == Job::PutFirst => tcx.detach(old)?,
            Some(old) => return tcx.replace(old, &self.program).map(|()| Found::Attached),
            None => {}
        }
        // What comes in must have the socket's numbers again before the filter sees it.
        match tcx.find(shifter::INGRESS_PROGRAM) {
            Some(shifter) => tcx.attach_after(shifter, &self.program)?,
            None => tcx.attach_first(&self.program)?,
        }
        Ok(Found::Missing)
    }
}

fn is_ethernet(ifname: &str) -> nix::Result<bool> {
    let entries = getifaddrs()?.filter(|entry| entry.interface_name == ifname);
    let mut kinds = entries.filter_map(|entry| Some(entry.address?.as_link_addr()?.hatype()));
    Ok(kinds.all(|kind| matches!(kind, ARPHRD_ETHER | ARPHRD_LOOPBACK)))
}
