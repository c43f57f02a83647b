//! A shop of real programs, whose pods are deleted under their clients' eyes.

mod advice;
mod check;
mod counts;

use std::{
    collections::BTreeMap,
    fs, iter,
    net::{SocketAddr, TcpStream},
    process::{Child, Command, Stdio},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::sleep,
    time::Duration,
};

use drain_tests::{
    agent,
    clients::{Client, failures_during},
    cluster::{self, Balancer, Cluster, HTTP_PORT, NODE_IP, Pod, PodSpec},
    debian,
    load::beside,
    shell::{eventually, printed, project, sh, succeed},
};
use serde_json::Value;

use crate::side_by_side;

const POSTGRES: &str = "/usr/lib/postgresql/17/bin";

struct Shop {
    cluster: Cluster,
    /// For each kind of server: the one on the node, to which the clients go next.
    spares: Mutex<BTreeMap<&'static str, (SocketAddr, Child)>>,
}

/// One pod, and its clients.
#[derive(Clone)]
struct Stall {
    pod: PodSpec,
    server: &'static str,
    client: &'static str,
    /// How long after the deletion its balancer hears of that.
    lag: Duration,
}

/// What one deletion did.
#[derive(Debug)]
struct Deletion {
    failures: Vec<String>,
    /// The pod's row in the report.
    row: Value,
    /// The report as people see it, and the exit code of its check.
    text: String,
    code: i32,
}

impl Stall {
    /// The kinds and the manners are those of `shop-server.js` and `shop-client.js`.
    fn new(server: &'static str, manner: &str, client: &'static str) -> Self {
        let pod = PodSpec::new("", "workload").debian(&server_command(server, HTTP_PORT, manner));
        Self { pod, server, client, lag: Duration::ZERO }
    }

    fn with(self, change: impl FnOnce(PodSpec) -> PodSpec) -> Self {
        Self { pod: change(self.pod), ..self }
    }

    fn followed(self) -> Self {
        self.with(|pod| pod.set(&["metadata", "annotations", "cni-drain/follow"], "true".into()))
    }

    fn lagging(self, seconds: u64) -> Self {
        Self { lag: Duration::from_secs(seconds), ..self }
    }
}

impl Shop {
    fn open(values: &[&str]) -> Self {
        debian::mount();
        let cluster = Cluster::with_chart(values);
        cluster::allow_privileged_pods();
        Self { cluster, spares: Mutex::default() }
    }

    fn delete(&self, name: &str, stall: &Stall) -> Deletion {
        let pod = self.start(name, stall.pod.clone());
        self.watch(&pod, stall, || pod.delete())
    }

    /// Ends the pod under its clients. No check may pass if they failed, or fail if they did not.
    fn watch(&self, pod: &Pod, stall: &Stall, delete: impl FnOnce()) -> Deletion {
        let spare = self.spare(stall.server);
        let balancer = Balancer::new(&self.cluster.client, pod.address());
        let (ip, port) = (balancer.address.ip(), balancer.address.port());
        let program = if stall.server == "go" {
            debian::GO_PEER
        } else {
            "node /tmp/fixtures/shop-client.js"
        };
        let words = format!("{program} {} {ip} {port}", stall.client);
        let client = self.cluster.client.enter(|| Client::start(stall.client, &words));
        client.await_more_requests();
        let poll = |is_over: &AtomicBool| {
            while stall.server == "monitored" && !is_over.load(Ordering::Relaxed) {
                let _ = TcpStream::connect_timeout(&(pod.ip, 9100).into(), Duration::from_secs(1));
                sleep(Duration::from_millis(200));
            }
        };
        let failures = failures_during([client], || {
            if stall.lag.is_zero() {
                balancer.route(spare);
            }
            beside(1, poll, || {
                delete();
                sleep(stall.lag);
                balancer.route(spare);
                pod.await_gone();
            });
        });
        let deletion = Deletion::of(&pod.name, failures);
        assert_ne!(deletion.code, if deletion.failures.is_empty() { 1 } else { 0 }, "{deletion:?}");
        deletion
    }

    fn start(&self, name: &str, pod: PodSpec) -> Pod {
        let [pod] = self.cluster.start_pods([pod.named(name)]);
        pod
    }

    fn spare(&self, server: &'static str) -> SocketAddr {
        let mut spares = self.spares.lock().unwrap();
        let address = SocketAddr::from((NODE_IP, 7000 + spares.len() as u16));
        let start = || {
            let process = debian::command(&server_command(server, address.port(), "exits"))
                .stdout(Stdio::null())
                .spawn();
            eventually(server, || TcpStream::connect(address).is_ok());
            (address, process.unwrap())
        };
        spares.entry(server).or_insert_with(start).0
    }
}

impl Deletion {
    /// Waits until the record says how the pod's containers ended.
    fn of(pod: &str, failures: Vec<String>) -> Self {
        eventually(pod, || agent::drain(pod)["timeline"]["goneAtMs"].is_u64());
        let json = succeed(&mut cluster::plugin(&format!("report pod/{pod} -o json")));
        let row = serde_json::from_str::<Value>(&json).unwrap()["workloads"][0].take();
        let (code, text) = check(&format!("pod/{pod}"));
        Self { failures, row, text, code }
    }

    fn advice(&self) -> &str {
        self.row["advice"].as_str().unwrap_or_default()
    }

    fn figure(&self, key: &str) -> usize {
        self.row[key].as_u64().unwrap() as usize
    }

    /// The report's column FAILED.
    fn reported(&self) -> usize {
        self.figure("requestsCut") + self.figure("connectionsRefused")
    }

    #[track_caller]
    fn assert_within_a_tenth(&self) {
        let seen = self.failures.len();
        assert!(seen > 0 && self.reported().abs_diff(seen) * 10 <= seen, "{self:?}");
    }
}

/// The exit code of `report --check`, and what it printed.
fn check(words: &str) -> (i32, String) {
    let output = cluster::plugin(&format!("report --check {words}")).output().unwrap();
    let text = printed(&output);
    assert!(text.lines().all(|line| line.chars().count() <= 120), "{text}");
    (output.status.code().unwrap(), text)
}

/// On a busy machine even steady clients pause, and a short silence then proves nothing.
pub fn asks_for_a_longer_silence(report: &str) -> bool {
    report.contains(": traffic was still arriving when its network went: ")
}

/// Runs the command under a report's advice, as it is printed.
#[track_caller]
pub fn paste(report: &str) {
    let command = Vec::from_iter(report.lines().filter(|line| line.starts_with("    "))).join("\n");
    assert!(!command.is_empty(), "{report}");
    succeed(
        cluster::tool("bash").args(["-eo", "pipefail", "-c", &command]).current_dir(project("")),
    );
}

/// More at once would starve the servers, and the tests beside this one.
fn a_few_at_a_time<T: Sync>(items: &[T], play: impl Fn(&T) + Sync) {
    let queue = Mutex::new(items.iter());
    let next = || queue.lock().unwrap().next();
    let work = || iter::from_fn(next).for_each(&play);
    side_by_side(&[&work, &work, &work, &work, &work]);
}

fn server_command(server: &str, port: u16, manner: &str) -> String {
    if server == "go" {
        return format!("{} tls {port} {manner}", debian::GO_PEER);
    } else if server != "pgbouncer" {
        return format!("node /tmp/fixtures/shop-server.js {server} {port} {manner}");
    }
    let config = format!(
        "[databases]\npostgres = host={NODE_IP} user=nobody\n[pgbouncer]\nlisten_addr = *\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
    );
    fs::write(format!("{}/tmp/pgbouncer-{port}.ini", debian::ROOT), config).unwrap();
    format!("/usr/sbin/pgbouncer --quiet --user=nobody /tmp/pgbouncer-{port}.ini")
}

/// On the node, for every PgBouncer.
fn start_postgres() {
    let as_nobody =
        format!("env -i /usr/sbin/chroot --userspec=65534:65534 {} {POSTGRES}", debian::ROOT);
    let options =
        "-c listen_addresses=* -c unix_socket_directories= -c dynamic_shared_memory_type=mmap";
    sh(format!(
        "{as_nobody}/initdb --no-sync --pgdata=/tmp/postgres
        echo host all all all trust >>{}/tmp/postgres/pg_hba.conf",
        debian::ROOT
    ));
    succeed(Command::new("sh").arg("-fc").arg(format!(
        "{as_nobody}/pg_ctl start --wait --pgdata=/tmp/postgres --log=/tmp/postgres/log --options='{options}'"
    )));
}
