//! A netns that the agent cannot see is not a netns that has gone.

use std::path::Path;

use drain_tests::{
    agent::{self, Agent, RUN_DIR},
    lab::{Family, Pod},
    shell::{eventually, printed, sh, succeed},
    traffic::Received,
};
use serde_json::Value;

use crate::on_node;

/// An agent in a mount namespace of its own, as in a pod.
fn agent_after(script: &str) -> Agent {
    let script = format!("{script}; exec \"$@\"");
    Agent::spawn(&mut agent::through(&["unshare", "--mount", "sh", "-ec", &script, "sh"], &["run"]))
}

fn assert_unreachable(pod: &Pod, remedy: &str) {
    eventually("the cause", || {
        agent::sandbox(&pod.name).unwrap()["unreachable"]
            .as_str()
            .is_some_and(|why| why.contains(remedy))
    });
    assert!(
        succeed(&mut agent::command(&["status"])).contains(&format!("{} is unreachable", pod.name))
    );
    assert!(printed(&agent::command(&["doctor"]).output().unwrap()).contains("FAIL  agent"));
    assert!(Path::new(RUN_DIR).join(format!("sandboxes/{}@eth0.json", pod.id())).exists());
    assert!(agent::drains().is_empty());
    assert_eq!(agent::metric("sandboxes_unreachable"), Some(1.0));
}

#[test]
fn with_no_mount_propagation_a_pod_keeps_its_record_and_its_del_is_recorded() {
    on_node(|lab| {
        let first = agent_after("true");
        let pod = lab.pod("web");
        assert_unreachable(&pod, "as shared");
        drop(first);
        let _second = agent_after("umount /run/netns/web");
        assert_unreachable(&pod, "as shared");
        assert_eq!(pod.del().finish().outcome(), "idle");
        assert_eq!(agent::drain("web")["outcome"], "idle");
        assert_eq!((agent::drains().len(), agent::metric("reaped_total")), (1, Some(0.0)));
    });
}

#[test]
fn with_a_wrong_directory_it_is_not_called_shielded_until_that_is_mended() {
    on_node(|lab| {
        let pod = lab.pod("web");
        let _agent = agent_after("mount -t tmpfs tmpfs /run/netns");
        assert_unreachable(&pod, "cni.netnsDir");
        let (download, del) = (pod.download(Family::V4), pod.del());
        eventually("the attach to fail", || {
            agent::sandbox("web").unwrap()["shieldProblem"].is_string()
        });
        assert_eq!(agent::sandbox("web").unwrap()["shielded"], false);

        sh(format!("nsenter --mount --target {} umount /run/netns", agent::pid()));
        agent::await_status("web", "shielded", true);
        agent::await_status("web", "unreachable", Value::Null);
        assert_eq!(download.read(), Received::WHOLE);
        assert_eq!(del.finish().outcome(), "drained");
    });
}
