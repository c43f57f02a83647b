//! Thousands of insertions of each kind go into seeded streams on a bad network.

mod goaways;
mod headers;

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::AsRawFd,
    thread,
};

use drain_tests::{
    gate::{ENDLESS, Hook},
    lab::{self, FAMILIES, Lab, Pod},
    netns::Netns,
    shell::{PATIENCE, eventually, sh, wait_for},
};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt},
};
use socket2::{Domain, SockRef, Socket, Type};

use crate::with_gates;

/// For each listener. Each client makes its connections from one port, so their tuple is the same.
const CLIENTS: u16 = 32;
const CONNECTIONS_EACH: u64 = 2;

/// It is told whether the client's window is tiny.
type Dial<'a> = &'a dyn Fn(bool) -> TcpStream;

#[derive(Clone, Copy)]
struct Ends {
    /// It is told whether it may speak first.
    serve: fn(TcpStream, bool),
    /// It gets a seed.
    call: fn(Dial<'_>, u64),
}

fn prepared(stream: TcpStream) -> TcpStream {
    stream.set_nodelay(true).and(stream.set_read_timeout(Some(4 * PATIENCE))).unwrap();
    stream
}

fn dial(from: &Netns, port: u16, to: SocketAddr, has_tiny_window: bool) -> TcpStream {
    let stream: TcpStream = wait_for("the last connection on this tuple to end", || {
        let socket =
            from.enter(|| Socket::new(Domain::for_address(to), Type::STREAM, None)).unwrap();
        let window = if has_tiny_window { 1 } else { 1 << 16 };
        setsockopt(&socket, sockopt::RcvBufForce, &window).unwrap();
        let any = if to.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() };
        socket
            .set_reuse_address(true)
            .and(socket.bind(&SocketAddr::new(any, port).into()))
            .unwrap();
        match socket.connect(&to.into()) {
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable => None,
            connected => Some(connected.map(|()| socket.into()).unwrap()),
        }
    });
    prepared(stream)
}

/// Such a listener has no socket for a connection until its first bytes have come.
fn defer_accept(listener: &TcpListener) {
    let seconds: libc::c_int = 30;
    // SAFETY: the option takes an int, which outlives the call.
    let result = unsafe {
        let value = (&raw const seconds).cast();
        libc::setsockopt(listener.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, value, 4)
    };
    assert_eq!(result, 0);
}

/// The node holds some packets of each direction back, in a slow queue that the others pass.
fn reorder(pod: &Pod) {
    for link in ["uplink", pod.host_interface()] {
        sh(format!(
            "tc qdisc add dev {link} root handle 1: htb
            tc class add dev {link} parent 1: classid 1:2 htb rate 8mbit burst 1 cburst 1 quantum 1500"
        ));
    }
    sh(
        "nft 'table inet order { chain forward { type filter hook forward priority 20; numgen random mod 100 < 5 meta priority set 0x10002; }; }'",
    );
}

/// One of the netns's own TCP counters.
fn counter(netns: &Netns, name: &str) -> u64 {
    let page = netns.sh("cat /proc/net/netstat /proc/net/snmp | grep ^Tcp");
    let lines = Vec::from_iter(page.lines().map(str::split_whitespace));
    let mut all = lines.chunks(2).flat_map(|pair| pair[0].clone().zip(pair[1].clone()));
    all.find(|&(column, _)| column == name).unwrap().1.parse().unwrap()
}

/// Gives the number of connections.
fn play(lab: &Lab, pod: &Pod, segment_size: u32, Ends { serve, call }: Ends) -> u64 {
    let listeners = FAMILIES.into_iter().flat_map(|family| [(family, true), (family, false)]);
    let listeners = Vec::from_iter(listeners.map(|(family, speaks_first)| {
        let (listener, address) = pod.listen(family);
        SockRef::from(&listener).set_tcp_mss(segment_size).unwrap();
        // A client that has failed makes no more connections.
        SockRef::from(&listener).set_read_timeout(Some(8 * PATIENCE)).unwrap();
        if !speaks_first && address.port() % 8 < 4 {
            defer_accept(&listener);
        }
        (listener, address, speaks_first)
    }));
    let each = usize::from(CLIENTS) * CONNECTIONS_EACH as usize;
    thread::scope(|scope| {
        for (listener, address, speaks_first) in &listeners {
            scope.spawn(move || {
                for stream in listener.incoming().take(each) {
                    let stream = prepared(stream.unwrap());
                    scope.spawn(move || serve(stream, *speaks_first));
                }
            });
            for port in 20_000..20_000 + CLIENTS {
                let first_seed = u64::from(address.port()) << 32 | u64::from(port) << 8;
                let seeds = first_seed..first_seed + CONNECTIONS_EACH;
                let dial =
                    move |has_tiny_window| dial(&lab.client, port, *address, has_tiny_window);
                scope.spawn(move || seeds.for_each(|seed| call(&dial, seed)));
            }
        }
    });
    (listeners.len() * each) as u64
}

fn on_a_bad_network(ends: Ends) {
    with_gates(&[("web", ENDLESS)], |lab, _agent| {
        let pod = lab.gated_pod("web");
        pod.netns.sh("ip link set eth0 mtu 1280");
        reorder(&pod);
        // The filters have seen what is lost here, and must change it again when it comes again.
        pod.netns.sh(
            "nft 'table inet loss { chain input { type filter hook input priority 0; iifname eth0 tcp flags & psh != 0 numgen random mod 100 < 2 drop; }; }'",
        );
        let (hook, mut connections) = (Hook::start(&pod), 0);
        for offload in ["on", "off"] {
            // With no offload each end splits and sums its segments, and the other checks them.
            for netns in [&pod.netns, &lab.client] {
                netns.sh(format!(
                    "ethtool --offload eth0 tx {offload} rx {offload} tso {offload} gso {offload}"
                ));
            }
            for segment_size in [88, 300, 700, 1200] {
                lab::drop_forwarded("numgen random mod 100 < 2");
                connections += play(lab, &pod, segment_size, ends);
                assert!(lab::stop_dropping() > 0);
            }
        }
        eventually("the connections to end", || pod.flows_by_ss() == 1);
        assert!(connections >= 2000);
        assert_eq!(hook.release()["connectionsMoved"], connections);
        for name in ["TCPSackRecovery", "TCPSACKReorder", "TCPTimeouts"] {
            assert!(counter(&pod.netns, name) > 0, "the network caused no {name}");
        }
        assert_eq!([&pod.netns, &lab.client].map(|netns| counter(netns, "InCsumErrors")), [0, 0]);
    });
}
