//! What the gate's filters cost a running pod.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use aya::programs::TcAttachType;
use drain_tests::{
    agent::{Agent, RUN_DIR},
    cgroup, debian, filters, gate,
    instruments::Instruments,
    lab::{Family, Lab},
    nginx,
};
use serde_json::json;

use crate::{
    baseline,
    load::{BULK_BYTES, REQUEST, REQUESTS, bulk, echo, get, http2_calls, ping_pong},
    stats::{Comparison, Rounds, seconds},
};

const TO_NGINX: f64 = 0.96;
const WITH_NO_SERVER: f64 = 0.93;

/// A pod with the gate's filters, one without, one with the last release's, and one with the least that
/// any such filters must do.
pub fn run() {
    let lab = Lab::start();
    gate::declare_with("old", "", json!({"isTerminating": false}));
    fs::rename(RUN_DIR, baseline::RUN_DIR).unwrap();
    gate::declare_with("gated", "", json!({"isTerminating": false}));
    let agents = [Agent::start(), baseline::start_agent(&cgroup())];
    let pods =
        [lab.gated_pod("gated"), lab.pod("plain"), baseline::pod(&lab, "old"), lab.pod("floor")];
    // Both agents write to one log, and today's has its filters by now.
    filters::await_on(&pods[0].netns, "eth0");
    let compare =
        Comparison { has_release: !agents[1].log().contains("refused the gate's filters") };
    if compare.has_release {
        filters::await_on(&pods[2].netns, "eth0");
    }
    let mut instruments = Instruments::load();
    instruments.attach_to("filter_floor_in", &pods[3].netns, TcAttachType::Ingress);
    instruments.attach_to("filter_floor_out", &pods[3].netns, TcAttachType::Egress);
    let _servers = pods.each_ref().map(|pod| {
        let http = "server { listen 80; listen 81 http2; return 200 ok; }";
        pod.netns.enter(|| nginx::start((pod.ip(Family::V4), 80).into(), http))
    });
    compare.run::<4>("requests to nginx", 500, REQUESTS, TO_NGINX, |rival| {
        let mut stream =
            lab.client.enter(|| TcpStream::connect((pods[rival].ip(Family::V4), 80))).unwrap();
        let mut buffer = [0; 1024];
        for _ in 0..REQUESTS {
            let length = stream.write_all(REQUEST).and_then(|()| stream.read(&mut buffer)).unwrap();
            assert!(buffer[..length].ends_with(b"ok"));
        }
    });
    compare.run::<4>("HTTP/2 calls to nginx", 500, REQUESTS, TO_NGINX, |rival| {
        http2_calls(&lab, &pods[rival], 81, get)
    });
    // One Python process can be some percent slower than the next, so each round has its own.
    let with_grpcio = Rounds::<4>::take(40, |rival| {
        let pod = &pods[rival];
        let mut server = pod.netns.enter(|| debian::start("python3 /tmp/fixtures/grpc_server.py"));
        let calls = || http2_calls(&lab, pod, 8080, echo);
        calls();
        let taken = seconds(|| (0..4).for_each(|_| calls()));
        server.kill().and_then(|()| server.wait()).unwrap();
        taken
    });
    compare.judge("calls to grpcio", &with_grpcio, 4 * REQUESTS, 0.95);
    compare.run::<4>("exchanges with no server", 500, REQUESTS, WITH_NO_SERVER, |rival| {
        ping_pong(&lab, &pods[rival])
    });
    compare.run::<4>("MiB", 200, BULK_BYTES >> 20, 0.95, |rival| bulk(&lab, &pods[rival]));
}
