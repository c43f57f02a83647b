//! Real keep-alive clients send POSTs through a Service while its real servers are replaced.

use std::{fs, net::SocketAddr, process::Child};

use drain_tests::{
    agent,
    clients::{Client, failures_during},
    cluster::{self, Cluster, PodSpec},
    debian, isolated, nginx,
    posts::Server,
    shell::{eventually, kill},
};

use crate::side_by_side;

fn curl(address: SocketAddr, options: &str) -> String {
    format!(
        "curl -s -d order -o /dev/null -w %{{stderr}}%{{http_code}}\\n {options}http://{address}/think/0.1/[1-5000]"
    )
}

/// nginx and HAProxy, each with a pool of connections to the Service and no retries.
fn start_proxies(service: SocketAddr) -> [(SocketAddr, Child); 2] {
    let [first, second] =
        [1000, 2000].map(|offset| SocketAddr::from(([127, 0, 0, 1], service.port() - offset)));
    let base = format!("/tmp/proxy-{}", service.port());
    let nginx = format!(
        "upstream pool {{ server {service}; keepalive 4; }}
        server {{ listen {first}; location / {{
            proxy_pass http://pool; proxy_http_version 1.1; proxy_set_header Connection ''; proxy_next_upstream off;
        }} }}"
    );
    let haproxy = format!(
        "global\n maxconn 100\nlisten pool\n mode http\n bind {second}\n retries 0\n http-reuse always
         timeout connect 20s\n timeout client 20s\n timeout server 20s\n server service {service}\n"
    );
    fs::write(format!("{}{base}.haproxy", debian::ROOT), haproxy).unwrap();
    let proxies = [
        (first, nginx::start(first, &nginx)),
        (second, debian::command(&format!("haproxy -db -f {base}.haproxy")).spawn().unwrap()),
    ];
    eventually("HAProxy", || std::net::TcpStream::connect(second).is_ok());
    proxies
}

/// The requests that failed during one rolling update, each with its client.
fn failures_in_a_rollout(cluster: &Cluster, pod: PodSpec, node_port: u16) -> Vec<String> {
    let app = pod.name().to_owned();
    let service = cluster::deploy(pod, 1, node_port);
    let (proxies, clients) = cluster.client.enter(|| {
        let proxies = start_proxies(service);
        // On a new connection curl repeats nothing, so only the proxy keeps one.
        let through = |index: usize| curl(proxies[index].0, "-H Connection:close ");
        let clients = [
            Client::start("fetch", &format!("node --no-warnings /tmp/fixtures/post.js {service}")),
            Client::start("python", &format!("python3 /tmp/fixtures/post.py {service}")),
            Client::start("curl", &curl(service, "")),
            Client::start("nginx", &through(0)),
            Client::start("haproxy", &through(1)),
        ];
        (proxies, clients)
    });
    let failures = failures_during(clients, || _ = cluster::roll(&app));
    proxies.into_iter().for_each(|(_, proxy)| kill(proxy));
    failures
}

fn compare(server: fn(&str) -> PodSpec) {
    isolated(|| {
        debian::mount();
        let cluster = Cluster::with_chart(&[]);
        cluster::allow_privileged_pods();
        side_by_side(&[
            &|| {
                let failures = failures_in_a_rollout(&cluster, server("sleep").sleep(15), 30080);
                println!("with the sleep: {failures:?}");
                assert!(!failures.is_empty());
            },
            &|| {
                assert_eq!(failures_in_a_rollout(&cluster, server("gate").gate(""), 30081), [""; 0])
            },
        ]);
        let gate = agent::list(&["history"], "gates").remove(0);
        assert!(
            gate["connectionsMoved"].as_u64() >= Some(5) && gate["connectionsNotMoved"] == 0,
            "{gate}"
        );
    });
}

#[test]
fn no_post_to_node_fails() {
    compare(|name| PodSpec::new(name, "workload").debian("node /tmp/fixtures/server.js"));
}

#[test]
fn no_post_to_python_fails() {
    compare(|name| PodSpec::new(name, "workload").debian("python3 /tmp/fixtures/server.py"));
}

#[test]
fn no_post_to_nginx_fails() {
    compare(|name| PodSpec::new(name, "nginx-abrupt"));
}

fn compare_in_four_languages(server: Server) {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        cluster::allow_privileged_pods();
        let failures = |pod, node_port| server.roll(&cluster, pod, node_port).failures;
        side_by_side(&[
            &|| {
                let failures = failures(server.pod("sleep").sleep(15), 30080);
                println!("with the sleep: {failures:?}");
                assert!(!failures.is_empty());
            },
            &|| assert_eq!(failures(server.pod("gate").gate(""), 30081), [""; 0]),
        ]);
        let gate = agent::list(&["history"], "gates").remove(0);
        assert!(
            gate["connectionsMoved"].as_u64() >= Some(4) && gate["outcome"] == "drained",
            "{gate}"
        );
    });
}

#[test]
fn no_post_to_puma_fails() {
    compare_in_four_languages(Server::Puma);
}

#[test]
fn no_post_to_netty_fails() {
    compare_in_four_languages(Server::Netty);
}

#[test]
fn no_post_behind_a_proxy_header_fails() {
    compare_in_four_languages(Server::NginxBehindHaproxy);
}
