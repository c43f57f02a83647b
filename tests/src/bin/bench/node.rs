//! A full node: all its pods deleted at once, and very many flows kept open.

use std::{
    fs,
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    process::{Child, Command},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use drain_tests::{
    agent::{self, Agent},
    lab::{Family, Lab, Pod, Spec},
    shell::{eventually, sh, succeed},
    traffic::{BODY, Download},
};
use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    sys::wait::{Id, WaitPidFlag, waitid},
    unistd::Pid,
};
use serde_json::{Value, json};

use crate::stats::{Samples, in_turn, target};

const PODS: usize = 110;
const RESPONSES: usize = 20;
const RESPONSE_BYTES: usize = 256 << 10;

pub fn full_node() {
    let lab = Lab::start();
    let mut cpu: [Samples; 2] = Default::default();
    let (mut lost, mut peak) = ([0; 2], 0);
    for rival in in_turn::<2>(3) {
        let agent = (rival == 0).then(Agent::start);
        let spec = Spec { keys: json!({}), gets_add: agent.is_some(), ..Spec::default() };
        let pods: Vec<_> =
            (0..PODS).map(|index| lab.pod_from(&format!("pod-{index}"), spec.clone())).collect();
        let mut clients = Vec::new();
        for (mut server, client) in
            pods.iter().flat_map(|pod| pod.connect_many(Family::V4, RESPONSES))
        {
            server.write_all(&BODY[..RESPONSE_BYTES]).unwrap();
            clients.push(client.stream);
        }

        let agent_cpu = || agent.as_ref().map_or(Duration::ZERO, Agent::cpu_time);
        let before = agent_cpu();
        let (received, plugins) = thread::scope(|scope| {
            let dels: Vec<_> =
                pods.iter().map(|pod| scope.spawn(move || del_cpu_time(pod, rival == 1))).collect();
            let received = read_slowly(clients, || dels.iter().all(|del| del.is_finished()));
            (received, dels.into_iter().map(|del| del.join().unwrap()).sum::<Duration>())
        });
        cpu[rival].push((plugins + agent_cpu() - before).as_secs_f64());
        lost[rival] += PODS * RESPONSES * RESPONSE_BYTES - received;
        peak = peak.max(agent.as_ref().map_or(0, |agent| agent.memory("VmHWM")));
        if let Some(agent) = agent {
            agent.stop();
            succeed(&mut agent::command(&["uninstall", "--pin-dir", agent::PIN_DIR]));
        }
    }
    println!("CPU seconds: cni-drain and its agent {}, poller {}", cpu[0], cpu[1]);
    target(
        format_args!("every byte: cni-drain lost {}, the poller {}", lost[0], lost[1]),
        lost[0] == 0,
    );
    target(
        format_args!("less CPU: {:.2} of the poller's", cpu[0].median() / cpu[1].median()),
        cpu[0].median() < cpu[1].median(),
    );
    target(
        format_args!(
            "the agent's peak resident memory: {:.1} MiB, at most 20",
            peak as f64 / 1024.0
        ),
        peak <= 20 << 10,
    );
}

pub fn del_cpu_time(pod: &Pod, is_poller: bool) -> Duration {
    let mut del =
        if is_poller { pod.call("DEL").through(crate::poller()) } else { pod.call("DEL") }.spawn();
    waitid(
        Id::Pid(Pid::from_raw(del.id().cast_signed())),
        WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT,
    )
    .unwrap();
    let statistics = fs::read_to_string(format!("/proc/{}/schedstat", del.id())).unwrap();
    del.wait().unwrap();
    pod.del_stock();
    Duration::from_nanos(statistics.split(' ').next().unwrap().parse().unwrap())
}

/// Reads each connection at about 40 kB a second until the pods are gone, and gives the total.
fn read_slowly(mut clients: Vec<TcpStream>, are_gone: impl Fn() -> bool) -> usize {
    let (mut total, mut buffer) = (0, vec![0; RESPONSE_BYTES]);
    clients.iter().for_each(|client| client.set_nonblocking(true).unwrap());
    loop {
        let (is_last, next) = (are_gone(), Instant::now() + Duration::from_millis(200));
        let portion = if is_last { RESPONSE_BYTES } else { 8 << 10 };
        clients.retain_mut(|client| match client.read(&mut buffer[..portion]) {
            Ok(length) => {
                total += length;
                length > 0
            }
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });
        if is_last {
            return total;
        }
        sleep(next.saturating_duration_since(Instant::now()));
    }
}

pub fn scale() {
    const FLOWS_A_POD: usize = 400;
    const QUIET: Duration = Duration::from_secs(30);

    let (lab, agent) = (Lab::start(), Agent::start());
    let (mut holders, mut figures) = (Vec::new(), Vec::new());
    println!(
        "| pods | flows | exact | status, ms | scrape, ms | idle DEL, ms | resident, MiB | maps, MiB | quiet CPU |"
    );
    for pods in [25, 250] {
        while holders.len() < pods {
            holders.push(hold_open(
                lab.pod(&format!("pod-{}", holders.len())).connect_many(Family::V4, FLOWS_A_POD),
            ));
        }
        let is_exact = agent::sandboxes()
            .iter()
            .filter(|sandbox| sandbox["flows"] == FLOWS_A_POD && sandbox["correction"] == 0)
            .count()
            == pods;
        let [mut status, mut scrape, mut del]: [Samples; 3] = Default::default();
        let idle = lab.pod("idle");
        for _ in 0..20 {
            status.time_ms(|| drop(agent::sandboxes()));
            scrape.time_ms(|| drop(agent::get("/metrics")));
            del.time_ms(|| drop(idle.del_only()));
        }
        idle.del_stock();

        // Reconciling may spend what it saved while the node was filling.
        sleep(QUIET / 2);
        let before = agent.cpu_time();
        sleep(QUIET);
        let share = 100.0 * (agent.cpu_time() - before).as_secs_f64() / QUIET.as_secs_f64();
        let (resident, maps) =
            (agent.memory("VmRSS") as f64 / 1024.0, map_bytes() / f64::from(1 << 20));
        println!(
            "| {pods} | {} | {is_exact} | {status:.1} | {scrape:.1} | {del:.1} | {resident:.1} | {maps:.1} | {share:.2}% |",
            pods * FLOWS_A_POD
        );
        figures.push((
            is_exact,
            share,
            [status.median(), scrape.median(), del.median(), resident, maps],
        ));
    }
    target("exact counts", figures.iter().all(|figure| figure.0));
    target("a quiet agent under 0.5% of a core", figures.iter().all(|figure| figure.1 < 0.5));
    let growth = figures[0]
        .2
        .iter()
        .zip(figures[1].2)
        .map(|(small, large)| large / small)
        .fold(0.0, f64::max);
    target(
        format_args!("ten times the size costs at most {growth:.1} times as much"),
        growth <= 10.0,
    );

    holders.iter_mut().for_each(|holder| holder.kill().unwrap());
    eventually("the counts to reach zero", || {
        agent::sandboxes().iter().all(|sandbox| sandbox["flows"] == 0)
    });
}

/// Hands the connections to a process of their own, because one process may not have them all.
fn hold_open(connections: Vec<(TcpStream, Download)>) -> Child {
    for stream in connections.iter().flat_map(|(server, client)| [server, &client.stream]) {
        fcntl(stream, FcntlArg::F_SETFD(FdFlag::empty())).unwrap();
    }
    Command::new("sleep").arg("infinity").spawn().unwrap()
}

fn map_bytes() -> f64 {
    let program: Value = serde_json::from_str(&sh(format!(
        "bpftool --json prog show pinned {}/drain_count",
        agent::PIN_DIR
    )))
    .unwrap();
    let map = |id: &Value| {
        serde_json::from_str::<Value>(&sh(format!("bpftool --json map show id {id}"))).unwrap()
    };
    program["map_ids"]
        .as_array()
        .unwrap()
        .iter()
        .map(|id| map(id)["bytes_memlock"].as_f64().unwrap())
        .sum()
}
