//! eBPF's counts equal the kernel's own.

use std::{
    io::Write,
    net::{SocketAddr, TcpListener, TcpStream},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use drain_tests::{
    agent, cgroup,
    instruments::Instruments,
    lab::{self, FAMILIES, Family, Pod, Spec},
    netns::{Netns, sysctl},
    shell::{eventually, kill, sh},
    traffic::BODY,
};
use socket2::{Domain, SockRef, Socket, Type};

use crate::{on_node, with_agent};

/// Waits until `ss` and the agent both count `flows`, of which eBPF has missed `correction`.
#[track_caller]
pub fn await_count(pod: &Pod, flows: usize, correction: i64) {
    eventually(&format!("ss to count {flows}"), || pod.flows_by_ss() == flows);
    agent::await_status(&pod.name, "flows", flows);
    agent::await_status(&pod.name, "correction", correction);
}

pub fn map_entries(name: &str) -> usize {
    drain_tests::bpf::entries(
        &aya::maps::MapInfo::from_pin(format!("{}/{name}", agent::PIN_DIR)).unwrap(),
    )
    .len()
}

#[test]
fn flows_are_counted_per_pod_in_every_live_state() {
    with_agent(|lab, _| {
        let (web, other) = (lab.pod("web"), lab.pod("other"));
        let inbound = FAMILIES.map(|family| web.connect(family));
        let orphan = web.download(Family::V6);
        let (close_wait, _) = web.connect(Family::V4);
        let (listener, address) = other.listen(Family::V4);
        let between_pods = (lab::dial(&web.netns, address), listener.accept().unwrap());
        lab.client.sh("nft 'table inet deaf { chain input { type filter hook input priority 0; tcp dport 9 drop; }; }'");
        let syn_sent = web
            .netns
            .enter(|| Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None))
            .unwrap();
        syn_sent.connect(&SocketAddr::from(([192, 0, 2, 2], 9)).into()).unwrap_err();

        await_count(&web, 6, 0);
        await_count(&other, 1, 0);
        assert_eq!(agent::metric(r#"flows{namespace="default",pod="web"}"#), Some(6.0));
        drop((inbound, orphan, close_wait, between_pods, syn_sent));
        await_count(&web, 0, 0);
        await_count(&other, 0, 0);
    });
}

#[test]
fn churn_of_200_000_connections_with_rps_leaves_the_counts_exact() {
    const EACH: usize = 100_000;

    with_agent(|lab, _| {
        let pods = [lab.pod("a"), lab.pod("b")];
        let cpus = (1u32 << thread::available_parallelism().unwrap().get().min(8)) - 1;
        let steer =
            |device: &str| format!("echo {cpus:x} >/sys/class/net/{device}/queues/rx-0/rps_cpus");
        sh(steer("uplink"));
        for pod in &pods {
            sh(steer(pod.host_interface()));
        }
        for netns in [&lab.client, &pods[0].netns, &pods[1].netns] {
            sh(format!(
                "ip netns exec {} sh -c '{}'",
                netns.path().file_name().unwrap().display(),
                steer("eth0")
            ));
            // Or the ports would run out.
            netns.enter(|| sysctl("ipv4/tcp_max_tw_buckets", "1000"));
        }

        let kept = thread::scope(|scope| {
            let workers = [0, 1].map(|index| {
                let (pod, family) = (&pods[index], FAMILIES[index]);
                scope.spawn(move || churn(pod, &lab.client, family, EACH))
            });
            workers.map(|worker| worker.join().unwrap())
        });
        for (pod, kept) in pods.iter().zip(&kept) {
            assert!(kept.len() > 50);
            await_count(pod, kept.len(), 0);
        }
        assert_eq!(map_entries("drain_flows"), kept[0].len() + kept[1].len());
        drop(kept);
        pods.iter().for_each(|pod| await_count(pod, 0, 0));
    });
}

/// Makes connections that end in every way there is, and gives back those that it kept open.
fn churn(pod: &Pod, outside: &Netns, family: Family, count: usize) -> Vec<(TcpStream, TcpStream)> {
    let mut random = fastrand::Rng::with_seed(family as u64);
    let (in_pod, pod_address) = pod.listen(family);
    let any_port = SocketAddr::new(
        if family == Family::V4 { "192.0.2.2" } else { "fd00:c::2" }.parse().unwrap(),
        0,
    );
    let in_client = outside.enter(|| TcpListener::bind(any_port)).unwrap();
    let mut kept = Vec::new();
    for round in 0..count {
        let (mut ours, theirs) = if random.bool() {
            let theirs = lab::dial(outside, pod_address);
            (in_pod.accept().unwrap().0, theirs)
        } else {
            (lab::dial(&pod.netns, in_client.local_addr().unwrap()), in_client.accept().unwrap().0)
        };
        let abort =
            |stream: &TcpStream| SockRef::from(stream).set_linger(Some(Duration::ZERO)).unwrap();
        match (round % 1000, random.u8(..8)) {
            (0, _) => kept.push((ours, theirs)),
            (1, _) => {
                let owner = Command::new("sleep")
                    .arg("60")
                    .stdin(Stdio::from(std::os::fd::OwnedFd::from(ours)))
                    .spawn()
                    .unwrap();
                kill(owner);
            }
            (_, 0) => abort(&ours),
            (_, 1) => abort(&theirs),
            (_, 2) => ours.write_all(&BODY[..100]).unwrap(),
            (_, 3) => drop(pod.netns.enter(|| TcpStream::connect((any_port.ip(), 9))).unwrap_err()),
            (_, 4 | 5) => drop((ours, theirs)),
            _ => drop((theirs, ours)),
        }
    }
    kept
}

#[test]
fn reconciling_finds_sockets_older_than_the_agent_or_the_add() {
    on_node(|lab| {
        let early = lab.pod("early");
        let before_attach = early.connect_many(Family::V4, 3);
        let _agent = agent::Agent::start();
        let late = lab.pod_from("late", Spec { gets_add: false, ..Spec::default() });
        let before_add = late.connect_many(Family::V6, 2);
        late.call("ADD").result();

        let _seen = early.connect(Family::V4);
        await_count(&early, 4, 3);
        await_count(&late, 2, 2);
        assert_eq!(agent::metric("count_corrections_total"), Some(5.0));
        drop((before_attach, before_add));
        await_count(&early, 1, 0);
        await_count(&late, 0, 0);
    });
}

#[test]
fn reconciling_evicts_flows_whose_callbacks_a_neighbour_switched_off() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        let mut neighbour = Instruments::load();
        neighbour.attach("clobber", &cgroup());
        let mut flows = pod.connect_many(Family::V4, 5);
        await_count(&pod, 5, 0);
        flows.truncate(2);
        await_count(&pod, 2, -3);
        assert_eq!(map_entries("drain_flows"), 2);
        pod.del().finish();
        eventually("the rest to be evicted", || map_entries("drain_flows") == 0);
    });
}
