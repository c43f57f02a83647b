//! What counting costs a running pod.
//!
//! Each rival's programs are attached to a cgroup of their own, and this process moves between
//! those. The kernel's own `bpf_stats` would be a machine-wide switch, so two small programs read
//! the clock before and after the one that is timed.

use std::{
    fs,
    io::{Read, Write},
    path::{Path, PathBuf},
    time::Instant,
};

use aya::maps::{Array, PerCpuArray};
use drain_ebpf::Stopwatch;
use drain_tests::{
    agent::Agent,
    cgroup,
    instruments::Instruments,
    lab::{Family, Lab, Pod},
    netns::{Netns, sysctl},
};

use crate::stats::{Samples, in_turn, ratio_at_most, target};

const CONNECTIONS: usize = 2000;

fn child_cgroup(name: &str) -> PathBuf {
    let path = cgroup().join(name);
    fs::create_dir(&path).unwrap();
    path
}

fn join(cgroup: &Path) {
    fs::write(cgroup.join("cgroup.procs"), "0").unwrap();
}

fn start_agent(cgroup: &Path) -> Agent {
    Agent::start_with(&["--cgroup", cgroup.to_str().unwrap()])
}

/// Opens and closes connections from the client to the pod, one after another.
fn connections(lab: &Lab, pod: &Pod) {
    let (listener, address) = pod.listen(Family::V4);
    lab.client.enter(|| {
        sysctl("ipv4/tcp_max_tw_buckets", "0");
        for _ in 0..CONNECTIONS {
            drop((std::net::TcpStream::connect(address).unwrap(), listener.accept().unwrap()));
        }
    });
}

struct Timed {
    cgroup: PathBuf,
    instruments: Instruments,
}

impl Timed {
    fn new(name: &str, attach_subject: impl FnOnce(&mut Instruments, &Path)) -> Self {
        let (cgroup, mut instruments) = (child_cgroup(name), Instruments::load());
        instruments.attach("stopwatch_start", &cgroup);
        attach_subject(&mut instruments, &cgroup);
        instruments.attach("stopwatch_stop", &cgroup);
        Self { cgroup, instruments }
    }

    /// The nanoseconds that the subject spends on one netns's callbacks during `work`.
    fn measure(&mut self, netns: &Netns, work: impl FnOnce()) -> u64 {
        let cookie = netns.enter(drain_core::netns::current_cookie).unwrap();
        Array::try_from(self.instruments.0.map_mut("timed_netns").unwrap())
            .unwrap()
            .set(0, cookie, 0)
            .unwrap();
        let watches: PerCpuArray<_, Stopwatch> =
            self.instruments.0.map("stopwatch").unwrap().try_into().unwrap();
        let total = || watches.get(&0, 0).unwrap().iter().map(|watch| watch.total_ns).sum::<u64>();
        join(&self.cgroup);
        let before = total();
        work();
        total() - before
    }
}

pub fn ebpf_time() {
    let lab = Lab::start();
    let mut agent = None;
    let mut subjects = [
        Timed::new("ours", |_, cgroup| agent = Some(start_agent(cgroup))),
        Timed::new("floor", |instruments, cgroup| instruments.attach("floor", cgroup)),
        Timed::new("empty", |instruments, cgroup| instruments.attach("empty", cgroup)),
    ];
    let pod = lab.pod("web");
    let cases = [(0, &pod.netns), (1, &pod.netns), (0, &lab.client), (2, &lab.client)];
    let mut nanos: [Samples; 4] = Default::default();
    for case in in_turn::<4>(40) {
        let (subject, netns) = cases[case];
        nanos[case].push(
            subjects[subject].measure(netns, || connections(&lab, &pod)) as f64
                / CONNECTIONS as f64,
        );
    }
    for (name, pair) in ["watched", "unwatched"].into_iter().zip(nanos.chunks(2)) {
        println!("{name}, ns a connection: cni-drain {:.0}, floor {:.0}", pair[0], pair[1]);
        ratio_at_most(name, &pair[0], &pair[1], 2.5);
    }
}

pub fn traffic() {
    const BULK_BYTES: usize = 256 << 20;

    let lab = Lab::start();
    let cgroups = ["with-agent", "without"].map(child_cgroup);
    let _agent = start_agent(&cgroups[0]);
    let pod = lab.pod("web");
    let bulk = || {
        let (listener, address) = pod.listen(Family::V4);
        let mut client = lab.client.enter(|| std::net::TcpStream::connect(address)).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        socket2::SockRef::from(&server).set_tcp_congestion(b"cubic").unwrap();
        // One thread does both ends, which takes the scheduler out of the figure.
        let mut chunk = vec![0; 256 << 10];
        for _ in 0..BULK_BYTES / chunk.len() {
            server.write_all(&chunk).and_then(|()| client.read_exact(&mut chunk)).unwrap();
        }
    };
    let loads: [(&str, f64, &dyn Fn()); 2] = [
        ("connections a second", CONNECTIONS as f64, &|| connections(&lab, &pod)),
        ("MB a second", BULK_BYTES as f64 / 1e6, &bulk),
    ];
    for (unit, amount, load) in loads {
        let mut rates: [Samples; 2] = Default::default();
        for rival in in_turn::<2>(100) {
            join(&cgroups[rival]);
            let began = Instant::now();
            load();
            rates[rival].push(amount / began.elapsed().as_secs_f64());
        }
        let ratio = rates[0].median() / rates[1].median();
        println!("{unit}: with the agent {:.0}, without {:.0}", rates[0], rates[1]);
        target(format_args!("{ratio:.3}, at least 0.97"), ratio >= 0.97);
    }
}
