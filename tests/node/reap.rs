//! Sandboxes that get no DEL are forgotten, and no others.

use drain_tests::{
    agent::{self, RUN_DIR},
    lab::Family,
    shell::{eventually, sh},
    traffic::Received,
};
use serde_json::{Value, json};

use crate::{count::map_entries, on_node, reset::watch_netns, with_agent};

fn records() -> String {
    sh(format!("ls {RUN_DIR}/sandboxes"))
}

#[test]
fn a_sandbox_whose_netns_went_with_no_del_is_forgotten() {
    with_agent(|lab, running| {
        let descriptors = running.descriptors();
        let [ready, gone, replaced, held] =
            ["ready", "gone", "replaced", "held"].map(|name| lab.pod(name));
        let (download, mut del) = (held.download(Family::V4), held.call("DEL").spawn());
        agent::await_status("held", "held", true);
        held.netns.remove();

        let id = watch_netns(&gone.netns);
        gone.netns.remove();
        eventually("the netns to be freed", || !sh("ip netns list-id").contains(&id));
        replaced.netns.remove();
        drain_tests::netns::Netns::create("replaced");

        eventually("the reaper", || agent::metric("reaped_total") == Some(2.0));
        assert_eq!(agent::drain("gone")["outcome"], "unknown");
        assert!(agent::drain("gone")["bytesLost"].is_null());
        assert_eq!(records(), "id-held@eth0.json\nid-ready@eth0.json\n");
        assert_eq!(map_entries("drain_counts"), 2);
        assert_eq!(agent::metric(r#"flows{namespace="default",pod="gone"}"#), None);

        assert_eq!(download.read(), Received::WHOLE);
        assert!(del.wait().unwrap().success());
        assert_eq!(agent::drain("held")["outcome"], "drained");
        ready.del().finish();
        eventually("the descriptors to close", || running.descriptors() <= descriptors);
    });
}

#[test]
fn one_that_went_while_the_agent_was_away_is_forgotten_too() {
    on_node(|lab| {
        let first = agent::Agent::start();
        let pod = lab.pod("web");
        drop(first);
        pod.del_stock();
        let _second = agent::Agent::start();
        assert_eq!(agent::drain("web")["outcome"], "unknown");
        assert_eq!((records(), map_entries("drain_counts")), (String::new(), 0));
    });
}

#[test]
fn gc_forgets_what_the_runtime_no_longer_lists() {
    with_agent(|lab, _| {
        let pods = ["a", "b"].map(|name| lab.pod(name));
        let gc = |network: &str, lists: Value| {
            let mut config = json!({"type": "cni-drain", "cniVersion": "1.1.0", "name": network});
            config.as_object_mut().unwrap().extend(lists.as_object().unwrap().clone());
            drain_tests::cni::Call::new("GC", &config).result();
            records().lines().count()
        };
        assert_eq!(gc("lab", json!({})), 2);
        assert_eq!(gc("lab", json!({"cni.dev/valid-attachments": "garbled"})), 2);
        assert_eq!(gc("another-network", json!({"cni.dev/valid-attachments": []})), 2);
        let only_a = json!([{"containerID": pods[0].id(), "ifname": "eth0"}]);
        assert_eq!(
            gc("lab", json!({"cni.dev/valid-attachments": only_a, "cni.dev/attachments": only_a})),
            1
        );
        assert_eq!(agent::drain("b")["outcome"], "unknown");
        assert_eq!(gc("lab", json!({"cni.dev/attachments": null})), 0);
        eventually("the agent to forget", || agent::sandboxes().is_empty());
    });
}
