//! Clients that have nowhere to go yet, with the sleep that the gate replaces as their control.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    thread::sleep,
    time::{Duration, Instant},
};

use drain_tests::{
    agent,
    clients::{Client, failures_during},
    cluster::{self, Cluster, Dns, HTTP_PORT, PodSpec, kubectl},
    debian, http, isolated, lab,
    peers::Server,
    shell::{eventually, succeed},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{against_sleep_of_20, side_by_side};

fn start() -> (Cluster, Dns) {
    let cluster = Cluster::with_chart(&[]);
    cluster::allow_privileged_pods();
    (cluster, Dns::start())
}

fn node_server(name: &str) -> PodSpec {
    PodSpec::new(name, "workload").debian("node /tmp/fixtures/server.js")
}

/// Gives the Service's name with the port, and the pod's name.
fn deploy_headless(dns: &Dns, pod: PodSpec) -> (String, String) {
    let app = pod.name().to_owned();
    let spec = json!({"clusterIP": "None", "selector": {"app": app}});
    cluster::create(
        &json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": app}, "spec": spec}),
    );
    cluster::create_deployment(pod, 1);
    (
        dns.await_name(&app),
        cluster::pods_of(&app)[0]["metadata"]["name"].as_str().unwrap().to_owned(),
    )
}

fn obstacle(pod: &str) -> Value {
    agent::gate(pod)["notMoved"]["obstacle"].take()
}

/// The client calls all the time, so SIGTERM cuts the one call that is running if it has stayed.
#[track_caller]
fn assert_no_worse([with_sleep, with_gate]: [Vec<String>; 2]) {
    println!("with the sleep: {with_sleep:?}\nwith the gate: {with_gate:?}");
    assert!(with_gate.len() <= with_sleep.len().max(1));
}

#[test]
fn the_clients_of_a_lone_replica_stay_until_its_name_resolves_again() {
    isolated(|| {
        let (cluster, dns) = start();
        let evict = |pod: PodSpec, client: &str| {
            let probe = json!({"tcpSocket": {"port": HTTP_PORT}, "periodSeconds": 1, "initialDelaySeconds": 7});
            let pod = pod.container("readinessProbe", probe);
            assert_no_worse(against_sleep_of_20(pod, |pod, has_gate| {
                let app = pod.name().to_owned();
                let (address, old) = deploy_headless(&dns, pod);
                let client = cluster
                    .client
                    .enter(|| Client::start("client", &format!("{client} {address}")));
                let failures =
                    failures_during([client], || _ = kubectl(&format!("delete pod {old}")));
                if has_gate {
                    assert_eq!(obstacle(&old)["service"], app);
                    let explained = succeed(&mut cluster::plugin(&format!("explain {old}")));
                    assert!(explained.contains(&format!("as the Service {app} ")), "{explained}");
                }
                failures
            }));
        };
        side_by_side(&[&|| evict(node_server("http1"), "python3 /tmp/fixtures/post.py"), &|| {
            let pod = PodSpec::new("http2", "workload").debian(&Server::Node.words());
            evict(pod, "node /tmp/fixtures/http2-calls.js");
        }]);
    });
}

#[test]
fn grpc_keeps_its_one_look_up_until_dns_has_caught_up_and_is_then_moved() {
    isolated(|| {
        let (cluster, dns) = start();
        let pod = PodSpec::new("grpc", "workload").grpc(&Server::Grpcio.words());
        let [with_sleep, with_gate] = against_sleep_of_20(pod, |pod, has_gate| {
            let app = pod.name().to_owned();
            let (address, old) = deploy_headless(&dns, pod);
            let words = format!("python3 /tmp/fixtures/grpc_client.py dns:///{address}");
            let client = cluster.client.enter(|| Client::start("grpcio", &words));
            let failures = failures_during([client], || {
                // It may ask DNS again 30 s after it first did.
                sleep(Duration::from_secs(20));
                cluster::roll(&app);
            });
            if has_gate {
                assert_eq!(obstacle(&old), json!({"why": "headless", "service": app}));
            }
            failures
        });
        assert!(!with_sleep.is_empty());
        assert_eq!(with_gate, [""; 0]);
    });
}

#[test]
fn an_upload_in_parts_stays_with_its_pod_behind_session_affinity() {
    isolated(|| {
        let (cluster, dns) = start();
        cluster.daemons.switch_to_nftables();
        let strays = against_sleep_of_20(node_server("upload"), |pod, has_gate| {
            let app = pod.name().to_owned();
            cluster::deploy(pod, 2, 30080 + u16::from(has_gate));
            cluster::patch(
                &format!("service {app}"),
                &json!({"spec": {"sessionAffinity": "ClientIP"}}),
            );
            let words =
                format!("curl -sSN -d part --rate 2/s http://{}/host/[1-24]", dns.await_name(&app));
            let mut curl = cluster
                .client
                .enter(|| debian::command(&words).stdout(Stdio::piped()).spawn().unwrap());
            let mut hosts = BufReader::new(curl.stdout.take().unwrap()).lines().map(Result::unwrap);
            let first = hosts.next().unwrap();
            kubectl(&format!("delete pod {first}"));
            assert!(curl.wait().unwrap().success());
            if has_gate {
                assert_eq!(obstacle(&first), json!({"why": "session-affinity", "service": app}));
            }
            23 - hosts.filter(|host| *host == first).count()
        });
        assert_eq!(strays, [0, 0]);
    });
}

#[test]
fn with_the_api_server_refusing_or_down_a_client_stays_as_under_the_sleep() {
    const SLEEP: Duration = Duration::from_secs(8);

    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        let gated =
            |name| PodSpec::new(name, "workload").gate(&format!("?sleep={}", SLEEP.as_secs()));
        let [answered, refused, down] =
            cluster.start_pods(["answered", "refused", "down"].map(gated));
        // Whether its client is told to close before the sleep has passed.
        let is_moved = |pod: &cluster::Pod, delete: &dyn Fn()| {
            agent::await_status(&pod.name, "gate", "listening");
            let (mut stream, began) = (lab::dial(&cluster.client, pod.address()), Instant::now());
            let mut is_told = || http::exchange(&mut stream, "/think/0.1").unwrap().closes;
            assert!(!is_told());
            delete();
            std::iter::from_fn(|| {
                (began.elapsed() < SLEEP - Duration::from_secs(1)).then(&mut is_told)
            })
            .any(|it| it)
        };
        assert!(is_moved(&answered, &|| answered.delete()));

        let mut role: Value =
            serde_json::from_str(&kubectl("get clusterrole cni-drain --output=json")).unwrap();
        role["rules"].as_array_mut().unwrap().retain(|rule| rule["resources"][0] != "services");
        cluster::patch("clusterrole cni-drain", &json!({"rules": role["rules"]}));
        assert!(!is_moved(&refused, &|| refused.delete()));
        assert_eq!(obstacle("refused")["why"], "unknown");
        assert!(agent::metric(r#"faults_total{fault="api"}"#) > Some(0.0));

        assert!(!is_moved(&down, &|| {
            agent::signal(Signal::SIGSTOP);
            down.delete();
            eventually("kubelet's call", || {
                down.netns().sh("ss -Htn sport = :9755").contains("ESTAB")
            });
            cluster.daemons.kill("kube-apiserver");
            agent::signal(Signal::SIGCONT);
        }));
        assert_eq!(obstacle("down")["why"], "unknown");
    });
}

#[test]
fn its_service_is_found_among_a_thousand_and_its_client_leaves_once_another_pod_is_ready() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        let alias = |number| {
            let spec = json!({"type": "ExternalName", "externalName": "example.org", "selector": {"app": "web"}});
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": format!("alias{number}")}, "spec": spec})
        };
        (0..1000).for_each(|number| cluster::create_quickly("services", &alias(number)));
        let web = || PodSpec::new("web", "workload");
        let patient = web().set(&["spec", "terminationGracePeriodSeconds"], 600.into());
        let [pod] = cluster.start_pods([patient.gate("?sleep=500")]);
        agent::await_status("web", "gate", "listening");
        cluster::expose("web", 30080);
        let mut stream = lab::dial(&cluster.client, pod.address());
        let mut is_told = || http::exchange(&mut stream, "/think/0.1").unwrap().closes;
        assert!(!is_told());

        pod.delete();
        agent::await_status("web", "gate", "holding");
        assert!(!(0..30).any(|_| is_told()));
        cluster::create(&web().set(&["metadata", "name"], "next".into()).0);
        eventually("the move", is_told);
        drop(stream);
        assert_eq!(obstacle("web"), json!({"why": "no-other-endpoint", "service": "web"}));
        assert_eq!(agent::gate("web")["outcome"], "drained");
    });
}
