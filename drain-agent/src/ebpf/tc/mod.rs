//! Attaches our tc programs to a pod's interface, in this thread's netns.
//!
//! They go under tcx from Linux 6.6, and on a `clsact` qdisc before. Neither takes a link or a pin,
//! so they outlive the agent and an uninstall, and go with the interface.

mod clsact;
pub mod slot;
mod tcx;

use anyhow::{bail, ensure};
use aya::programs::{SchedClassifier, TcAttachType};

use self::{
    clsact::{Clsact, Qdisc},
    slot::{Position, Slot},
    tcx::Tcx,
};

/// What to do about a program of the same name that is attached already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfPresent {
    Keep,
    /// The swap takes one step, so no packet is missed and none is seen twice.
    Replace,
    /// Something in front of the program keeps packets from it. Only tcx lets it move.
    Move,
}

/// Whether a program could stay where it was.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Found {
    Attached,
    Missing,
}

/// `qdisc_user` names what may want to add a qdisc of its own to the interface.
pub fn attach(
    ifname: &str,
    slot: &Slot,
    program: &mut SchedClassifier,
    if_present: IfPresent,
    qdisc_user: Option<&str>,
) -> anyhow::Result<Found> {
    loop {
        match Side::read(ifname, slot)?.attach(program, if_present, qdisc_user) {
            Err(error) if tcx::has_changed(&error) => {}
            result => return result,
        }
    }
}

/// One direction of an interface, as it was when it was read.
pub struct Side<'a> {
    slot: &'a Slot,
    /// `None` on a kernel without it.
    tcx: Option<Tcx>,
    clsact: Clsact<'a>,
}

impl<'a> Side<'a> {
    /// The direction in which `slot` is.
    pub fn read(ifname: &'a str, slot: &'a Slot) -> anyhow::Result<Self> {
        let (tcx, clsact) =
            (Tcx::read(ifname, slot.direction)?, Clsact::read(ifname, slot.direction)?);
        Ok(Self { slot, tcx, clsact })
    }

    pub fn has(&self, slot: &Slot) -> bool {
        self.is_under_tcx(slot) || self.clsact.has(slot)
    }

    pub fn is_under_tcx(&self, slot: &Slot) -> bool {
        self.tcx.as_ref().is_some_and(|tcx| tcx.index_of(slot).is_some())
    }

    /// Whether the slot's program is exactly where it would be attached now.
    pub fn is_in_position(&self) -> bool {
        match self.usable_tcx() {
            Some(tcx) => tcx.is_in_position(self.slot),
            None => self.clsact.has(self.slot),
        }
    }

    /// tcx runs before any qdisc, so it cannot hold a program that must follow one on a qdisc.
    fn usable_tcx(&self) -> Option<&Tcx> {
        let follows_qdisc =
            matches!(self.slot.position, Position::After(other) if self.clsact.has(other));
        self.tcx.as_ref().filter(|_| !follows_qdisc)
    }

    fn attach(
        self,
        program: &mut SchedClassifier,
        if_present: IfPresent,
        qdisc_user: Option<&str>,
    ) -> anyhow::Result<Found> {
        let (slot, may_use_tcx) = (self.slot, self.usable_tcx().is_some());
        let is_ingress_qdisc = self.clsact.qdisc == Some(Qdisc::Ingress);
        let fits_qdisc = !is_ingress_qdisc || slot.direction == TcAttachType::Ingress;
        if self.clsact.has(slot) {
            // It cannot go from a qdisc to tcx in one step, so it stays unless it has to move.
            let must_move = may_use_tcx && (if_present == IfPresent::Move || is_ingress_qdisc);
            if fits_qdisc && !must_move && !self.is_under_tcx(slot) {
                if if_present == IfPresent::Replace {
                    self.clsact.replace(slot, program)?;
                }
                return Ok(Found::Attached);
            }
            self.clsact.remove(slot)?;
        }
        match self.tcx.filter(|_| may_use_tcx) {
            Some(tcx) if tcx.index_of(slot).is_none() => tcx.insert(slot, program)?,
            Some(tcx) => match if_present {
                IfPresent::Keep => return Ok(Found::Attached),
                IfPresent::Replace => return tcx.replace(slot, program).map(|()| Found::Attached),
                IfPresent::Move => tcx.remove(slot)?.insert(slot, program)?,
            },
            None => {
                ensure!(
                    fits_qdisc,
                    "it has an ingress qdisc, beside which they can run only from Linux 6.6"
                );
                if let Some(user) = qdisc_user {
                    bail!("before Linux 6.6 they need a qdisc, which could be in the way of {user}")
                }
                self.clsact.insert(slot, program)?;
            }
        }
        Ok(Found::Missing)
    }
}
