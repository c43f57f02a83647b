//! Beside the node's other owners, and on a node that is short of memory or CPU.

use std::{fs, path::Path, thread::sleep, time::Duration};

use drain_api::time::Uptime;
use drain_tests::{
    agent,
    cilium::Cilium,
    cluster::{self, CONF_DIR, CONFLIST, Cluster, PodSpec, Runtime, kubectl},
    crowd::Crowd,
    isolated, nri,
    shell::{eventually, fail, project, succeed},
    traffic::{End, Received},
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{assert_rescued, await_hold, nginx};

fn start_cilium() -> Cilium {
    Cilium::start(CONFLIST, &fs::read_to_string(CONFLIST).unwrap())
}

fn helm_install_and_wait(timeout: &str) -> std::process::Command {
    let mut helm = cluster::tool("helm");
    helm.args(["install", "cni-drain", "--namespace=kube-system", "--set=plugin.deadline=45s"]);
    helm.args(["--wait", "--timeout", timeout]).arg(project("deploy").join("chart"));
    helm
}

/// These tests need containerd 2.1.
fn is_newest() -> bool {
    !cluster::runtime_version().starts_with("containerd://1.")
}

#[test]
fn under_an_exclusive_cilium_pods_are_held_until_the_uninstall() {
    isolated(|| {
        let cluster = Cluster::start();
        if !is_newest() {
            return println!("this containerd reads no drop-in");
        }
        let cilium = start_cilium();
        let [older, control] = cluster.start_pods(["older", "control"].map(nginx));
        succeed(&mut helm_install_and_wait("60s"));
        assert!(succeed(&mut cluster::exec_agent(&["doctor"])).contains("lab/99-cni-drain.conf"));
        drop(cilium);
        let _cilium = start_cilium();
        let [newer] = cluster.start_pods([nginx("newer")]);
        assert_eq!(agent::sandbox("newer").unwrap()["adopted"], false);
        for pod in [older, newer] {
            let download = cluster.download(&pod);
            pod.delete();
            assert_rescued(&pod, download);
        }

        cluster::uninstall_chart();
        assert!(!Path::new(CONF_DIR).join("lab").exists());
        let download = cluster.download(&control);
        control.delete();
        control.await_gone();
        download.read().assert_cut(End::Hung);
    });
}

#[test]
fn under_an_exclusive_cilium_and_an_older_containerd_the_install_fails() {
    isolated(|| {
        let cluster = Cluster::start_on(Runtime::Distribution);
        let _cilium = start_cilium();
        fail(&mut helm_install_and_wait("20s"));
        let report = fail(&mut cluster::plugin("doctor"));
        assert!(report.contains("takes our entry out again"), "{report}");
        let [pod] = cluster.start_pods([nginx("passing")]);
        pod.delete();
        pod.await_gone();
    });
}

#[test]
fn an_nri_plugin_that_connects_during_a_hold_waits_5_s_at_most() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        if !is_newest() {
            return println!("this containerd has no NRI");
        }
        let [first, second] = cluster.start_pods(["first", "second"].map(nginx));
        let elsewhere = second.netns();
        let download = cluster.download(&first);
        first.delete();
        await_hold(&first);
        let connected = Uptime::now();
        elsewhere.enter(nri::Plugin::register).await_synchronize();
        let drain = agent::drain("first");
        assert_eq!(drain["reason"], "an NRI plugin connected to the runtime");
        let ended: Uptime = serde_json::from_value(drain["ended"].clone()).unwrap();
        assert!(ended.since(connected) <= Duration::from_secs(5), "{drain}");
        download.read().assert_cut(End::Reset);

        // The control: with the agent frozen, no container starts until the hold ends.
        let download = cluster.download(&second);
        second.delete();
        await_hold(&second);
        agent::signal(Signal::SIGSTOP);
        let plugin = nri::Plugin::register();
        cluster::create(&nginx("newcomer").0);
        sleep(Duration::from_secs(8));
        assert_eq!(cluster::get("pods/newcomer").unwrap()["status"]["phase"], "Pending");
        assert_eq!(download.read(), Received::WHOLE);
        plugin.await_synchronize();
        cluster.await_pod("newcomer");
    });
}

fn restarts_of(pod: &serde_json::Value) -> u64 {
    pod["status"]["containerStatuses"][0]["restartCount"].as_u64().unwrap_or(0)
}

#[test]
fn with_a_limit_of_64_mib_the_agent_lives_and_starts_again_beside_50_000_connections() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["resources.limits.memory=64Mi,resources.limits.cpu=2"]);
        let [pod] = cluster.start_pods([PodSpec::new("web", "workload").gate("")]);
        agent::await_status("web", "gate", "listening");
        let _crowd = Crowd::of_http2(&pod.netns(), &cluster.client, pod.ip.into(), 50_000);
        agent::await_fault("memory");
        assert_eq!(restarts_of(&cluster::own_pods("agent")[0]), 0);

        // The pod's cgroup keeps the charge of a container that has gone.
        agent::signal(Signal::SIGKILL);
        eventually("the restart", || restarts_of(&cluster::own_pods("agent")[0]) == 1);
        cluster::await_agent();
        agent::await_fault("memory");
        agent::await_status("web", "flows", 50_000);
        assert_eq!(restarts_of(&cluster::own_pods("agent")[0]), 1);
    });
}

#[test]
fn an_agent_that_gets_no_cpu_for_a_while_is_not_restarted() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        cluster::allow_privileged_pods();
        // The control: a pod that probes the agent as impatiently as kubelet does by default.
        let probe = json!({"httpGet": {"host": "127.0.0.1", "port": 9754, "path": "/healthz"}, "timeoutSeconds": 5});
        let control = PodSpec::new("control", "pause").set(&["spec", "hostNetwork"], true.into());
        let control = control.set(&["spec", "securityContext"], json!({}));
        cluster::create(&control.container("livenessProbe", probe).0);
        cluster.await_pod("control");
        let before = agent::pid();
        agent::signal(Signal::SIGSTOP);
        eventually("the control's restart", || kubectl("get events").contains("will be restarted"));
        agent::signal(Signal::SIGCONT);
        cluster::await_agent();
        assert!(!kubectl("get events --namespace=kube-system").contains("will be restarted"));
        assert_eq!(agent::pid(), before);
    });
}
