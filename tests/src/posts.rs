//! Keep-alive POSTs from four languages, to servers that send no header to overwrite or get a PROXY header.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    process::Child,
};

use crate::{
    clients::{Client, failures_during},
    cluster::{self, Cluster, PodSpec},
    debian::{self, GO_PEER, JAVA},
    shell::{eventually, kill},
};

const FIXTURES: &str = "/tmp/fixtures/posts";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Puma,
    Netty,
    NginxBehindHaproxy,
}

/// What one rolling update came to.
pub struct Rollout {
    /// Each with its client.
    pub failures: Vec<String>,
    pub seconds: f64,
}

impl Server {
    pub fn pod(self, name: &str) -> PodSpec {
        let words = match self {
            // With fewer threads than clients it would close some connections by itself.
            Self::Puma => format!("puma --quiet --threads 16:16 --port 8080 {FIXTURES}/config.ru"),
            Self::Netty => {
                let parts = ["buffer", "codec", "codec-http", "common", "resolver", "transport"];
                let jars = parts.map(|part| format!("/usr/share/java/netty-{part}.jar")).join(":");
                format!("{JAVA} -cp {jars}:/usr/share/java/jctools-core.jar {FIXTURES}/Netty.java")
            }
            Self::NginxBehindHaproxy => {
                format!("/usr/sbin/nginx -e stderr -c {FIXTURES}/nginx.conf")
            }
        };
        PodSpec::new(name, "workload").debian(&words).tcp_probe()
    }

    /// `pod` is its own, with any hook.
    pub fn roll(self, cluster: &Cluster, pod: PodSpec, node_port: u16) -> Rollout {
        let app = pod.name().to_owned();
        let service = cluster::deploy(pod, 1, node_port);
        let (balancer, clients) = cluster.client.enter(|| {
            let balancer = (self == Self::NginxBehindHaproxy).then(|| start_haproxy(service));
            let address = balancer.as_ref().map_or(service, |(address, _)| *address);
            let pausing = |seconds| {
                Client::start(
                    "python",
                    &format!("python3 /tmp/fixtures/post.py {address} {seconds}"),
                )
            };
            let clients = [
                Client::start("go", &format!("{GO_PEER} post {address}")),
                Client::start("java", &format!("{JAVA} {FIXTURES}/Post.java {address}")),
                // Puma stops gracefully, and fails only a client that has been idle for 0.2 s by then.
                pausing(0.5),
                pausing(0.7),
                Client::start("python", &format!("python3 /tmp/fixtures/post.py {address}")),
                Client::start(
                    "node",
                    &format!("node --no-warnings /tmp/fixtures/post.js {address}"),
                ),
            ];
            (balancer, clients)
        });
        let mut seconds = 0.0;
        let failures = failures_during(clients, || seconds = cluster::roll(&app));
        balancer.into_iter().for_each(|(_, process)| kill(process));
        Rollout { failures, seconds }
    }
}

/// It passes each connection on as it is, after a header of version 2.
fn start_haproxy(service: SocketAddr) -> (SocketAddr, Child) {
    let address = SocketAddr::from(([127, 0, 0, 1], service.port() - 1000));
    let config = format!(
        "global\n maxconn 100\nlisten all\n mode tcp\n bind {address}\n retries 0
         timeout connect 20s\n timeout client 20s\n timeout server 20s\n server service {service} send-proxy-v2\n"
    );
    let file = format!("/tmp/balancer-{}.haproxy", service.port());
    fs::write(format!("{}{file}", debian::ROOT), config).unwrap();
    let process = debian::command(&format!("haproxy -db -f {file}")).spawn().unwrap();
    eventually("HAProxy", || TcpStream::connect(address).is_ok());
    (address, process)
}
