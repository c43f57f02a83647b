//! What one call costs, and how soon DEL returns.

use std::{
    io::Write,
    thread::sleep,
    time::{Duration, Instant},
};

use drain_core::store::RunDir;
use drain_tests::{
    agent::{self, Agent, RUN_DIR},
    crowd::Crowd,
    lab::{Family, Lab},
    traffic::BODY,
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::stats::{Samples, in_turn, ratio_at_most, target};

/// Lets the work that a call leaves to the agent and the kernel finish before the next is timed.
const SETTLE: Duration = Duration::from_millis(5);

pub fn idle() {
    // An agent takes a pod's hooks from the run dir when it has no cluster to ask.
    let facts =
        json!({"namespace": "default", "pod": "gated", "uid": "gated", "hooks": [{"query": ""}]});
    RunDir::new(RUN_DIR).record_dir("pods").put("gated", &facts).unwrap();
    let (lab, agent) = (Lab::start(), Agent::start());
    let pod = lab.pod("idle");
    let tuning = |verb| pod.chained_call(verb, json!({"type": "tuning", "dataDir": "/run/tuning"}));
    let calls = [[pod.call("ADD"), pod.call("DEL")], [tuning("ADD"), tuning("DEL")]];
    let mut times: [[Samples; 2]; 2] = Default::default();
    for plugin in in_turn::<2>(300) {
        for verb in 0..2 {
            sleep(SETTLE);
            times[plugin][verb].time_ms(|| drop(calls[plugin][verb].result()));
        }
    }
    for (verb, name) in ["ADD", "idle DEL"].into_iter().enumerate() {
        println!("{name}, ms: cni-drain {}, tuning {}", times[0][verb], times[1][verb]);
        ratio_at_most(name, &times[0][verb], &times[1][verb], 0.6);
    }

    let (gated, neighbour) = (lab.pod("gated"), lab.pod("neighbour"));
    let _crowd = Crowd::connect(&neighbour.netns, &lab.client, neighbour.ip(Family::V4), 50_000, 0);
    let mut times: [Samples; 2] = Default::default();
    for rival in in_turn::<2>(200) {
        gated.call("ADD").result();
        agent::await_status("gated", "gate", "listening");
        let del = if rival == 0 { gated.call("DEL") } else { calls[1][1].clone() };
        sleep(SETTLE);
        times[rival].time_ms(|| drop(del.result()));
    }
    println!(
        "idle DEL with a gate, beside 100,000 sockets, ms: cni-drain {}, tuning {}",
        times[0], times[1]
    );
    ratio_at_most("idle DEL with a gate", &times[0], &times[1], 0.6);

    let time_both = |state| {
        let mut times = Samples::default();
        in_turn::<2>(10).for_each(|verb| times.time_ms(|| drop(calls[0][verb].result())));
        target(
            format_args!("with the agent {state}, ms: {times}, all under 250"),
            times.percentile(100) < 250.0,
        );
    };
    agent.signal(Signal::SIGSTOP);
    time_both("frozen");
    drop(agent);
    time_both("dead");
}

/// The time runs from just before the read that lets the tail through, to the DEL's exit.
pub fn lag() {
    let (lab, _agent) = (Lab::start(), Agent::start());
    let pod = lab.pod("web");
    let mut random = fastrand::Rng::with_seed(0);
    let mut lags: [Samples; 2] = Default::default();
    for rival in in_turn::<2>(200) {
        let (mut server, mut client) = pod.connect(Family::V4);
        // BBR would pace the tail out over time.
        socket2::SockRef::from(&server).set_tcp_congestion(b"cubic").unwrap();
        server.write_all(&BODY[..80_000]).unwrap();
        drop(server);
        pod.call("ADD").result();
        let mut del =
            if rival == 0 { pod.call("DEL") } else { pod.call("DEL").through(crate::poller()) }
                .spawn();
        sleep(Duration::from_millis(random.u64(50..150)));
        assert!(del.try_wait().unwrap().is_none());

        let began = Instant::now();
        assert_eq!(std::io::copy(&mut client.stream, &mut std::io::sink()).unwrap(), 80_000);
        drop(client);
        del.wait().unwrap();
        lags[rival].push(began.elapsed().as_secs_f64() * 1000.0);
    }
    for (name, lag) in ["cni-drain", "poller"].into_iter().zip(&lags) {
        println!("{name}, ms: {lag}, p99 {:.2}", lag.percentile(99));
    }
    ratio_at_most("lag", &lags[0], &lags[1], 1.0 / 25.0);
}
