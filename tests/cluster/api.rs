//! What the agent makes of the API server: its refusals, its absence and its mirror pods.

use std::{fs, thread::sleep, time::Duration};

use drain_tests::{
    agent,
    cluster::{self, Cluster, NODE, STATIC_PODS, kubectl},
    isolated,
    shell::{eventually, sh},
};
use nix::sys::signal::Signal;

use crate::nginx;

#[test]
fn an_agent_that_may_not_list_pods_is_not_ready_and_backs_off_and_an_outage_changes_nothing() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        let readiness = || agent::get("/readyz").map(|page| (page.status, page.body));
        let failures = || agent::metric(r#"faults_total{fault="api"}"#).unwrap();
        kubectl("delete clusterrolebinding cni-drain");
        agent::signal(Signal::SIGKILL);
        eventually("the refusal", || {
            readiness().is_some_and(|(status, body)| status == 503 && body.contains("may not list"))
        });
        sleep(Duration::from_secs(10));
        // The pods and the namespaces are each watched.
        assert!((1.0..=10.0).contains(&failures()));
        kubectl(
            "create clusterrolebinding cni-drain --clusterrole=cni-drain --serviceaccount=kube-system:cni-drain",
        );
        cluster::await_agent();

        let before = failures();
        cluster.daemons.kill("kube-apiserver");
        eventually("the outage to show", || failures() > before);
        assert_eq!(readiness().unwrap().0, 200);
        let old = agent::pid();
        agent::signal(Signal::SIGKILL);
        eventually("an agent that starts in the outage to be ready", || {
            readiness().is_some_and(|(status, _)| status == 200) && agent::pid() != old
        });
    });
}

#[test]
fn deleting_a_mirror_pod_does_not_shield_its_static_pod() {
    isolated(|| {
        let cluster = Cluster::with_chart(&[]);
        fs::write(format!("{STATIC_PODS}/web.json"), nginx("static").0.to_string()).unwrap();
        let [control] =
            cluster.start_pods([nginx("control").sidecar(serde_json::json!(["sleep", "1000"]))]);
        let mirror = cluster.await_pod("static");
        assert_eq!(mirror.name, format!("static-{NODE}"));

        // The watch brings the two deletions in this order.
        kubectl(&format!("delete pod {} --force", mirror.name));
        control.delete();
        agent::await_status("control", "shielded", true);
        assert_eq!(agent::sandbox(&mirror.name).unwrap()["shielded"], false);
        assert!(
            !sh(format!("ls {}", agent::PIN_DIR)).contains(&format!(
                "link_{}_",
                agent::sandbox(&mirror.name).unwrap()["netnsCookie"]
            ))
        );
    });
}
