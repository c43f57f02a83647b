//! Thousands of GOAWAYs go into seeded streams on a bad network. Each client must read exactly what
//! its server wrote, with one GOAWAY between two frames. Some answer with one of their own, and their
//! servers must read exactly what they wrote, but for that frame's type.

use std::{
    io::{BufReader, ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::AsRawFd,
    thread,
    time::{Duration, Instant},
};

use drain_tests::{
    gate::{ENDLESS, Hook},
    http2::{
        self, CONTINUATION, DATA, END_HEADERS, HEADERS, PING, PREFACE, SETTINGS, frame, read_frame,
    },
    lab::{self, FAMILIES, Lab, Pod},
    netns::Netns,
    shell::{PATIENCE, eventually, sh, wait_for},
};
use fastrand::Rng;
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt},
};
use socket2::{Domain, SockRef, Socket, Type};

use crate::with_gates;

/// For each listener. Each client makes its connections from one port, so their tuple is the same.
const CLIENTS: u16 = 32;
const CONNECTIONS_EACH: u64 = 2;

/// A connection is told when it is a second old. A busy one is so from a little before that.
const CALM: Duration = Duration::from_millis(900);

/// What a client says after each burst.
const MORE: u8 = 0;
const TOLD: u8 = 1;

/// What is the same at both ends of a connection.
struct Script {
    rng: Rng,
    has_tiny_window: bool,
    /// The server sends nothing until its client has been told.
    is_idle: bool,
    /// The client is like Node. It has one segment in flight until it is told, or it could get no GOAWAY.
    answers: bool,
}

impl Script {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            has_tiny_window: rng.u8(..5) == 0,
            is_idle: rng.u8(..6) == 0,
            answers: rng.bool(),
            rng,
        }
    }

    /// The frames of one burst. Their payload may look like a GOAWAY.
    fn burst(&mut self) -> Vec<Vec<u8>> {
        let rng = &mut self.rng;
        let longest = if self.has_tiny_window || rng.u8(..6) > 0 { 600 } else { 12_000 };
        let mut frames = Vec::new();
        for _ in 0..rng.u8(1..4) {
            let mut payload = vec![0; rng.usize(..longest)];
            rng.fill(&mut payload);
            match rng.u8(..6) {
                0 => frames.extend([
                    frame(HEADERS, 0, 1, &payload),
                    frame(CONTINUATION, 0, 1, &[]),
                    frame(CONTINUATION, END_HEADERS, 1, b"last"),
                ]),
                1 => frames.push(frame(DATA, 0, 1, &http2::goaway())),
                2 => frames.push(frame(0xf0, 0xff, 0, &payload)),
                _ => frames.push(frame(DATA, 0, 1, &payload)),
            }
        }
        frames
    }
}

/// What a client that answers says when it is told.
fn around(answer: Vec<u8>) -> Vec<u8> {
    let look_alike = frame(DATA, 0, 1, &http2::answer());
    [look_alike.clone(), answer, look_alike].concat()
}

fn prepare(stream: &TcpStream) {
    stream.set_nodelay(true).and(stream.set_read_timeout(Some(4 * PATIENCE))).unwrap();
}

/// It stays one burst ahead of a client that does not answer, and ends three bursts after that was told.
fn serve(mut stream: TcpStream, speaks_first: bool) {
    prepare(&stream);
    let (began, settings) = (Instant::now(), frame(SETTINGS, 0, 0, &[0, 3, 0, 0, 0, 100]));
    stream.write_all(if speaks_first { &settings } else { &[] }).unwrap();
    stream.read_exact(&mut [0; PREFACE.len()]).and_then(|()| read_frame(&mut stream)).unwrap();
    let seed = u64::from_be_bytes(*read_frame(&mut stream).unwrap().last_chunk().unwrap());
    stream.write_all(if speaks_first { &[] } else { &settings }).unwrap();

    let (mut script, mut rng) = (Script::new(seed), Rng::with_seed(!seed));
    let mut heard = Vec::new();
    let mut is_told = |mut stream: &TcpStream| loop {
        match read_frame(&mut stream).unwrap() {
            report if report[3] == PING => break report[9] == TOLD,
            other => heard.extend(other),
        }
    };
    let mut write_burst = |script: &mut Script| {
        // Some writes end with a frame, and some within one.
        let pieces = script.burst().into_iter().flat_map(|frame| {
            let (first, second) = frame.split_at(rng.usize(..3 * frame.len()).min(frame.len()));
            [first.to_vec(), second.to_vec()]
        });
        let pieces = Vec::from_iter(pieces.chain([frame(PING, 0, 0, b"its end!")]));
        for pieces in pieces.chunks(rng.usize(1..5)) {
            (&stream).write_all(&pieces.concat()).unwrap();
        }
    };
    if script.is_idle {
        assert!(is_told(&stream));
    }
    thread::sleep(CALM.saturating_sub(began.elapsed()));
    if !script.answers {
        write_burst(&mut script);
    }
    let mut bursts_left = 3;
    while bursts_left > 0 {
        write_burst(&mut script);
        bursts_left -= u8::from(is_told(&stream));
    }
    let expected = if script.answers { around(http2::hidden_answer()) } else { Vec::new() };
    assert_eq!(heard, expected, "seed {seed}");
    (&stream).write_all(&frame(SETTINGS, 1, 0, &[])).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    std::io::copy(&mut &stream, &mut std::io::sink()).unwrap();
}

fn call(from: &Netns, port: u16, to: SocketAddr, seed: u64) {
    let mut script = Script::new(seed);
    let stream: TcpStream = wait_for("the last connection on this tuple to end", || {
        let socket =
            from.enter(|| Socket::new(Domain::for_address(to), Type::STREAM, None)).unwrap();
        let window = if script.has_tiny_window { 1 } else { 1 << 16 };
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
    prepare(&stream);
    let settings = [0, 3, 0, 0, 0, 0].repeat(if script.answers { 0 } else { 3 });
    let opening = [frame(SETTINGS, 0, 0, &settings), frame(PING, 0, 0, &seed.to_be_bytes())];
    (&stream).write_all(&[PREFACE, &opening.concat()].concat()).unwrap();
    let report = |state: u8| (&stream).write_all(&frame(PING, 0, 0, &[state; 8])).unwrap();
    let answer = if script.answers { around(http2::answer()) } else { Vec::new() };
    let piece = Rng::with_seed(seed).usize(3..40);
    let answer = || answer.chunks(piece).for_each(|bytes| (&stream).write_all(bytes).unwrap());

    let (mut reader, mut is_told) = (BufReader::new(&stream), false);
    let mut read =
        || read_frame(&mut reader).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    assert_eq!(read()[3], SETTINGS);
    if script.is_idle {
        assert_eq!(read(), http2::goaway(), "seed {seed}");
        answer();
        is_told = true;
        report(TOLD);
    }
    'bursts: loop {
        let burst = script.burst().into_iter().chain([frame(PING, 0, 0, b"its end!")]);
        for (index, expected) in burst.enumerate() {
            let mut received = read();
            if !is_told && received == http2::goaway() && expected[3] != CONTINUATION {
                answer();
                (is_told, received) = (true, read());
            }
            if is_told && index == 0 && received == frame(SETTINGS, 1, 0, &[]) {
                break 'bursts;
            }
            assert!(received == expected, "seed {seed}: got {}", received.escape_ascii());
        }
        report(if is_told { TOLD } else { MORE });
    }
    assert_eq!(reader.read(&mut [0]).unwrap(), 0, "seed {seed}");
}

/// Such a listener has no socket for a connection until the preface has come.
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
fn play(lab: &Lab, pod: &Pod, segment_size: u32) -> u64 {
    let listeners = FAMILIES.into_iter().flat_map(|family| [(family, true), (family, false)]);
    let listeners = Vec::from_iter(listeners.map(|(family, speaks_first)| {
        let (listener, address) = pod.listen(family);
        SockRef::from(&listener).set_tcp_mss(segment_size).unwrap();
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
                    scope.spawn(move || serve(stream.unwrap(), *speaks_first));
                }
            });
            for port in 20_000..20_000 + CLIENTS {
                let first_seed = u64::from(address.port()) << 32 | u64::from(port) << 8;
                let seeds = first_seed..first_seed + CONNECTIONS_EACH;
                scope.spawn(move || seeds.for_each(|seed| call(&lab.client, port, *address, seed)));
            }
        }
    });
    (listeners.len() * each) as u64
}

#[test]
fn each_client_reads_its_servers_bytes_and_one_goaway_between_two_frames() {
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
                connections += play(lab, &pod, segment_size);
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
