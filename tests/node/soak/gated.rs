//! A pod whose hook runs while clients of HTTP/1 and HTTP/2 use it.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread::sleep,
    time::Duration,
};

use drain_tests::{
    bpf,
    exchanges::DECOY,
    filters,
    gate::{self, ENDLESS, Hook},
    http,
    http2::Connection,
    lab::{FAMILIES, Family, Lab},
    shell::PATIENCE,
    traffic::end_of,
};
use serde_json::json;

use super::{DEADLINE, Soak, is_lossy};

const WITNESS: &str = "witness";

/// A connection gets no GOAWAY in its first second.
pub fn declare(seed: usize) {
    gate::declare(&format!("gated-{seed}"), "min=1400ms&quiet=100ms&sleep=1500ms&timeout=2s");
}

pub fn lifecycle(soak: &Soak, lab: &Lab, seed: usize) {
    let pod = lab.pod_with(&format!("gated-{seed}"), json!({"deadline": DEADLINE.as_secs_f64()}));
    let family = FAMILIES[seed % 2];
    filters::await_on(&pod.netns, "eth0");
    let ((mut server, mut client), mut http2) =
        (pod.connect(family), Connection::open(&pod, family));
    assert!(!says_close(&mut server, &mut client.stream), "seed {seed}");

    let (hook, mut is_closed, mut goaways) = (Hook::call_over(&pod, family), false, 0);
    while !hook.is_over() {
        is_closed = is_closed || says_close(&mut server, &mut client.stream);
        goaways += usize::from(http2.is_told());
        sleep(Duration::from_millis(50));
    }
    goaways += usize::from(http2.is_told());
    assert!(goaways <= 1, "seed {seed}");
    let shifter = bpf::with_maps(&filters::shifter(&pod.netns));
    soak.note(|seen| {
        seen.told_http1 += usize::from(is_closed);
        seen.told_http2 += goaways;
        seen.objects.extend(shifter);
    });

    let clients = [client, http2.client].map(|client| (is_lossy(&client), client));
    let story = format!("seed {seed}: {:?}", pod.del().finish());
    for (is_lossy, client) in clients {
        soak.note_end(is_lossy, end_of(&client.stream), &story);
    }
}

/// One exchange, in which no other byte may change.
fn says_close(server: &mut TcpStream, client: &mut TcpStream) -> bool {
    let mut response = vec![0; DECOY.len()];
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    http::send(client, "/").and_then(|()| http::read_head(server)).unwrap();
    server.write_all(DECOY.as_bytes()).and_then(|()| client.read_exact(&mut response)).unwrap();
    let is_changed = response != DECOY.as_bytes();
    assert!(!is_changed || response == DECOY.replace("keep-alive", "     close").as_bytes());
    is_changed
}

pub fn declare_witness() {
    gate::declare_with(WITNESS, ENDLESS, json!({"scrapePath": "/stats"}));
}

/// Runs `check` while a pod has a flow and a running hook.
pub fn with_witness(lab: &Lab, check: impl FnOnce()) {
    let pod = lab.gated_pod(WITNESS);
    let (_flow, hook) = (pod.connect(Family::V4), Hook::start(&pod));
    check();
    hook.release();
    pod.del().finish();
}
