//! The two things that we need from rtnetlink, in this thread's netns.

use std::{io, thread::sleep, time::Duration};

use drain_core::{
    netlink::{NETLINK_ROUTE, Netlink},
    time::Uptime,
};
use netlink_packet_core::Parseable;
use netlink_packet_route::{
    RouteNetlinkMessage,
    link::{LinkFlags, LinkMessage},
    tc::{TcAttribute, TcMessage},
};
use nix::net::if_::if_nametoindex;

pub fn set_loopback_up() -> io::Result<()> {
    let mut link = LinkMessage::default();
    // The same in every netns.
    link.header.index = 1;
    (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
    Netlink::open(NETLINK_ROUTE)?.execute(RouteNetlinkMessage::SetLink(link))
}

/// Waits until the interface's qdiscs hold no packet, or until `limit`.
pub fn await_empty_queue(ifname: &str, limit: Uptime) -> io::Result<()> {
    let index = if_nametoindex(ifname)?;
    let mut netlink = Netlink::open(NETLINK_ROUTE)?;
    loop {
        let mut is_empty = true;
        netlink.dump(RouteNetlinkMessage::GetQueueDiscipline(TcMessage::default()), |payload| {
            let qdisc = TcMessage::parse(payload).map_err(io::Error::other)?;
            let has_packets =
                |attribute| matches!(attribute, &TcAttribute::Stats(stats) if stats.qlen > 0);
            is_empty &= qdisc.header.index.cast_unsigned() != index
                || !qdisc.attributes.iter().any(has_packets);
            Ok(())
        })?;
        if is_empty || Uptime::now() >= limit {
            return Ok(());
        }
        sleep(Duration::from_millis(5).min(limit.remaining()));
    }
}
