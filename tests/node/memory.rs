//! The agent under a memory limit, which also has to cover what eBPF keeps for each connection.

use std::{fs, path::Path};

use drain_tests::{
    agent::{self, Agent},
    crowd::Crowd,
    gate::{self, Hook},
    lab::{Family, Pod},
    memory_cgroup,
    shell::eventually,
};

use crate::on_node;

const FAULTS: &str = r#"faults_total{fault="memory"}"#;

fn kernel_memory(cgroup: &Path) -> usize {
    let of_v1 = fs::read_to_string(cgroup.join("memory.kmem.usage_in_bytes"));
    let stat = of_v1.map_or_else(
        |_| fs::read_to_string(cgroup.join("memory.stat")).unwrap(),
        |bytes| format!("kernel {bytes}"),
    );
    stat.lines().find_map(|line| line.strip_prefix("kernel ")?.parse().ok()).unwrap()
}

fn crowd(pod: &Pod, count: usize) -> Crowd {
    Crowd::of_http2(&pod.netns, pod.client(), pod.ip(Family::V4), count)
}

#[test]
fn with_64_mib_it_follows_20_000_http2_connections_and_outlives_three_times_as_many() {
    on_node(|lab| {
        let cgroup = memory_cgroup("agent", 64 << 20);
        let start = || Agent::spawn(&mut agent::in_cgroup(&cgroup, &agent::command(&["run"])));
        gate::declare("web", "sleep=50m&quiet=200ms&requestTimeout=50m");
        gate::declare("more", "sleep=2");
        let mut running = start();
        let (web, more) = (lab.gated_pod("web"), lab.gated_pod("more"));
        let before = kernel_memory(&cgroup);
        let _followed = crowd(&web, 20_000);
        let each = (kernel_memory(&cgroup) - before) / 20_000;
        println!("{each} bytes a connection");
        assert!((500..=1024).contains(&each), "{each} bytes a connection");
        // It ends only if each connection is known to be settled.
        assert_eq!(Hook::call(&web).gate()["outcome"], "drained");
        assert_eq!(agent::metric(FAULTS), Some(0.0));

        let _too_many = crowd(&more, 45_000);
        agent::await_fault("memory");
        assert!(running.log().contains("near its memory limit of 64 MiB"));
        let gate = Hook::call(&more).gate();
        assert!(gate["outcome"] == "unknown" && gate["waitedMs"].as_u64() >= Some(2000), "{gate}");
        assert!(running.is_running());

        drop(running);
        let _running = start();
        agent::await_status("web", "gate", "listening");
        // A first check is made at once. Later ones of so many flows are a minute apart.
        eventually("the counts", || agent::sandbox("more").unwrap()["flows"] == 45_000);
        assert_eq!(Hook::call(&web).gate()["outcome"], "drained");
    });
}
