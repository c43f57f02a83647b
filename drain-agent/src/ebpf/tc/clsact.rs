//! Filters on a `clsact` qdisc, which are all that Linux has before 6.6.
//!
//! An interface has one place for such a qdisc. While it is taken, `tc qdisc add` fails there for
//! everyone else, for `ingress` too.

use std::io;

use aya::programs::{
    Link, SchedClassifier, TcAttachType,
    tc::{self, NlOptions, SchedClassifierLink, SchedClassifierLinkId, TcAttachOptions},
};
use drain_core::netlink::{NETLINK_ROUTE, Netlink};
use netlink_packet_core::Parseable;
use netlink_packet_route::{
    RouteNetlinkMessage,
    tc::{TcAttribute, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};
use nix::net::if_::if_nametoindex;

use super::slot::Slot;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Qdisc {
    Clsact,
    /// It takes an egress filter without a word, and runs it on ingress.
    Ingress,
}

/// One direction of an interface, with the filters that it had when it was read.
pub struct Clsact<'a> {
    ifname: &'a str,
    pub qdisc: Option<Qdisc>,
    filters: Vec<TcMessage>,
}

impl<'a> Clsact<'a> {
    pub fn read(ifname: &'a str, direction: TcAttachType) -> io::Result<Self> {
        let qdiscs = dump(RouteNetlinkMessage::GetQueueDiscipline, ifname, TcHandle::CLSACT)?;
        let Some(found) = qdiscs.iter().find(|qdisc| qdisc.header.parent == TcHandle::CLSACT)
        else {
            return Ok(Self { ifname, qdisc: None, filters: Vec::new() });
        };
        let is_clsact = found.attributes.contains(&TcAttribute::Kind("clsact".to_owned()));
        let is_ingress = direction == TcAttachType::Ingress;
        let minor = if is_ingress { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
        let parent = TcHandle { major: u16::MAX, minor };
        Ok(Self {
            ifname,
            qdisc: Some(if is_clsact { Qdisc::Clsact } else { Qdisc::Ingress }),
            filters: dump(RouteNetlinkMessage::GetTrafficFilter, ifname, parent)?,
        })
    }

    pub fn has(&self, slot: &Slot) -> bool {
        let name = TcOption::Bpf(TcFilterBpfOption::ProgName(slot.name.to_owned()));
        let mut attributes = self.filters.iter().flat_map(|filter| &filter.attributes);
        attributes.any(|one| matches!(one, TcAttribute::Options(all) if all.contains(&name)))
    }

    pub fn insert(&self, slot: &Slot, program: &mut SchedClassifier) -> anyhow::Result<()> {
        // The qdisc may be there already.
        let _ = tc::qdisc_add_clsact(self.ifname);
        let options = NlOptions { priority: slot.priority, handle: handle(slot), classid: None };
        let options = TcAttachOptions::Netlink(options);
        let id = program.attach_with_options(self.ifname, slot.direction, options)?;
        keep(program, id)
    }

    pub fn replace(&self, slot: &Slot, program: &mut SchedClassifier) -> anyhow::Result<()> {
        let id = program.attach_to_link(self.link(slot)?)?;
        keep(program, id)
    }

    pub fn remove(&self, slot: &Slot) -> anyhow::Result<()> {
        Ok(self.link(slot)?.detach()?)
    }

    fn link(&self, slot: &Slot) -> io::Result<SchedClassifierLink> {
        SchedClassifierLink::attached(
            self.ifname,
            slot.direction,
            slot.priority,
            handle(slot),
            None,
        )
    }
}

fn handle(slot: &Slot) -> tc::TcHandle {
    tc::TcHandle::new(0, slot.handle)
}

/// Dropping the link would detach the filter.
fn keep(program: &mut SchedClassifier, id: SchedClassifierLinkId) -> anyhow::Result<()> {
    std::mem::forget(program.take_link(id)?);
    Ok(())
}

fn dump(
    request: fn(TcMessage) -> RouteNetlinkMessage,
    ifname: &str,
    parent: TcHandle,
) -> io::Result<Vec<TcMessage>> {
    let (mut message, mut found) = (TcMessage::default(), Vec::new());
    let index = if_nametoindex(ifname)?.cast_signed();
    (message.header.index, message.header.parent) = (index, parent);
    Netlink::open(NETLINK_ROUTE)?.dump(request(message), |payload| {
        // A message that the crate cannot read is of a kind that is not ours.
        found.extend(TcMessage::parse(payload));
        Ok(())
    })?;
    // Not by parent: an `ingress` qdisc gives all its filters that of the last to be added.
    found.retain(|one| one.header.index == index);
    Ok(found)
}
