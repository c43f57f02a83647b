//! What we need from rtnetlink, in this thread's netns.

use std::io;

use drain_core::{
    attachment,
    netlink::{NETLINK_ROUTE, Netlink},
};
use netlink_packet_core::DefaultNla;
use netlink_packet_route::{
    RouteNetlinkMessage,
    link::{LinkFlags, LinkMessage},
    tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};
use nix::{libc, net::if_::if_nametoindex};

/// The index of `lo`, which is the same in every netns.
pub const LOOPBACK: u32 = 1;

pub fn set_loopback_up() -> io::Result<()> {
    // A change waits for the rtnl lock, even one that changes nothing.
    if attachment::is_up("lo")? {
        return Ok(());
    }
    let mut link = LinkMessage::default();
    link.header.index = LOOPBACK;
    (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
    Netlink::open(NETLINK_ROUTE)?.execute(RouteNetlinkMessage::SetLink(link))
}

/// Removes a qdisc that the pod has put on the interface, with all that waits in it. A full queue
/// would drop the resets, or keep them until the link has gone.
pub fn remove_queue(ifname: &str) -> io::Result<()> {
    let Ok(index) = if_nametoindex(ifname) else { return Ok(()) };
    let mut root = TcMessage::default();
    (root.header.index, root.header.parent) = (index.cast_signed(), TcHandle::ROOT);
    match Netlink::open(NETLINK_ROUTE)?.execute(RouteNetlinkMessage::DelQueueDiscipline(root)) {
        // The interface has only the kernel's default.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Drops each SYN that comes in on the interface, as the lack of an interface is about to. The
/// filter goes with the interface.
pub fn drop_new_connections(ifname: &str) -> io::Result<()> {
    const TCA_BPF_OPS_LEN: u16 = 4;
    const TCA_BPF_OPS: u16 = 5;

    // The main plugin, or an earlier DEL, may have removed it already.
    let Ok(index) = if_nametoindex(ifname) else { return Ok(()) };
    let message = |kind: &str, parent| {
        let mut message = TcMessage::default();
        (message.header.index, message.header.parent) = (index.cast_signed(), parent);
        message.attributes.push(TcAttribute::Kind(kind.to_owned()));
        message
    };
    let mut netlink = Netlink::open(NETLINK_ROUTE)?;
    let mut qdisc = message("clsact", TcHandle::CLSACT);
    qdisc.header.handle = TcHandle { major: u16::MAX, minor: 0 };
    // This fails if the interface has an ingress qdisc of another kind, which serves as well.
    let _ = netlink.create(RouteNetlinkMessage::NewQueueDiscipline(qdisc));

    let program = syn_filter();
    let options = [
        TcFilterBpfOption::Other(DefaultNla::new(
            TCA_BPF_OPS_LEN,
            (program.len() as u16).to_ne_bytes().into(),
        )),
        TcFilterBpfOption::Other(DefaultNla::new(TCA_BPF_OPS, program.concat())),
        TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
    ];
    let mut filter = message("bpf", TcHandle { major: u16::MAX, minor: TcHandle::MIN_INGRESS });
    filter.header.info = (libc::ETH_P_ALL as u16).to_be().into();
    filter.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
    netlink.create(RouteNetlinkMessage::NewTrafficFilter(filter))
}

/// Classic BPF, each instruction as the bytes of a `struct sock_filter`.
fn syn_filter() -> [[u8; 8]; 16] {
    use libc::{
        BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JA, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX,
        BPF_MSH, BPF_RET,
    };
    const TCP: i32 = libc::IPPROTO_TCP;
    const SYN: i32 = 0x02;
    const TC_ACT_SHOT: i32 = 2;
    const TC_ACT_UNSPEC: i32 = -1;

    let jump = |code: u32, value: i32, if_so: u8, if_not: u8| {
        let ([a, b], [c, d, e, f]) = ((code as u16).to_ne_bytes(), value.to_ne_bytes());
        [a, b, if_so, if_not, c, d, e, f]
    };
    let step = |code, value| jump(code, value, 0, 0);
    let ip = |offset| libc::SKF_NET_OFF + offset;
    [
        step(BPF_LD | BPF_ABS, libc::SKF_AD_OFF + libc::SKF_AD_PROTOCOL),
        jump(BPF_JMP | BPF_JEQ, libc::ETH_P_IP, 0, 7),
        // IPv4: the protocol, that it is no later fragment, and the flags after a header of any length.
        step(BPF_LD | BPF_B | BPF_ABS, ip(9)),
        jump(BPF_JMP | BPF_JEQ, TCP, 0, 11),
        step(BPF_LD | BPF_H | BPF_ABS, ip(6)),
        jump(BPF_JMP | BPF_JSET, 0x1fff, 9, 0),
        step(BPF_LDX | BPF_B | BPF_MSH, ip(0)),
        step(BPF_LD | BPF_B | BPF_IND, ip(13)),
        step(BPF_JMP | BPF_JA, 4),
        // IPv6: the next header, and the flags.
        jump(BPF_JMP | BPF_JEQ, libc::ETH_P_IPV6, 0, 5),
        step(BPF_LD | BPF_B | BPF_ABS, ip(6)),
        jump(BPF_JMP | BPF_JEQ, TCP, 0, 3),
        step(BPF_LD | BPF_B | BPF_ABS, ip(40 + 13)),
        // Either.
        jump(BPF_JMP | BPF_JSET, SYN, 0, 1),
        step(BPF_RET, TC_ACT_SHOT),
        step(BPF_RET, TC_ACT_UNSPEC),
    ]
}
