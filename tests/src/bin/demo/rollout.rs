//! Keep-alive clients through a rolling replacement. The demo plays the parts of kubelet and
//! kube-proxy, and the agent learns of the hook from its run dir.

use std::{
    process::{Child, Command},
    thread::sleep,
    time::{Duration, Instant},
};

use drain_tests::{
    gate::Hook,
    lab::{Family, Lab, Pod},
    load::Load,
    shell::{self, eventually, kill, sh},
};
use nix::sys::signal::Signal;

pub const GATED: &str = "old-with-gate";

const SERVICE: &str = "192.0.2.1";
const SLEEP: Duration = Duration::from_secs(5);
const LOAD: Load = Load {
    clients: 10,
    interval: Duration::from_millis(100),
    path: "/think/0.1",
    keeps_alive: true,
};

pub fn show(lab: &Lab) {
    println!(
        "\nTen keep-alive clients use a Service while its pod is replaced. The server exits at SIGTERM."
    );
    let new = lab.pod("new");
    let new_server = start_server(&new);
    for (title, old) in
        [("With sleep 5", lab.pod("old-with-sleep")), ("With the gate", lab.gated_pod(GATED))]
    {
        let mut server = start_server(&old);
        route_to(&old);
        let (waited, tally) =
            LOAD.during(&lab.client, format!("{SERVICE}:8080").parse().unwrap(), || {
                eventually("the clients", || old.flows_by_ss() == LOAD.clients);
                route_to(&new);
                let began = Instant::now();
                if old.name == GATED {
                    assert!(Hook::call(&old).join().0);
                } else {
                    sleep(SLEEP)
                }
                let waited = began.elapsed();
                shell::signal(&server, Signal::SIGTERM);
                server.wait().unwrap();
                eventually("the clients to move", || new.flows_by_ss() == LOAD.clients);
                old.del().finish();
                waited
            });
        println!(
            "\n{title}\n  {} of {} requests failed; SIGTERM came after {:.1} s",
            tally.failed,
            tally.sent,
            waited.as_secs_f64()
        );
    }
    kill(new_server);
}

fn start_server(pod: &Pod) -> Child {
    let program = std::env::current_exe().unwrap().with_file_name("workload");
    let server = pod.netns.enter(|| Command::new(program).arg("serve").spawn()).unwrap();
    eventually("the server", || !pod.netns.sh("ss -tlH sport 8080").is_empty());
    server
}

/// New connections go to this pod. Those that exist stay where they are.
fn route_to(pod: &Pod) {
    sh(format!(
        "nft 'table ip service {{ chain pre {{ type nat hook prerouting priority dstnat; }}; }}
            flush chain ip service pre; add rule ip service pre ip daddr {SERVICE} tcp dport 8080 dnat to {}'",
        pod.ip(Family::V4)
    ));
}
