//! Whatever is wrong with an install, the node goes on starting and stopping pods.

use std::{fs, os::unix::fs::MetadataExt, path::Path, thread::sleep, time::Duration};

use drain_api::time::Uptime;
use drain_tests::{
    agent::{self, PIN_DIR, RUN_DIR},
    cluster::{self, CONF_DIR, CONFLIST, Cluster, Runtime, kubectl},
    isolated,
    shell::{eventually, fail, project, sh, succeed, wait_for},
    traffic::{End, Received},
};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::{assert_rescued, await_hold, has_entry, nginx};

const AGENTS: &str = "app.kubernetes.io/component=agent";

fn agent_pod() -> Value {
    cluster::own_pods("agent").remove(0)
}

fn assert_pods_come_and_go(cluster: &Cluster) {
    let [pod] = cluster.start_pods([nginx("passing")]);
    pod.delete();
    pod.await_gone();
}

fn has_network(pod: &str) -> bool {
    sh(format!("cat {RUN_DIR}/sandboxes/* || true")).contains(&format!(r#""pod":"{pod}""#))
}

#[test]
fn a_wrong_bin_dir_leaves_a_working_node_and_an_unready_agent_with_the_remedy() {
    isolated(|| {
        let cluster = Cluster::start();
        let original = fs::read(CONFLIST).unwrap();
        let assert_refused = || {
            let remedy = wait_for("the remedy", || {
                agent::get("/readyz")
                    .filter(|page| page.body.contains(r#""ptp" is not in /opt/other"#))
            });
            assert_eq!(remedy.status, 503);
            assert!(remedy.body.contains("cni.binDir") && remedy.body.contains("/usr/lib/cni"));
            assert_eq!(fs::read(CONFLIST).unwrap(), original);
            assert_pods_come_and_go(&cluster);
            assert!(!cluster::is_ready(&agent_pod()));
            assert!(fail(&mut cluster::exec_agent(&["doctor"])).contains("FAIL  chain entry"));
        };
        cluster::apply_chart(&["cni.binDir=/opt/other"]);
        assert_refused();

        // The control: without the check the entry is written, and the node starts no pod.
        cluster::apply_chart(&["cni.binDir=/opt/other", "cni.trustBinDir=true"]);
        eventually("the entry", has_entry);
        eventually("the node to lose its network", || {
            !cluster::is_ready(&cluster::get(&format!("/nodes/{}", cluster::NODE)).unwrap()) || {
                if cluster::get("pods/stuck").is_none() {
                    cluster::create(&nginx("stuck").0);
                }
                kubectl("get events").contains(r#"failed to find plugin "cni-drain""#)
            }
        });

        cluster::apply_chart(&["cni.binDir=/opt/other"]);
        assert_refused();
    });
}

#[test]
fn a_host_with_no_bpffs_and_directories_that_root_does_not_own_is_protected() {
    isolated(|| {
        let cluster = Cluster::start();
        sh(format!(
            "umount /sys/fs/bpf; chown -R 1001:1001 /opt/cni/bin {CONF_DIR}; chmod 600 {CONFLIST}"
        ));
        cluster::install_chart(&[]);
        assert_eq!(fs::metadata(CONFLIST).unwrap().uid(), 1001);
        let report = succeed(&mut cluster::exec_agent(&["doctor"]));
        assert!(report.contains("warn  bpffs") && report.contains("ok    programs"), "{report}");
        let [pod] = cluster.start_pods([nginx("web")]);
        let download = cluster.download(&pod);
        agent::await_status("web", "flows", 1);
        pod.delete();
        assert_rescued(&pod, download);
    });
}

#[test]
fn only_an_uninstall_takes_the_entry_out() {
    isolated(|| {
        let _cluster = Cluster::start();
        let mut helm = cluster::tool("helm");
        helm.args(["install", "cni-drain", "--namespace=kube-system"]);
        let notes = succeed(helm.arg(project("deploy").join("chart")));
        let checks = notes.lines().filter_map(|line| line.trim().strip_prefix("kubectl "));
        let checks = checks.filter(|line| !line.starts_with("label "));
        assert!(checks.map(kubectl).collect::<String>().contains("ok    chain entry"), "{notes}");

        let written = || fs::metadata(CONFLIST).unwrap().modified().unwrap();
        let installed = written();
        let replace_agent = |how: &str| {
            let old = agent::pid();
            kubectl(&format!("delete pods --namespace=kube-system --selector={AGENTS} {how}"));
            eventually("the old agent to exit", || !Path::new(&format!("/proc/{old}")).exists());
            eventually("the next agent", || agent::get("/healthz").is_some());
            assert!(written() == installed && Path::new(PIN_DIR).exists(), "after {how}");
        };
        // The pod's token is refused once its object is gone. The server caches it for 10 s.
        sleep(Duration::from_secs(11));
        replace_agent("--force --grace-period=0");
        cluster::await_agent();
        kubectl("delete rolebinding cni-drain --namespace=kube-system");
        replace_agent("--wait=false");
    });
}

#[test]
fn an_uninstall_is_known_though_the_agents_rights_go_first() {
    isolated(|| {
        let _cluster = Cluster::with_chart(&[]);
        kubectl("delete rolebinding cni-drain --namespace=kube-system");
        succeed(cluster::tool("helm").args(["uninstall", "cni-drain", "--namespace=kube-system"]));
        eventually("the entry and the pins to go", || !has_entry() && !Path::new(PIN_DIR).exists());
    });
}

#[test]
fn a_slow_start_is_not_taken_for_a_dead_agent() {
    isolated(|| {
        let _cluster = Cluster::start();
        // The agent reads its history before it serves, and this file blocks until it is written.
        let slow = format!("{RUN_DIR}/history/slow.json");
        sh(format!("mkdir -p {RUN_DIR}/history; mkfifo {slow}"));
        cluster::apply_chart(&[]);
        eventually("the agent to start", || Path::new(RUN_DIR).join("agent.sock").exists());
        let started = agent::pid();
        eventually("a probe to fail", || {
            kubectl("get events --namespace=kube-system").contains("Startup probe failed")
        });
        assert!(!kubectl("get events --namespace=kube-system").contains("Liveness probe failed"));
        fs::write(slow, "").unwrap();
        cluster::await_agent();
        assert_eq!(agent::pid(), started);
    });
}

#[test]
fn a_config_write_during_a_hold_on_the_newest_containerd() {
    write_during_a_hold(Runtime::Newest);
}

#[test]
fn a_config_write_during_a_hold_on_the_distributions_containerd() {
    write_during_a_hold(Runtime::Distribution);
}

fn write_during_a_hold(runtime: Runtime) {
    isolated(|| {
        let cluster = Cluster::start_on(runtime);
        cluster::install_chart(&[]);
        let version = cluster::runtime_version();
        println!("on {version}");
        eventually("the runtime to be known", || {
            succeed(&mut cluster::exec_agent(&["doctor"])).contains(&version)
        });
        let [first, second] = cluster.start_pods(["first", "second"].map(nginx));
        let hold = |pod: &cluster::Pod| {
            let download = cluster.download(pod);
            pod.delete();
            await_hold(pod);
            download
        };
        let write_and_start = |newcomer| {
            let written = Uptime::now();
            fs::write(Path::new(CONF_DIR).join("kubeconfig"), newcomer).unwrap();
            cluster::create(&nginx(newcomer).0);
            written
        };
        // Longer than the guard lets a hold run.
        let outlast_the_guard =
            |written: Uptime| sleep((written + Duration::from_secs(7)).remaining());

        let download = hold(&first);
        let written = write_and_start("newcomer");
        eventually("the new pod's ADD", || has_network("newcomer"));
        if version.starts_with("containerd://1.") {
            outlast_the_guard(written);
            return assert_rescued(&first, download);
        }
        // The ADD waited for this hold and for nothing else, as the control below shows.
        let drain = agent::drain("first");
        assert_eq!(drain["reason"], "the CNI config directory changed");
        let ended: Uptime = serde_json::from_value(drain["ended"].clone()).unwrap();
        assert!(ended.since(written) <= Duration::from_secs(5), "{drain}");
        download.read().assert_cut(End::Reset);

        let download = hold(&second);
        agent::signal(Signal::SIGSTOP);
        outlast_the_guard(write_and_start("unguarded"));
        assert!(!has_network("unguarded"), "this containerd has no stall");
        assert_eq!(download.read(), Received::WHOLE);
        eventually("the stalled ADD", || has_network("unguarded"));
    });
}
