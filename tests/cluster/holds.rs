//! DEL holds under a real runtime.

use std::{fs, io::Write, net::TcpListener, path::Path};

use drain_tests::{
    agent::{self, Agent, PIN_DIR},
    cluster::{self, CONF_DIR, CONFLIST, Cluster, PodSpec, Runtime, kubectl},
    filters, http, isolated, lab,
    shell::{eventually, project, sh, succeed},
    traffic::{BODY_BYTES, End, Received},
};
use serde_json::json;

use crate::{assert_rescued, await_hold, has_entry, nginx, side_by_side};

#[test]
fn nginx_stops_gracefully_in_a_slow_download_with_the_agent_on_the_host() {
    isolated(|| {
        let cluster = Cluster::start();
        // nginx is still writing when it is told to stop, and exits with some 900 kB queued.
        let serving = |name| nginx(name).send_buffer(1 << 20);
        let delete_during_download = |pod: &cluster::Pod| {
            let reader = cluster.download(pod).read_in_background(100_000);
            eventually("the download to be under way", || reader.bytes() > 100_000);
            pod.delete();
            reader
        };
        let [control] = cluster.start_pods([serving("control")]);
        delete_during_download(&control).join().assert_cut(End::Hung);

        let dirs = ["--cni-conf-dir", CONF_DIR, "--cni-bin-dir", "/opt/cni/bin"];
        succeed(agent::command(&["install", "--plugin-config", r#"{"deadline": 45}"#]).args(dirs));
        let _agent = Agent::start();
        let opted_out = nginx("opted-out")
            .set(&["metadata", "annotations"], json!({"cni-drain/enabled": "false"}));
        let [web, idle, opted_out] = cluster.start_pods([serving("web"), nginx("idle"), opted_out]);
        let (reader, cut) = (delete_during_download(&web), cluster.download(&opted_out));
        for (pod, outcome) in [(&idle, "idle"), (&opted_out, "opted-out")] {
            pod.delete();
            let drain = agent::drain(&pod.name);
            assert_eq!((&drain["outcome"], &drain["waitedMs"]), (&json!(outcome), &json!(0)));
            pod.await_gone();
        }
        cut.read().assert_cut(End::Hung);
        await_hold(&web);
        assert_eq!(reader.hurry(), Received::WHOLE);
        assert_eq!(agent::drain("web")["outcome"], "drained");
        web.await_gone();
        assert_eq!(agent::drains().len(), 3, "containerd's later DELs are not in history");
    });
}

#[test]
fn the_chart_protects_pods_that_are_older_than_the_install() {
    protects_older_pods(Runtime::Newest);
}

#[test]
fn it_protects_them_on_the_distributions_containerd_too() {
    protects_older_pods(Runtime::Distribution);
}

fn protects_older_pods(runtime: Runtime) {
    isolated(|| {
        let cluster = Cluster::start_on(runtime);
        let [by_ip, by_service, forced, annotated] =
            cluster.start_pods(["by-ip", "by-service", "forced", "annotated"].map(nginx));
        let job = PodSpec::new("job", "workload")
            .container("command", json!(["workload", "job"]))
            .set(&["spec", "restartPolicy"], "Never".into());
        cluster::create(&job.controlled_by("batch/v1", "Job", json!({})));
        let (job, service_ip, original) = (
            cluster.await_pod("job"),
            cluster::expose("by-service", 30080),
            fs::read(CONFLIST).unwrap(),
        );
        let oldest = cluster.download(&by_ip);

        cluster::install_chart(&[]);
        agent::await_status("by-ip", "flows", 1);
        assert_eq!(agent::metric(r#"flows{namespace="default",pod="by-ip"}"#), Some(1.0));
        let report = succeed(&mut cluster::exec_agent(&["doctor", "by-ip"]));
        assert!(report.lines().all(|line| line.starts_with("ok ")), "{report}");
        assert!(report.contains("runs the current chain") && report.contains("has no hook"));
        by_ip.delete();
        assert_rescued(&by_ip, oldest);
        let message = cluster::event("by-ip", "Drained");
        assert!(
            message.contains("outcome drained: waited") && message.contains("bytes queued, 0 lost"),
            "{message}"
        );

        fs::write(CONFLIST, &original).unwrap();
        eventually("the repair", || {
            has_entry() && agent::metric("config_writes_total") == Some(2.0)
        });

        side_by_side(&[
            &|| {
                let download = cluster.download_via(&by_service, service_ip);
                by_service.delete();
                assert_rescued(&by_service, download);
            },
            &|| {
                let download = cluster.download(&forced);
                kubectl("delete pod forced --force --grace-period=0");
                assert_rescued(&forced, download);
            },
            &|| assert_rescued(&job, cluster.download(&job)),
            &|| {
                let download = cluster.download(&annotated);
                kubectl("annotate pod annotated cni-drain/deadline=1s");
                annotated.delete();
                assert_eq!(agent::drain("annotated")["outcome"], "deadline");
                let waited = agent::drain("annotated")["waitedMs"].as_u64().unwrap();
                assert!((1000..45_000).contains(&waited));
                let lost = download.read().lost();
                assert!(
                    cluster::event("annotated", "DrainIncomplete")
                        .contains(&format!(" {lost} lost"))
                );
            },
        ]);
        eventually("the sandboxes to go", || agent::sandboxes().is_empty());
        assert_eq!(agent::drains().len(), 5);
    });
}

#[test]
fn a_hold_survives_an_upgrade_and_restarts_and_uninstall_leaves_a_working_node() {
    isolated(|| {
        let cluster = Cluster::start();
        let original = fs::read(CONFLIST).unwrap();
        cluster::install_chart(&[]);
        let pods = cluster
            .start_pods(["upgrade", "kubelet", "containerd", "no-api", "survivor"].map(nginx));
        let restart = |daemon| {
            cluster.daemons.kill(daemon);
            cluster.daemons.run(daemon);
        };
        let disruptions: [&dyn Fn(); 4] = [
            &|| cluster::install_chart(&["log.level=debug"]),
            &|| {
                restart("kubelet");
                agent::await_status("kubelet", "held", false);
            },
            &|| restart("containerd"),
            &|| cluster.daemons.kill("kube-apiserver"),
        ];
        for (pod, disrupt) in pods.iter().zip(disruptions) {
            let download = cluster.download(pod);
            pod.delete();
            await_hold(pod);
            disrupt();
            assert!(has_entry());
            assert_rescued(pod, download);
        }
        let log = || sh("cat /var/log/pods/kube-system_cni-drain-*/agent/*.log");
        let watches = || log().matches("watching for an uninstall").count();
        eventually("the agent to miss the API server", || log().contains("until this mends"));
        let before = watches();
        cluster.daemons.run("kube-apiserver");
        eventually("the agent's watch", || watches() > before);
        eventually("the API server", || cluster::get("pods/survivor").is_some());
        assert_eq!(agent::drains().len(), 4);

        let assert_uninstalled = || {
            eventually("the entry and the pins to go", || {
                !has_entry() && !Path::new(PIN_DIR).exists()
            });
            assert_eq!(fs::read(CONFLIST).unwrap(), original);
            assert!(Path::new("/opt/cni/bin/cni-drain").exists());
        };
        succeed(cluster::tool("helm").args(["uninstall", "cni-drain", "--namespace=kube-system"]));
        assert_uninstalled();
        let [newcomer] = cluster.start_pods([nginx("newcomer")]);
        for pod in [&newcomer, &pods[4]] {
            pod.delete();
            pod.await_gone();
        }

        let manifest = project("deploy").join("cni-drain.yaml");
        kubectl(&format!("apply --filename {}", manifest.display()));
        cluster::await_agent();
        assert!(has_entry());
        kubectl(&format!("delete --filename {}", manifest.display()));
        assert_uninstalled();
    });
}

#[test]
fn the_shield_covers_a_request_that_is_pipelined_after_nginx_has_exited() {
    isolated(|| {
        let cluster = Cluster::start();
        for (value, is_enabled, shield) in [
            ("plugin.shield=false", true, false),
            ("plugin.mode=observe", true, false),
            ("plugin.shield=true", false, false),
            ("plugin.shield=true", true, true),
        ] {
            cluster::install_chart(&[value]);
            // The sidecar keeps DEL away until the test lets it go.
            let waiting = json!(["sh", "-c", "until [ -e /dev/shm/go ]; do sleep 0.1; done"]);
            let spec = nginx("web")
                .sidecar(waiting)
                .set(&["spec", "terminationGracePeriodSeconds"], 120.into());
            let annotations = json!({"cni-drain/enabled": is_enabled.to_string()});
            let [pod] = cluster.start_pods([spec.set(&["metadata", "annotations"], annotations)]);
            let mut download = cluster.download(&pod);
            agent::await_status("web", "shielded", false);

            let netns = pod.netns();
            pod.delete();
            eventually("nginx to exit", || {
                sh("cat /proc/[0-9]*/comm 2>/dev/null || true").lines().all(|name| name != "nginx")
            });
            // The program counts refusals for any pod that has not opted out, armed or not.
            eventually("the shield's program", || {
                filters::shield(&netns).len() == usize::from(is_enabled)
            });
            agent::await_status("web", "shielded", shield);
            http::send(&mut download.stream, "/").unwrap();
            assert_eq!(agent::sandbox("web").unwrap()["held"], false);
            sh("for shm in /run/containerd/*/sandboxes/*/shm; do touch $shm/go; done");

            if shield {
                await_hold(&pod);
            }
            let received = download.read();
            pod.await_gone();
            let drain = agent::drain("web");
            assert_eq!(
                (received.bytes == BODY_BYTES, &drain["flowsShielded"]),
                (shield, &json!(u8::from(shield))),
                "{drain}"
            );
        }

        cluster::apply_chart(&["nodeSelector.pool=other"]);
        eventually("a node that is no longer selected to be cleaned", || {
            !has_entry() && !Path::new(PIN_DIR).exists()
        });
    });
}

#[test]
fn events_say_what_held_and_who_got_no_reset() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["plugin.deadline=3s"]);
        let [tunnelled, walled] = cluster.start_pods(["tunnelled", "walled"].map(nginx));
        let _download = cluster.download(&walled);
        walled.netns().sh("nft 'table inet wall { chain output { type filter hook output priority 0; tcp flags rst drop; }; }'");
        walled.delete();

        // A process outside the containers, with a socket inside the pod.
        let far_end = cluster.client.enter(|| TcpListener::bind("192.0.2.2:0")).unwrap();
        let mut tunnel = lab::dial(&tunnelled.netns(), far_end.local_addr().unwrap());
        tunnelled.delete();
        eventually("the tunnel's reset", || tunnel.write(b".").is_err());
        let message = cluster::event("tunnelled", "DrainIncomplete");
        assert!(
            message.contains("outcome deadline")
                && message.contains("192.0.2.2")
                && message.contains("idleAfter"),
            "{message}"
        );
        assert!(cluster::event("walled", "DrainIncomplete").contains("1 connections got no reset"));
    });
}
