//! From the released chart to this one, on a real node.

use std::fs;

use drain_tests::{
    agent,
    cluster::{self, CONFLIST, Cluster, PodSpec},
    isolated,
    shell::{eventually, product, project, succeed},
    traffic::Received,
};

use crate::{assert_whole, json_from, released, released_command};

#[test]
fn helm_upgrade_with_reused_values_during_a_hold() {
    isolated(|| {
        let cluster = Cluster::start();
        cluster.daemons.import(&released("image.tar"));
        let install = [
            "install",
            "cni-drain",
            "--namespace=kube-system",
            "--set=image.tag=released,plugin.deadline=50s",
        ];
        succeed(cluster::tool("helm").args(install).arg(released("deploy/chart")));
        cluster::await_agent();
        let gated = |name| PodSpec::new(name, "workload").gate("");
        let [past, later, held] = cluster.start_pods([
            gated("past"),
            gated("later"),
            PodSpec::new("held", "nginx-graceful"),
        ]);
        agent::await_status("past", "gate", "listening");
        past.delete();
        past.await_gone();
        let (history, conflist) =
            (json_from(&mut released_command(&["history"])), fs::read(CONFLIST).unwrap());
        assert_eq!(history["gates"][0]["outcome"], "drained");

        let report = drain_tests::shell::fail(&mut cluster::plugin("report"));
        assert!(report.contains("node node1 is left out: its agent is older"), "{report}");

        let download = cluster.download(&held);
        held.delete();
        agent::await_status("held", "held", true);
        let tag = format!("--set-string=image.tag={}", env!("CARGO_PKG_VERSION"));
        succeed(
            cluster::tool("helm")
                .args(["upgrade", "cni-drain", "--namespace=kube-system", "--reuse-values", &tag])
                .arg(project("deploy").join("chart")),
        );
        // Only the new agent has this metric. It is not ready before the hold ends, as its binary waits.
        eventually("the new agent", || agent::metric("sandboxes_unreachable").is_some());
        agent::await_status("held", "held", true);
        assert_whole(&history, &json_from(&mut agent::command(&["history"])));
        assert_eq!(download.read(), Received::WHOLE);
        assert_eq!(agent::drain("held")["outcome"], "drained");

        cluster::await_agent();
        assert_eq!(fs::read(CONFLIST).unwrap(), conflist);
        assert!(
            fs::read("/opt/cni/bin/cni-drain").unwrap() == fs::read(product("cni-drain")).unwrap()
        );
        agent::await_status("later", "gate", "listening");
        later.delete();
        assert_eq!(agent::gate("later")["outcome"], "drained");
    });
}
