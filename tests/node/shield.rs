//! Peers that keep talking get the whole tail with the shield, and lose it without.

use std::{
    io::{Read, Write},
    net::Shutdown,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use drain_tests::{
    agent, bpf, filters,
    lab::{Del, FAMILIES, Family, Lab, Pod},
    netns::sysctl,
    shell::{eventually, kill, sh},
    traffic::{BODY, BODY_BYTES, Download, End, Received},
};
use serde_json::json;

use crate::{on_node, with_agent};

/// Starts the teardown, and returns once the shield is on, if it is going to be.
fn del_and_arm(pod: &Pod, shield: bool) -> Del {
    let del = pod.del();
    agent::await_status(&pod.name, "held", true);
    agent::await_status(&pod.name, "shielded", shield);
    assert_eq!(filters::shield(&pod.netns).len(), usize::from(shield));
    del
}

pub fn assert_shields(lab: &Lab, prepare: impl Fn(&Pod), talk: impl Fn(&Download)) {
    for (family, shield) in [(Family::V4, false), (Family::V4, true), (Family::V6, true)] {
        let mut pod = lab.pod_with("web", json!({"deadline": 45, "shield": shield}));
        pod.put_behind_nat();
        prepare(&pod);
        let download = pod.download(family);
        let (witness, del) = (download.stream.try_clone().unwrap(), del_and_arm(&pod, shield));
        talk(&download);
        let (received, log) = (download.read_in_background(4 << 20).join(), del.finish());
        assert_eq!(agent::drain("web")["flowsShielded"], u8::from(shield));
        if shield {
            assert_eq!((received.bytes, log.outcome()), (BODY_BYTES, "drained"), "{received:?}");
            // The client must not be left sending what was withheld.
            eventually("the client's reset", || witness.peer_addr().is_err());
        } else {
            assert!(received.lost() > 0 && log.outcome() == "peer-reset", "{received:?}, {log:?}");
        }
    }
    assert_eq!(agent::metric("flows_shielded_total"), Some(2.0));
}

pub fn ping(download: &Download) {
    download.chatter(b"thirteen byte".to_vec(), Duration::from_millis(30));
}

#[test]
fn small_writes() {
    with_agent(|lab, _| assert_shields(lab, |_| {}, ping));
}

#[test]
fn writes_that_a_sidecar_redirects() {
    with_agent(|lab, _| assert_shields(&lab.with_mesh(), |_| {}, ping));
}

#[test]
fn large_writes_that_arrive_aggregated() {
    with_agent(|lab, _| {
        assert_shields(
            lab,
            |_| {},
            |download| download.chatter(vec![7; 14_000], Duration::from_millis(30)),
        )
    });
}

#[test]
fn large_writes_that_arrive_as_segments_whose_checksums_are_verified() {
    with_agent(|lab, _| {
        let as_from_a_plain_nic = |pod: &Pod| {
            sh(format!("ethtool --offload {} tx off", pod.host_interface()));
            pod.netns.sh("ethtool --offload eth0 rx off");
        };
        assert_shields(lab, as_from_a_plain_nic, |download| {
            download.chatter(vec![7; 14_000], Duration::from_millis(30))
        });
    });
}

#[test]
fn a_write_and_then_a_half_close() {
    with_agent(|lab, _| {
        let talk = |download: &Download| {
            (&download.stream).write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
            let _ = download.stream.shutdown(Shutdown::Write);
        };
        assert_shields(lab, |_| {}, talk);
    });
}

#[test]
fn behind_a_shaper_and_beside_another_filter() {
    with_agent(|lab, _| {
        let prepare = |pod: &Pod| {
            pod.netns.sh("tc qdisc add dev eth0 root tbf rate 8mbit burst 16k latency 400ms
                          tc qdisc add dev eth0 clsact; tc filter add dev eth0 ingress u32 match u32 0 0 classid 1:1");
        };
        assert_shields(lab, prepare, ping);
    });
}

#[test]
fn a_half_closed_server_still_gets_an_upload_whole() {
    with_agent(|lab, _| {
        for family in FAMILIES {
            let pod = lab.pod("web");
            let (mut server, download) = pod.connect(family);
            server.write_all(&BODY).and_then(|()| server.shutdown(Shutdown::Write)).unwrap();
            let del = del_and_arm(&pod, true);
            let mut client = download.stream.try_clone().unwrap();
            let upload = thread::spawn(move || client.write_all(&BODY));
            let mut uploaded = vec![0; BODY_BYTES];
            server.read_exact(&mut uploaded).unwrap();
            assert!(uploaded == *BODY && upload.join().unwrap().is_ok());
            assert_eq!(download.read(), Received::WHOLE);
            assert_eq!(del.finish().outcome(), "drained");
            assert_eq!(agent::drain("web")["flowsShielded"], 0);
        }
    });
}

#[test]
fn a_peers_reset_passes() {
    with_agent(|lab, _| {
        let pod = lab.pod("web");
        let download = pod.download(Family::V4);
        let del = del_and_arm(&pod, true);
        drop(download);
        assert_eq!(del.finish().outcome(), "peer-reset");
    });
}

#[test]
fn the_shield_outlives_the_agent_and_goes_with_the_sandbox() {
    on_node(|lab| {
        let first = agent::Agent::start();
        let (pod, running) = (lab.pod("web"), lab.pod("running"));
        let download = pod.download(Family::V4);
        let del = del_and_arm(&pod, true);
        assert_eq!(agent::sandbox("running").unwrap()["shielded"], false);
        let ids = filters::shield(&pod.netns).into_iter();
        let shield = ids.map(bpf::Object::Program).collect();
        drop(first);
        ping(&download);
        let reader = download.read_in_background(1 << 20);
        let _second = agent::Agent::start();
        assert_eq!((reader.join().bytes, del.finish().outcome()), (BODY_BYTES, "drained"));
        eventually("the record", || agent::drains().len() == 1);
        assert!(filters::shield(&running.netns).is_empty());
        eventually("the first agent's shield to go", || bpf::still_loaded(&shield).is_empty());
    });
}

#[test]
fn with_no_btf_the_hold_works_as_before() {
    on_node(|lab| {
        sh("mount -t tmpfs tmpfs /sys/kernel/btf");
        let running = agent::Agent::start();
        assert!(running.log().contains("the shield is off"));
        let pod = lab.pod("web");
        let download = pod.download(Family::V4);
        agent::await_status("web", "flows", 1);
        let del = del_and_arm(&pod, false);
        assert_eq!((download.read().end, del.finish().outcome()), (End::Eof, "drained"));
    });
}

/// nghttp sends a WINDOW_UPDATE for each half window that it reads.
#[test]
fn a_real_http2_client_against_a_server_that_exits() {
    with_agent(|lab, _| {
        // It fits the client's window, so the server can write all of it before it exits.
        let body = &BODY[..2_000_000];
        std::fs::write("/run/body", body).unwrap();
        // It writes only when it has nothing to read, so the path must be the slower of the two.
        sh("tc qdisc add dev uplink root tbf rate 16mbit burst 16k latency 400ms");
        for shield in [false, true] {
            let pod = lab.pod_with("web", json!({"deadline": 45, "shield": shield}));
            pod.netns.enter(|| sysctl("ipv4/tcp_wmem", "4096 4194304 4194304"));
            lab.client.enter(|| sysctl("ipv4/tcp_rmem", "4096 65536 65536"));
            let server = pod
                .netns
                .enter(|| Command::new("nghttpd").args(["--no-tls", "--htdocs=/run", "80"]).spawn())
                .unwrap();
            eventually("the server", || !pod.netns.sh("ss -tlnH").is_empty());

            let url = format!("http://{}/body", pod.ip(Family::V4));
            let mut client = Command::new("nghttp");
            client
                .args(["--window-bits=21", "--connection-window-bits=21", "--timeout=30", &url])
                .stdout(Stdio::piped());
            let client = lab.client.enter(|| client.stderr(Stdio::null()).spawn()).unwrap();
            pod.await_zero_window();
            eventually("the whole body to be queued", || {
                let reading = std::fs::read_to_string(format!("/proc/{}/io", server.id())).unwrap();
                let written =
                    reading.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse().ok());
                written > Some(body.len() + body.len().div_ceil(16384) * 9)
            });
            kill(server);

            let del = del_and_arm(&pod, shield);
            let received = client.wait_with_output().unwrap().stdout;
            assert_eq!(received == body, shield, "{} bytes", received.len());
            assert_eq!(del.finish().outcome(), if shield { "drained" } else { "peer-reset" });
        }
    });
}
