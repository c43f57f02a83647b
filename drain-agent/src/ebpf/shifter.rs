//! Gives a pod its shifter, which stands between the gate's filters and the wire.
//!
//! Nothing here or anywhere else replaces or removes one: the streams that it has shifted need it
//! until the interface goes.

use anyhow::{Context, bail, ensure};
use aya::{Ebpf, programs::SchedClassifier};
use drain_core::netns::Netns;
use drain_ebpf::SHIFTER;

use super::{
    object::{loader, program},
    tc::{
        self, IfPresent, Side,
        slot::{GATE_OUT, SHIFT_IN, SHIFT_OUT},
    },
};

/// Fails unless the interface then has a shifter that sees every segment which the filters see.
pub fn attach_shifter(netns: &Netns, ifname: &str, qdisc_user: Option<&str>) -> anyhow::Result<()> {
    netns.enter(|| Ok(attach(ifname, qdisc_user)))?
}

fn attach(ifname: &str, qdisc_user: Option<&str>) -> anyhow::Result<()> {
    let (ingress, egress) = (Side::read(ifname, &SHIFT_IN)?, Side::read(ifname, &SHIFT_OUT)?);
    ensure!(egress.has(&GATE_OUT), "the gate's filters are not there");
    if let Some(user) = qdisc_user.filter(|_| !egress.is_under_tcx(&GATE_OUT)) {
        bail!("the shifter would need a qdisc, which {user} could remove");
    }
    if ingress.is_in_position() && egress.is_in_position() {
        return Ok(());
    }
    ensure!(
        !ingress.has(&SHIFT_IN) && !egress.has(&SHIFT_OUT),
        "something has removed or bypassed a part of its shifter"
    );

    let mut ebpf = load().context("the kernel refused the shifter")?;
    // Ingress comes first, because no shift can begin without the egress half.
    for slot in [&SHIFT_IN, &SHIFT_OUT] {
        tc::attach(ifname, slot, program(&mut ebpf, slot.name)?, IfPresent::Keep, None)?;
    }
    Ok(())
}

fn load() -> anyhow::Result<Ebpf> {
    let mut ebpf = loader().load(SHIFTER)?;
    for slot in [SHIFT_IN, SHIFT_OUT] {
        program::<SchedClassifier>(&mut ebpf, slot.name)?.load()?;
    }
    Ok(ebpf)
}
