//! Pods that keep their own hooks under the label. The control has the same hook, and the label `off`.

use std::{thread, time::Duration};

use drain_tests::{
    agent,
    cluster::{self, Cluster, HTTP_PORT, PodSpec, kubectl},
    filters, http, isolated, lab,
    load::Load,
    shell::succeed,
};
use serde_json::json;

use crate::{
    finding,
    injection::{doctor, exec, web, with_pre_stop},
};

/// Each client always has a request running.
const LOAD: Load =
    Load { clients: 3, interval: Duration::ZERO, path: "/think/0.5", keeps_alive: true };

fn hooked_pods() -> [PodSpec; 4] {
    [
        web("sleep").sleep(8),
        with_pre_stop(web("script"), exec(&["sh", "-c", "sleep 8; true"])),
        with_pre_stop(web("get"), json!({"httpGet": {"path": "/think/8", "port": HTTP_PORT}})),
        web("differ")
            .sleep(8)
            .sidecar(json!(["workload", "pause"]))
            .container("ports", json!([]))
            .sleep(9),
    ]
}

#[test]
fn with_no_policy_the_namespaces_label_moves_the_clients_of_pods_that_were_already_running() {
    isolated(|| {
        let cluster = &Cluster::start();
        cluster.daemons.restart_api_server("");
        assert!(!kubectl("api-resources").contains("MutatingAdmissionPolicy"));
        cluster::install_chart(&[]);
        let pods = hooked_pods().into_iter().flat_map(|pod| {
            let control = pod.clone().named(&format!("{}-control", pod.name()));
            [(pod, true), (control.labelled("off"), false)]
        });
        let apps = thread::scope(|scope| {
            let deploy = |((pod, is_labelled), port): ((PodSpec, _), _)| {
                scope.spawn(move || {
                    (pod.name().to_owned(), cluster::deploy(pod, 1, port), is_labelled)
                })
            };
            let deployments = Vec::from_iter(pods.zip(30080..).map(deploy));
            Vec::from_iter(deployments.into_iter().map(|thread| thread.join().unwrap()))
        });
        let sleeper = cluster.await_pod("sleep");
        let mut older = lab::dial(&cluster.client, sleeper.address());
        http::exchange(&mut older, "/").unwrap();

        kubectl("label namespace default cni-drain/gate=enabled");
        for (app, ..) in apps.iter().filter(|(.., is_labelled)| *is_labelled) {
            let pod = cluster.await_pod(app);
            filters::await_on(&pod.netns(), "eth0");
            assert!(doctor(&pod.name).contains("its own, and its clients are moved"));
        }
        assert!(finding(&sleeper.name, "connections").contains("of unknown kind"));

        let roll = |app: &str, address, is_labelled| {
            let old = cluster.await_pod(app).name;
            let tally = LOAD.during(&cluster.client, address, || cluster::roll(app)).1;
            println!("{app}: {tally:?}");
            assert_eq!(tally.failed == 0, is_labelled, "{app}");
            assert!(agent::drain(&old)["gate"].is_null());
            let explained = succeed(&mut cluster::plugin(&format!("explain {old}")));
            assert_eq!(explained.contains("While its own hook ran"), is_labelled, "{explained}");
        };
        thread::scope(|scope| {
            for (app, address, is_labelled) in &apps {
                scope.spawn(|| roll(app, *address, *is_labelled));
            }
        });
    });
}
