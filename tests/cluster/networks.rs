//! Pods whose own network, or the node's, gets in the gate's way.

use std::time::Duration;

use drain_tests::{
    agent,
    cluster::{self, Cluster, HTTP_PORT, Pod, PodSpec, kubectl},
    http, isolated,
    load::Load,
    shell::{eventually, printed, sh, wait_for},
    traffic::{End, Received},
};
use serde_json::{Value, json};

use crate::{assert_rescued, await_hold, finding, nginx, side_by_side};

fn main_container(pod: &str) -> Value {
    cluster::get(&format!("pods/{pod}")).unwrap()["status"]["containerStatuses"][0].take()
}

/// Its init container runs the node's own `tc`, once the agent has had the time to come first.
fn adding_a_qdisc(kind: &str) -> PodSpec {
    let script = format!(
        "until [ -e /node/run/go ]; do sleep 0.1; done; chroot /node /sbin/tc qdisc add dev eth0 {kind}"
    );
    let init = json!({
        "name": "shape", "image": "localhost/workload:test", "command": ["sh", "-c", script],
        "securityContext": {"runAsUser": 0, "runAsNonRoot": false, "capabilities": {"add": ["NET_ADMIN"]}},
        "volumeMounts": [{"name": "node", "mountPath": "/node"}],
    });
    PodSpec::new(kind, "workload")
        .gate("")
        .set(&["spec", "initContainers"], json!([init]))
        .set(&["spec", "volumes"], json!([{"name": "node", "hostPath": {"path": "/"}}]))
}

fn a_pod_that_adds_a_qdisc_starts(cluster: &Cluster) {
    let kinds = ["ingress", "clsact"];
    kinds.iter().for_each(|kind| cluster::create(&adding_a_qdisc(kind).0));
    for kind in kinds {
        agent::await_status(kind, "gate", "listening");
        eventually("the filters, or why there are none", || {
            let report = printed(&agent::command(&["doctor", kind]).output().unwrap());
            report.contains("they saw a call") || report.contains("in the way")
        });
    }
    sh("touch /run/go");
    for kind in kinds {
        assert!(cluster.await_pod(kind).netns().sh("tc qdisc show dev eth0").contains(kind));
    }
}

fn an_app_that_wants_the_gates_port_gets_it_and_an_event(_: &Cluster) {
    let script = "until [ -e /dev/shm/go ]; do sleep 0.1; done; exec workload serve 0.0.0.0:9755";
    let app =
        |name| PodSpec::new(name, "workload").container("command", json!(["sh", "-c", script]));
    [app("port-control"), app("port").gate("")].iter().for_each(|pod| cluster::create(&pod.0));
    agent::await_status("port", "gate", "listening");
    let restarts = ["port-control", "port"].map(|name| {
        eventually("its start", || main_container(name)["started"] == true);
        kubectl(&format!("exec {name} -- touch /dev/shm/go"));
        let pod = Pod { name: name.to_owned(), ip: [0; 4].into() };
        eventually("the app's listener", || {
            pod.netns().sh("ss -tlpH sport 9755").contains("workload")
        });
        wait_for("its status", || {
            let status = main_container(name);
            (name != "port" || status["restartCount"] != 0).then(|| status["restartCount"].as_u64())
        })
    });
    assert!(restarts[0] == Some(0) && restarts[1] > Some(0));
    let message = cluster::event("port", "GateMisconfigured");
    assert!(
        message.contains("was refused port 9755") && message.contains("gate.port"),
        "{message}"
    );
}

fn behind_a_firewall_the_app_still_stops_cleanly(cluster: &Cluster) {
    // The control's hook is not ours, so nothing ends it.
    let hook = json!({"preStop": {"httpGet": {"path": "/other", "port": 9755}}});
    let app = |name| {
        PodSpec::new(name, "workload")
            .container(
                "command",
                json!(["sh", "-c", "trap 'sleep 4; exit 0' TERM; workload serve & wait"]),
            )
            .set(&["metadata", "finalizers"], json!(["example.com/test"]))
            .set(&["spec", "terminationGracePeriodSeconds"], 20.into())
    };
    let pods = cluster
        .start_pods([app("dropped-control").container("lifecycle", hook), app("dropped").gate("")]);
    agent::await_status("dropped", "gate", "listening");
    sh(format!(
        "nft 'table ip group {{ chain out {{ type filter hook output priority 0; ip daddr {{ {}, {} }} tcp dport 9755 drop; }}; }}'",
        pods[0].ip, pods[1].ip
    ));
    assert!(finding("dropped", "path").contains("dropped: a firewall"));
    let mut running = cluster.client.enter(|| http::connect(pods[1].address())).unwrap();
    http::send(&mut running, "/think/4").unwrap();
    pods.iter().for_each(Pod::delete);
    assert!(http::receive(&mut running).unwrap().closes);
    let codes = pods.map(|pod| {
        wait_for("its end", || {
            main_container(&pod.name)["state"]["terminated"]["exitCode"].as_u64()
        })
    });
    assert_eq!(codes, [137, 0]);
    let message = cluster::event("dropped", "GateMisconfigured");
    assert!(message.starts_with("outcome drained") && message.contains("firewall"), "{message}");
}

fn doctor_flags_a_grace_period_of_zero(cluster: &Cluster) {
    cluster.start_pods([nginx("hasty").set(&["spec", "terminationGracePeriodSeconds"], 0.into())]);
    assert!(finding("hasty", "grace period").contains("acts as a force delete"));
}

#[test]
fn the_pod_starts_and_its_hook_ends() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        kubectl("label namespace default pod-security.kubernetes.io/enforce-");
        side_by_side(&[
            &|| a_pod_that_adds_a_qdisc_starts(&cluster),
            &|| an_app_that_wants_the_gates_port_gets_it_and_an_event(&cluster),
            &|| behind_a_firewall_the_app_still_stops_cleanly(&cluster),
            &|| doctor_flags_a_grace_period_of_zero(&cluster),
        ]);
    });
}

fn hold_reset_and_shield(cluster: &Cluster) {
    let annotated =
        |name, key: &str, value| nginx(name).set(&["metadata", "annotations"], json!({key: value}));
    let mut node_ports = 30090..;
    let pods = cluster.start_pods([
        annotated("opted-out", "cni-drain/enabled", "false"),
        annotated("reset", "cni-drain/deadline", "1s"),
        nginx("held"),
        nginx("shielded"),
    ]);
    let [opted_out, reset, held, shielded] = pods.map(|pod| {
        let download =
            cluster.download_via(&pod, cluster::expose(&pod.name, node_ports.next().unwrap()));
        pod.delete();
        (pod, download)
    });
    assert_rescued(&held.0, held.1);
    await_hold(&shielded.0);
    shielded.1.chatter(b"ping".to_vec(), Duration::from_millis(30));
    assert_eq!(shielded.1.read_in_background(4 << 20).join().bytes, Received::WHOLE.bytes);
    assert_eq!(agent::drain("shielded")["flowsShielded"], 1);
    assert_eq!(agent::drain("reset")["outcome"], "deadline");
    reset.1.read().assert_cut(End::Reset);
    opted_out.0.await_gone();
    opted_out.1.read().assert_cut(End::Hung);
}

fn failures_in_a_rollout(cluster: &Cluster, pod: PodSpec, node_port: u16) -> usize {
    const LOAD: Load = Load {
        clients: 4,
        interval: Duration::from_millis(200),
        path: "/think/0.2",
        keeps_alive: true,
    };

    let app = pod.0["metadata"]["name"].as_str().unwrap().to_owned();
    let address = cluster::deploy(pod, 1, node_port);
    LOAD.during(&cluster.client, address, || cluster::roll(&app)).1.failed
}

#[test]
fn the_core_scenarios_with_kube_proxy_on_nftables() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        cluster.daemons.switch_to_nftables();
        let server = |name| PodSpec::new(name, "workload");
        side_by_side(&[
            &|| hold_reset_and_shield(&cluster),
            &|| assert!(failures_in_a_rollout(&cluster, server("sleep").sleep(3), 30080) > 0),
            &|| assert_eq!(failures_in_a_rollout(&cluster, server("gate").gate(""), 30081), 0),
        ]);

        let pods = cluster.start_pods([server("no-hook"), server("no-agent").gate("")]);
        agent::await_status("no-agent", "gate", "listening");
        let mut node_ports = 30082..;
        let services =
            pods.each_ref().map(|pod| cluster::expose(&pod.name, node_ports.next().unwrap()));
        cluster::uninstall_chart();
        let streams = services.map(|ip| {
            let mut stream =
                cluster.client.enter(|| http::connect((ip, HTTP_PORT).into())).unwrap();
            http::send(&mut stream, "/think/6").map(|()| stream).unwrap()
        });
        kubectl("delete pod no-hook no-agent --wait=false");
        assert_eq!(streams.map(|mut stream| http::receive(&mut stream).is_ok()), [false, true]);
    });
}
