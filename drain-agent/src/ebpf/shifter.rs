//! Gives a pod its shifter, which stands between the gate's filters and the wire.
//!
//! Nothing here or anywhere else replaces or removes one: the streams that it has shifted need it
//! until the interface goes.

use anyhow::{Context, bail, ensure};
use aya::{
    Ebpf, EbpfLoader,
    programs::{SchedClassifier, TcAttachType},
};
use drain_ebpf::SHIFTER;

use super::{
    btf,
    clsact::{self, Clsact, Qdisc, Role},
    filters,
    load::program,
    tcx::Tcx,
};

pub const INGRESS_PROGRAM: &str = "drain_shift_in";
pub const EGRESS_PROGRAM: &str = "drain_shift_out";

pub struct Shifters {
    /// It is kept, because one can be made only at the agent's start.
    loader: EbpfLoader<'static>,
    has_tcx: bool,
}

impl Shifters {
    pub fn new(has_tcx: bool) -> nix::Result<Self> {
        Ok(Self { loader: btf::loader()?, has_tcx })
    }

    /// For an interface of this thread's netns. It fails unless the interface then has a shifter
    /// that sees every segment which the filters see.
    pub fn attach(&mut self, ifname: &str, qdisc_user: Option<&str>) -> anyhow::Result<()> {
        let read = |direction| Side::read(ifname, direction, self.has_tcx);
        let (ingress, egress) = (read(TcAttachType::Ingress)?, read(TcAttachType::Egress)?);
        let filter = egress.tcx.as_ref().and_then(|tcx| tcx.find(filters::EGRESS_PROGRAM));
        if filter.is_none() {
            ensure!(egress.is_on_qdisc(Role::Filter)?, "the gate's filters are not there");
            if let Some(user) = qdisc_user {
                bail!("the shifter would need a qdisc, which {user} could remove");
            }
        }
        let is_in_place = match (&ingress.tcx, &egress.tcx) {
            (Some(ingress), Some(egress)) if filter.is_some() => [
                ingress.is_first(INGRESS_PROGRAM),
                egress.are_adjacent([filters::EGRESS_PROGRAM, EGRESS_PROGRAM]),
            ],
            (Some(tcx), _) => [tcx.is_first(INGRESS_PROGRAM), egress.is_on_qdisc(Role::Shifter)?],
            (None, _) => [ingress.is_on_qdisc(Role::Shifter)?, egress.is_on_qdisc(Role::Shifter)?],
        };
        if is_in_place == [true; 2] {
            return Ok(());
        }
        ensure!(
            !ingress.has(INGRESS_PROGRAM)? && !egress.has(EGRESS_PROGRAM)?,
            "something has removed or bypassed a part of its shifter"
        );

        let mut ebpf = self.load().context("the kernel refused the shifter")?;
        // Ingress comes first, because no shift can begin without the other.
        let inward: &mut SchedClassifier = program(&mut ebpf, INGRESS_PROGRAM)?;
        match &ingress.tcx {
            Some(tcx) => tcx.attach_first(inward)?,
            None => ingress.place(Role::Shifter).add(inward)?,
        }
        let outward: &mut SchedClassifier = program(&mut ebpf, EGRESS_PROGRAM)?;
        match egress.tcx.as_ref().zip(filter) {
            Some((tcx, filter)) => tcx.attach_after(filter, outward),
            None => egress.place(Role::Shifter).add(outward),
        }
    }

    fn load(&mut self) -> anyhow::Result<Ebpf> {
        let mut ebpf = self.loader.load(SHIFTER)?;
        for name in [INGRESS_PROGRAM, EGRESS_PROGRAM] {
            program::<SchedClassifier>(&mut ebpf, name)?.load()?;
        }
        Ok(ebpf)
    }
}

/// One direction of an interface, as it was when it was read.
struct Side<'a> {
    ifname: &'a str,
    direction: TcAttachType,
    has_clsact: bool,
    tcx: Option<Tcx>,
}

impl<'a> Side<'a> {
    fn read(ifname: &'a str, direction: TcAttachType, has_tcx: bool) -> anyhow::Result<Self> {
        let has_clsact = clsact::qdisc(ifname)? == Some(Qdisc::Clsact);
        let tcx = has_tcx.then(|| Tcx::read(ifname, direction)).transpose()?;
        Ok(Self { ifname, direction, has_clsact, tcx })
    }

    fn has(&self, name: &str) -> anyhow::Result<bool> {
        let is_under_tcx = self.tcx.as_ref().is_some_and(|tcx| tcx.find(name).is_some());
        Ok(is_under_tcx || self.is_on_qdisc(Role::Shifter)?)
    }

    fn is_on_qdisc(&self, role: Role) -> anyhow::Result<bool> {
        Ok(self.has_clsact && self.place(role).is_taken()?)
    }

    fn place(&self, role: Role) -> Clsact<'a> {
        Clsact { ifname: self.ifname, direction: self.direction, role }
    }
}
