//! The preStop gate, with a real kubelet's hooks and probes.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, sleep},
    time::Duration,
};

use drain_tests::{
    agent,
    cluster::{self, Cluster, NODE_IP, Pod, PodSpec, Runtime, kubectl},
    http, isolated, load,
    shell::{eventually, fail, sh, succeed},
    traffic::{End, Received},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

/// The grace period is long, so that only a gate that means to time out does.
fn server(name: &str) -> PodSpec {
    PodSpec::new(name, "workload").set(&["spec", "terminationGracePeriodSeconds"], 90.into())
}

fn start(cluster: &Cluster, spec: PodSpec) -> Pod {
    let [pod] = cluster.start_pods([spec]);
    agent::await_status(&pod.name, "gate", "listening");
    pod
}

fn delete_and_await_gate(pod: &Pod) {
    pod.delete();
    agent::await_status(&pod.name, "gate", "holding");
}

fn connect(cluster: &Cluster, to: SocketAddr) -> TcpStream {
    cluster.client.enter(|| http::connect(to)).unwrap()
}

#[track_caller]
fn assert_gate(pod: &Pod, outcome: &str, held_by: &str) -> Value {
    let gate = agent::gate(&pod.name);
    assert_eq!((&gate["outcome"], &gate["heldBy"]), (&json!(outcome), &json!(held_by)), "{gate}");
    gate
}

/// Repeats `request` ten times a second while `scenario` plays.
fn with_traffic(request: impl FnMut() + Send, scenario: impl FnOnce()) {
    let request = Mutex::new(request);
    let repeat = |is_over: &AtomicBool| {
        while !is_over.load(Ordering::Relaxed) {
            request.lock().unwrap()();
            sleep(Duration::from_millis(100));
        }
    };
    load::beside(1, repeat, scenario);
}

type Scenario = fn(&Cluster);

/// Plays the groups in turn on one cluster, and the scenarios of a group at the same time.
fn play(runtime: Runtime, groups: &[&[Scenario]]) {
    isolated(|| {
        let cluster = &Cluster::start_on(runtime);
        cluster::install_chart(&["gate.min=1s"]);
        for group in groups {
            thread::scope(|scope| {
                group.iter().for_each(|scenario| drop(scope.spawn(|| scenario(cluster))))
            });
        }
    });
}

#[test]
fn it_waits_for_clients_and_not_for_probes() {
    play(
        Runtime::Newest,
        &[&[
            a_server_that_exits_at_sigterm_delivers_a_slow_download,
            a_request_that_computes_silently_is_answered,
            probes_and_idle_keep_alives_do_not_hold,
            node_port_traffic_holds,
            only_clients_hold_a_port_that_is_named_for_metrics,
        ]],
    );
}

#[test]
fn it_does_so_on_the_distributions_containerd_too() {
    play(
        Runtime::Distribution,
        &[&[
            a_server_that_exits_at_sigterm_delivers_a_slow_download,
            probes_and_idle_keep_alives_do_not_hold,
        ]],
    );
}

/// The app needs 8 s to stop, and has 15 s left under its sleep. A long poll never ends.
#[test]
fn a_long_poll_leaves_the_app_the_time_to_stop_that_its_sleep_left_it() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        let script = "trap 'sleep 8; exit 0' TERM; workload serve & wait";
        let app =
            |name| PodSpec::new(name, "workload").container("command", json!(["sh", "-c", script]));
        let pods = cluster.start_pods([
            app("control").sleep(15),
            app("plain").gate(""),
            app("stated").gate("?sleep=15"),
            app("patient").gate("?timeout=25"),
        ]);
        pods[1..].iter().for_each(|pod| agent::await_status(&pod.name, "gate", "listening"));
        let _polls = pods.each_ref().map(|pod| {
            let mut poll = connect(&cluster, pod.address());
            http::send(&mut poll, "/think/600").unwrap();
            pod.delete();
            poll
        });
        let was_killed = |pod: &Pod| {
            let sigkill = || agent::drain(&pod.name)["timeline"]["sigkill"].as_bool();
            eventually("the pod's end", || sigkill().is_some());
            sigkill().unwrap()
        };
        assert_eq!(pods.each_ref().map(was_killed), [false, false, false, true]);
        pods[1..].iter().for_each(|pod| drop(assert_gate(pod, "deadline", "request")));
    });
}

#[test]
fn it_says_why_it_ended() {
    play(
        Runtime::Newest,
        &[
            &[
                until_quiet_reports_a_busy_keep_alive_and_does_not_await_it,
                until_idle_awaits_it_up_to_the_timeout,
                connections_that_come_too_late_are_reported,
                a_force_delete_is_not_told_to_raise_the_timeout,
                a_pod_can_opt_out,
            ],
            &[each_container_has_its_own_hook, a_liveness_restart_waits_for_the_sleep_at_most],
        ],
    );
}

#[test]
fn it_takes_hooks_as_they_are_typed_and_from_kubelet_alone() {
    play(
        Runtime::Newest,
        &[
            &[mistakes_in_a_hook_leave_an_event],
            &[a_path_works_however_it_is_typed, strangers_learn_nothing_and_change_nothing],
        ],
    );
}

#[test]
fn it_outlasts_restarts_and_outages() {
    play(
        Runtime::Newest,
        &[
            &[a_release_during_a_restart_leaves_the_pod_its_real_gate],
            &[a_port_that_is_busy_at_first_is_tried_again],
            &[a_gate_survives_an_upgrade],
            &[listeners_come_back_with_the_api_server_away],
        ],
    );
}

fn a_server_that_exits_at_sigterm_delivers_a_slow_download(cluster: &Cluster) {
    let nginx = |name| {
        PodSpec::new(name, "nginx-abrupt")
            .send_buffer(64 << 10)
            .set(&["spec", "terminationGracePeriodSeconds"], 90.into())
    };
    let [control] = cluster.start_pods([nginx("no-hook")]);
    let download = cluster.download(&control);
    control.delete();
    agent::await_status("no-hook", "held", true);
    download.read().assert_cut(End::Eof);

    let pod = start(cluster, nginx("download").gate("?timeout=85"));
    let download = cluster.download(&pod);
    delete_and_await_gate(&pod);
    assert_eq!(download.read_in_background(400_000).join(), Received::WHOLE);
    assert_gate(&pod, "drained", "request");
}

fn a_request_that_computes_silently_is_answered(cluster: &Cluster) {
    let pod = start(cluster, server("thinker").gate("?timeout=85"));
    let mut stream = connect(cluster, pod.address());
    http::send(&mut stream, "/think/8").unwrap();
    pod.delete();
    assert_eq!(http::receive(&mut stream).unwrap().body, "ok\n");
    let gate = assert_gate(&pod, "drained", "request");
    assert_eq!(gate["heldByFlow"]["peer"], stream.local_addr().unwrap().to_string());
}

fn probes_and_idle_keep_alives_do_not_hold(cluster: &Cluster) {
    let pod = start(cluster, server("probed").readiness_probe().gate("?requestTimeout=80s"));
    let mut keep_alive = connect(cluster, pod.address());
    http::exchange(&mut keep_alive, "/").unwrap();
    pod.delete();
    let gate = assert_gate(&pod, "drained", "arrivals");
    assert!(gate["waitedMs"].as_u64() >= Some(2000));
    pod.await_gone();
    assert_eq!(agent::gate("probed")["lateConnections"], 0);
    assert!(cluster::event("probed", "GateOpened").contains("0 connections busy"));
}

/// These connections come from the same address as kubelet's probes.
fn node_port_traffic_holds(cluster: &Cluster) {
    let pod = start(cluster, server("front").readiness_probe().gate(""));
    cluster::expose("front", 30080);
    // With no other endpoint, kube-proxy goes on using a terminating one.
    let request = || {
        assert_eq!(
            cluster.client.enter(|| http::get((NODE_IP, 30080).into(), "/")).unwrap().status,
            200
        )
    };
    with_traffic(request, || {
        delete_and_await_gate(&pod);
        sleep(Duration::from_secs(6));
        assert_eq!(agent::sandbox("front").unwrap()["gate"], "holding");
    });
    assert!(agent::gate("front")["waitedMs"].as_u64() >= Some(7000));
    assert_eq!(agent::gate("front")["outcome"], "drained");
}

fn until_quiet_reports_a_busy_keep_alive_and_does_not_await_it(cluster: &Cluster) {
    let pod = start(cluster, server("busy").gate("?until=quiet"));
    let mut stream = connect(cluster, pod.address());
    with_traffic(
        move || drop(http::exchange(&mut stream, "/")),
        || {
            pod.delete();
            assert_eq!(assert_gate(&pod, "busy", "request")["busyConnections"], 1);
        },
    );
    assert!(cluster::event("busy", "GateOpenedBusy").contains("ignored Connection: close"));
    assert!(agent::metric("gate_busy_connections_total") >= Some(1.0));
}

fn until_idle_awaits_it_up_to_the_timeout(cluster: &Cluster) {
    let pod = start(cluster, server("never-idle").gate("?Until=Idle&timeout= 5"));
    let mut stream = connect(cluster, pod.address());
    with_traffic(
        move || drop(http::exchange(&mut stream, "/")),
        || {
            pod.delete();
            assert!(assert_gate(&pod, "deadline", "request")["waitedMs"].as_u64() >= Some(5000));
        },
    );
    assert!(cluster::event("never-idle", "GateTimedOut").contains("to port 8080"));
}

fn connections_that_come_too_late_are_reported(cluster: &Cluster) {
    // The sidecar ignores SIGTERM, and so keeps the sandbox there after the server has gone.
    let spec = server("lagging")
        .gate("")
        .sidecar(json!(["sleep", "1000"]))
        .container("lifecycle", Value::Null);
    let pod = start(cluster, spec.set(&["spec", "terminationGracePeriodSeconds"], 14.into()));
    pod.delete();
    assert_gate(&pod, "drained", "arrivals");
    let mut attempts = 0;
    eventually("a refusal", || {
        attempts += 1;
        cluster.client.enter(|| http::connect(pod.address())).is_err()
    });
    assert!(
        cluster::event("lagging", "GateOpenedEarly")
            .starts_with(&format!("{attempts} connections"))
    );
    assert_eq!(agent::gate("lagging")["lateConnections"], attempts);
}

fn each_container_has_its_own_hook(cluster: &Cluster) {
    let pod = start(
        cluster,
        server("pair")
            .gate("?ports=8080")
            .sidecar(json!(["workload", "pause"]))
            .gate("?ports=9090&sleep=3s"),
    );
    let gates = || {
        agent::list(&["history"], "gates").into_iter().filter(|gate| gate["pod"] == "pair").count()
    };
    with_traffic(
        || drop(cluster.client.enter(|| http::get(pod.address(), "/")).unwrap()),
        || {
            pod.delete();
            assert_gate(&pod, "slept", "arrivals");
            assert_eq!(agent::sandbox("pair").unwrap()["gate"], "holding");
        },
    );
    eventually("the other hook", || gates() == 2);
    assert!(cluster::event("pair", "GateMisconfigured").contains("nothing listens on port 9090"));
    pod.await_gone();
    assert_eq!(cluster::event_reasons("pair"), ["GateMisconfigured"]);
}

fn a_liveness_restart_waits_for_the_sleep_at_most(_: &Cluster) {
    let failing = json!({"tcpSocket": {"port": 1}, "initialDelaySeconds": 5, "periodSeconds": 1, "failureThreshold": 1});
    for (name, query) in [("sick", "?min=80s&sleep=3"), ("old-style", "?min=80s&until=quiet")] {
        cluster::create(&server(name).gate(query).container("livenessProbe", failing.clone()).0);
    }
    assert_eq!(agent::gate("old-style")["outcome"], "not-deleting");
    assert!(agent::gate("sick")["waitedMs"].as_u64() >= Some(3000));
}

fn mistakes_in_a_hook_leave_an_event(cluster: &Cluster) {
    let taken = server("taken").gate("").container("ports", json!([{"containerPort": 9755}]));
    let hook = |path| json!({"preStop": {"httpGet": {"path": path, "port": 9755}}});
    let [typo, ..] = cluster.start_pods([
        server("typo").gate("?quiet=soon"),
        taken,
        server("path").container("lifecycle", hook("/cni_drain")),
        server("patient").gate("?timeout=5m"),
        server("half")
            .gate("")
            .sidecar(json!(["workload", "pause"]))
            .container("lifecycle", Value::Null),
    ]);
    for (pod, remedy) in [
        ("path", "its path must be /cni-drain"),
        ("patient", "raise terminationGracePeriodSeconds"),
        ("half", "container sidecar has no preStop hook"),
    ] {
        assert!(cluster::event(pod, "GateMisconfigured").contains(remedy));
    }
    assert!(cluster::event("typo", "GateMisconfigured").contains(r#"quiet = "soon""#));
    assert!(cluster::event("taken", "GateMisconfigured").contains("declares port 9755"));
    assert!(fail(&mut cluster::exec_agent(&["doctor", "taken"])).contains("not listening"));
    typo.delete();
    assert!(assert_gate(&typo, "drained", "arrivals")["waitedMs"].as_u64() >= Some(2000));
}

/// kubelet escapes each of these in its own way.
fn a_path_works_however_it_is_typed(cluster: &Cluster) {
    let typed = |name, path| {
        server(name)
            .container("lifecycle", json!({"preStop": {"httpGet": {"path": path, "port": 9755}}}))
    };
    let pods = cluster.start_pods([
        typed("spaces", " /cni-drain ?min=4s "),
        typed("block", "/cni-drain?min=4s\n"),
        typed("zeros", "/cni-drain?min=4s&timeout=0&requestTimeout=0&keepAlive=false"),
    ]);
    let warning = cluster::event("zeros", "GateMisconfigured");
    assert!(
        warning.matches("expected more than 0").count() == 2 && !warning.contains("keepAlive"),
        "{warning}"
    );
    for pod in &pods {
        agent::await_status(&pod.name, "gate", "listening");
        pod.delete();
    }
    for pod in &pods {
        assert!(assert_gate(pod, "drained", "min")["waitedMs"].as_u64() >= Some(4000));
    }
}

/// The ports are Loki's.
fn only_clients_hold_a_port_that_is_named_for_metrics(cluster: &Cluster) {
    let ports = json!([{"name": "http-metrics", "containerPort": 8080}, {"name": "grpc", "containerPort": 9095}]);
    let spec = server("logs").gate("?sleep=60").container("ports", ports);
    let pod = start(
        cluster,
        spec.set(&["metadata", "annotations"], json!({"prometheus.io/path": "/stats"})),
    );
    let get = |path| cluster.client.enter(|| http::get(pod.address(), path));
    with_traffic(
        || drop(get("/stats")),
        || {
            with_traffic(
                || drop(get("/push").unwrap()),
                || {
                    delete_and_await_gate(&pod);
                    sleep(Duration::from_secs(4));
                },
            );
            assert_gate(&pod, "drained", "arrivals");
        },
    );
}

fn strangers_learn_nothing_and_change_nothing(cluster: &Cluster) {
    let pod = start(cluster, server("probed-at").gate("?sleep=3&timeout=80s"));
    assert!(
        succeed(&mut cluster::exec_agent(&["doctor", "probed-at"]))
            .contains("listening in default/probed-at")
    );
    let gate = SocketAddr::from((pod.ip, 9755));
    let ask = |mut stream: TcpStream, agent: &str| {
        stream
            .write_all(
                format!("GET /cni-drain?min=0 HTTP/1.1\r\nUser-Agent: {agent}\r\n\r\n").as_bytes(),
            )
            .unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).map(|_| answer).unwrap()
    };
    let answers = || {
        [
            ask(connect(cluster, gate), "kube-lifecycle/1.34"),
            ask(http::connect(gate).unwrap(), "curl"),
        ]
    };
    let while_running = answers();

    let mut running = connect(cluster, pod.address());
    http::send(&mut running, "/think/80").unwrap();
    let mut crowd = Vec::new();
    with_traffic(
        || crowd.extend((0..3).map(|_| connect(cluster, gate))),
        || {
            sleep(Duration::from_secs(1));
            delete_and_await_gate(&pod);
        },
    );
    assert!(crowd.len() > 8, "too few to fill the listener's slots");
    // Each of them was turned away, or dropped for saying nothing.
    assert!(crowd.iter().all(|mut stream| matches!(stream.read(&mut [0]), Ok(0))));
    assert_eq!(answers(), while_running);
    assert_eq!(agent::sandbox("probed-at").unwrap()["gate"], "holding");

    succeed(&mut cluster::exec_agent(&["release", "probed-at"]));
    assert_eq!(assert_gate(&pod, "released", "request")["reason"], "released by hand");
    assert!(agent::list(&["history"], "gates").iter().all(|gate| gate["route"] == "direct"));
    let netns = agent::drain("probed-at")["netnsCookie"].to_string();
    eventually("the gate's addresses to go", || {
        !sh(format!("bpftool map dump pinned {}/drain_gated", agent::PIN_DIR))
            .contains(&format!(": {netns}\n"))
    });
}

fn a_force_delete_is_not_told_to_raise_the_timeout(cluster: &Cluster) {
    let pod = start(cluster, server("hurried").gate(""));
    let mut stream = connect(cluster, pod.address());
    http::send(&mut stream, "/think/60").unwrap();
    kubectl("delete pod hurried --grace-period=4 --wait=false");
    let message = cluster::event("hurried", "GateTimedOut");
    assert!(message.contains("grace period short") && !message.contains("raise"), "{message}");
}

fn a_pod_can_opt_out(cluster: &Cluster) {
    let pod = start(
        cluster,
        server("opted-out")
            .gate("?min=80s")
            .set(&["metadata", "annotations"], json!({"cni-drain/enabled": "no"})),
    );
    pod.delete();
    assert_eq!(agent::gate("opted-out")["outcome"], "opted-out");
}

/// This client is on the node itself, as kubelet is, but in another cgroup.
fn a_gate_survives_an_upgrade(cluster: &Cluster) {
    let pod = start(cluster, server("upgraded").gate(""));
    with_traffic(
        || drop(http::get(pod.address(), "/").unwrap()),
        || {
            delete_and_await_gate(&pod);
            cluster::apply_chart(&["log.level=debug"]);
            eventually("the agent's SIGTERM", || {
                kubectl("logs --namespace kube-system daemonset/cni-drain").contains("stopping")
            });
            sleep(Duration::from_secs(2));
            assert_eq!(agent::sandbox("upgraded").unwrap()["gate"], "holding");
        },
    );
    cluster::await_agent();
    assert_gate(&pod, "drained", "arrivals");
}

fn listeners_come_back_with_the_api_server_away(cluster: &Cluster) {
    let pod = start(cluster, server("offline").gate(""));
    let listens = || !pod.netns().sh("ss -tlH sport 9755").is_empty();
    cluster.daemons.kill("kube-apiserver");
    agent::signal(Signal::SIGKILL);
    eventually("the listener to close", || !listens());
    eventually("kubelet to restart the agent", listens);
}

fn a_release_during_a_restart_leaves_the_pod_its_real_gate(cluster: &Cluster) {
    let probe = json!({"exec": {"command": ["sh", "-c", "! rm /dev/shm/sick"]}, "periodSeconds": 1, "failureThreshold": 1});
    let pod = start(cluster, server("restarted").gate("?min=6s").container("livenessProbe", probe));
    kubectl("exec restarted -- touch /dev/shm/sick");
    agent::await_status("restarted", "gate", "holding");
    succeed(&mut cluster::exec_agent(&["release", "restarted"]));
    assert_eq!(agent::gate("restarted")["outcome"], "released");
    eventually("the restart", || {
        cluster::get("pods/restarted").unwrap()["status"]["containerStatuses"][0]["restartCount"]
            == 1
    });
    for _ in 0..30 {
        eventually("an answer", || cluster.client.enter(|| http::get(pod.address(), "/")).is_ok());
    }

    pod.delete();
    pod.await_gone();
    assert!(agent::gate("restarted")["waitedMs"].as_u64() >= Some(6000));
    assert_eq!(agent::metric("gate_late_connections_total"), Some(0.0));
}

fn a_port_that_is_busy_at_first_is_tried_again(cluster: &Cluster) {
    agent::signal(Signal::SIGSTOP);
    let [pod] = cluster.start_pods([server("contested").gate("")]);
    let squatter = pod.netns().enter(|| std::net::TcpListener::bind("0.0.0.0:9755")).unwrap();
    agent::signal(Signal::SIGCONT);
    agent::await_status("contested", "gate", "failed");
    assert!(cluster::event("contested", "GateFailed").contains("Address already in use"));
    drop(squatter);
    agent::await_status("contested", "gate", "listening");
    pod.delete();
    assert_gate(&pod, "drained", "arrivals");
}
