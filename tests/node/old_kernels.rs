//! What docs/internals/sizes.md says of kernels before 5.17.

use std::{fs, io::Write, path::Path, time::Duration};

use drain_tests::{
    agent::{self, Agent, BIN_DIR, PIN_DIR},
    exchanges::DECOY,
    filters::{self, Direction},
    gate::{self, Hook},
    http,
    http2::Connection,
    lab::{Family, Pod},
    shell::{eventually, fail},
    traffic::Received,
};

use crate::{
    install::{LIST, only_config},
    on_node,
};

/// Whether the verifier has kept the parts of the ingress filter that call `bpf_loop`. With them it
/// has over 50 KiB. The rest has 23 KiB on Linux 6.1, which keeps global functions that nothing calls.
fn reads_http(pod: &Pod) -> bool {
    let id = filters::ids(&pod.netns, "eth0", Direction::Ingress)[0];
    let program = aya::programs::loaded_programs().flatten().find(|program| program.id() == id);
    program.unwrap().size_translated().unwrap() > 36 << 10
}

#[test]
fn with_no_bpf_loop_a_gate_sleeps_for_each_connection_in_use_and_moves_none() {
    on_node(|lab| {
        for (name, flags) in [("old", &["--without-bpf-loop"][..]), ("control", &[])] {
            let (is_old, idle) = (!flags.is_empty(), format!("{name}-idle"));
            gate::declare(name, "min=2s&sleep=4s");
            gate::declare(&idle, "sleep=50m");
            let running = Agent::start_with(flags);
            let (pod, idle) = (lab.gated_pod(name), lab.gated_pod(&idle));
            assert_eq!(reads_http(&pod), !is_old);
            assert_eq!(agent::finding(&[], "programs").contains("Linux 5.17"), is_old);

            let (listener, address) = pod.listen(Family::V4);
            let mut client = drain_tests::lab::dial(&lab.client, address);
            let (mut server, mut http2) =
                (listener.accept().unwrap().0, Connection::open(&pod, Family::V6));
            let (hook, idle_hook, mut told) = (Hook::start(&pod), Hook::call(&idle), [false; 2]);
            eventually("the hook's end", || {
                http::send(&mut client, "/").and_then(|()| http::read_head(&mut server)).unwrap();
                server.write_all(DECOY.as_bytes()).unwrap();
                told[0] |= http::receive(&mut client).unwrap().closes;
                told[1] |= http2.is_told();
                hook.is_over()
            });
            assert_eq!(told, [!is_old; 2]);
            let gate = hook.gate();
            assert!(!is_old || gate["waitedMs"].as_u64() >= Some(4000), "{gate}");
            assert_eq!(idle_hook.gate()["outcome"], "drained");

            drop(running);
            assert!(Hook::call(&pod).join().1 >= Duration::from_secs(2), "no fallback sleep");
        }
    });
}

#[test]
#[ignore = "the kernels layer runs it, on Linux 5.10"]
fn linux_5_10_is_refused_and_nothing_breaks() {
    on_node(|lab| {
        let path = only_config("10.conflist", LIST);
        let refusal = fail(&mut agent::command(&["install"]));
        assert!(refusal.contains("it takes Linux 5.14"), "{refusal}");
        let refusal = fail(&mut agent::command(&["run", "--install"]));
        assert!(
            refusal.contains("it takes Linux 5.15") && refusal.lines().count() == 1,
            "{refusal}"
        );
        assert!(agent::finding(&[], "kernel").starts_with("FAIL"));
        assert_eq!(fs::read_to_string(path).unwrap(), LIST);
        assert!(!Path::new(PIN_DIR).exists() && !Path::new(BIN_DIR).join("cni-drain").exists());

        // With an entry that was added by hand, a pod starts, serves and goes.
        let pod = lab.pod("web");
        assert_eq!(pod.download(Family::V4).read(), Received::WHOLE);
        let _stalled = pod.download(Family::V4);
        assert_eq!(pod.del().finish().outcome(), "unknown");
    });
}
