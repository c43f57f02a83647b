//! Filters on a `clsact` qdisc, which are all that Linux has before 6.6.
//!
//! An interface has one place for such a qdisc. While it is taken, `tc qdisc add` fails there for
//! everyone else, for `ingress` too.

use std::io;

use aya::programs::{
    SchedClassifier, TcAttachType,
    tc::{self, NlOptions, SchedClassifierLink, SchedClassifierLinkId, TcAttachOptions},
};
use drain_core::netlink::{NETLINK_ROUTE, Netlink};
use netlink_packet_core::Parseable;
use netlink_packet_route::{
    RouteNetlinkMessage,
    tc::{TcAttribute, TcHandle, TcMessage},
};
use nix::net::if_::if_nametoindex;

/// Near the front, because a filter that accepts a packet hides it from those behind it.
const PRIORITY: u16 = 7;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Filter,
    /// It stands between the filter and the wire.
    Shifter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Qdisc {
    Clsact,
    /// It takes an egress filter without a word, and runs it on ingress.
    Ingress,
}

/// What is in that place, for an interface of this thread's netns.
pub fn qdisc(ifname: &str) -> io::Result<Option<Qdisc>> {
    let all = dump(RouteNetlinkMessage::GetQueueDiscipline, ifname, TcHandle::CLSACT)?;
    let clsact = TcAttribute::Kind("clsact".to_owned());
    let in_place = all.iter().filter(|qdisc| qdisc.header.parent == TcHandle::CLSACT);
    let mut kinds = in_place.map(|qdisc| qdisc.attributes.contains(&clsact));
    Ok(kinds.next().map(|is_clsact| if is_clsact { Qdisc::Clsact } else { Qdisc::Ingress }))
}

/// The place of one of the gate's programs, on an interface of this thread's netns.
#[derive(Clone, Copy)]
pub struct Clsact<'a> {
    pub ifname: &'a str,
    pub direction: TcAttachType,
    pub role: Role,
}

impl Clsact<'_> {
    pub fn is_taken(self) -> io::Result<bool> {
        let minor = if self.is_ingress() { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
        let parent = TcHandle { major: u16::MAX, minor };
        let filters = dump(RouteNetlinkMessage::GetTrafficFilter, self.ifname, parent)?;
        let ours = TcHandle::from(u32::from(self.handle()));
        Ok(filters.iter().any(|filter| filter.header.handle == ours))
    }

    pub fn add(self, program: &mut SchedClassifier) -> anyhow::Result<()> {
        // It may be there already.
        let _ = tc::qdisc_add_clsact(self.ifname);
        let options = NlOptions { priority: self.priority(), handle: self.handle(), classid: None };
        let options = TcAttachOptions::Netlink(options);
        let id = program.attach_with_options(self.ifname, self.direction, options)?;
        keep(program, id)
    }

    /// In one step: no packet is missed, and none is seen twice.
    pub fn replace(self, program: &mut SchedClassifier) -> anyhow::Result<()> {
        let id = program.attach_to_link(self.link()?)?;
        keep(program, id)
    }

    pub fn remove(self) -> anyhow::Result<()> {
        Ok(aya::programs::Link::detach(self.link()?)?)
    }

    fn link(self) -> io::Result<SchedClassifierLink> {
        SchedClassifierLink::attached(
            self.ifname,
            self.direction,
            self.priority(),
            self.handle(),
            None,
        )
    }

    fn priority(self) -> u16 {
        match self.role {
            Role::Filter => PRIORITY,
            Role::Shifter if self.is_ingress() => PRIORITY - 1,
            Role::Shifter => PRIORITY + 1,
        }
    }

    fn handle(self) -> tc::TcHandle {
        let of_ingress = if self.role == Role::Filter { 9754 } else { 9756 };
        tc::TcHandle::new(0, of_ingress + u16::from(!self.is_ingress()))
    }

    fn is_ingress(self) -> bool {
        self.direction == TcAttachType::Ingress
    }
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
        // One that the crate cannot read is of a kind that is not ours.
        found.extend(TcMessage::parse(payload));
        Ok(())
    })?;
    // Not by parent: an `ingress` qdisc gives all its filters that of the last to be added.
    found.retain(|one| one.header.index == index);
    Ok(found)
}
