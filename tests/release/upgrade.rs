//! From a released chart to this one and back, on a real node.

use std::{fs, path::Path};

use drain_tests::{
    agent,
    cluster::{self, CONFLIST, Cluster, PodSpec},
    isolated,
    shell::{eventually, printed, product, project, succeed},
    traffic::Received,
};
use nix::unistd::Pid;

use crate::{assert_whole, json_from, release};

#[test]
fn helm_upgrade_with_reused_values_and_rollback_during_holds() {
    isolated(|| {
        let cluster = Cluster::start();
        cluster.daemons.import(&release::path("image.tar"));
        let install = [
            "install",
            "cni-drain",
            "--namespace=kube-system",
            "--set=image.tag=released,plugin.deadline=50s",
        ];
        succeed(cluster::tool("helm").args(install).arg(release::path("deploy/chart")));
        cluster::await_agent();
        let gated = |name| PodSpec::new(name, "workload").gate("");
        let [past, later, last, held, held_again] = cluster.start_pods([
            gated("past"),
            gated("later"),
            gated("last"),
            PodSpec::new("held", "nginx-graceful"),
            PodSpec::new("held-again", "nginx-graceful"),
        ]);
        agent::await_status("past", "gate", "listening");
        past.delete();
        past.await_gone();
        let (history, conflist) =
            (json_from(&mut release::command(&["history"])), fs::read(CONFLIST).unwrap());
        assert_eq!(history["gates"][0]["outcome"], "drained");

        let findings = printed(&release::command(&["doctor"]).output().unwrap());
        let had_filters = !findings.contains("the kernel refused the gate's filters");

        let report = cluster::plugin("report").output().unwrap();
        assert!(report.status.success() && printed(&report).contains("pod/past"), "{report:?}");

        let download = cluster.download(&held);
        held.delete();
        agent::await_status("held", "held", true);
        let old = agent::pid();
        let tag = format!("--set-string=image.tag={}", env!("CARGO_PKG_VERSION"));
        succeed(
            cluster::tool("helm")
                .args(["upgrade", "cni-drain", "--namespace=kube-system", "--reuse-values", &tag])
                .arg(project("deploy").join("chart")),
        );
        await_agent_other_than(old);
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
        // A pod that got its filters only with the upgrade may have clients that nobody saw.
        assert_eq!(agent::gate("later")["outcome"], if had_filters { "drained" } else { "slept" });
        later.await_gone();

        let download = cluster.download(&held_again);
        held_again.delete();
        agent::await_status("held-again", "held", true);
        let (new, history) = (agent::pid(), json_from(&mut agent::command(&["history"])));
        succeed(cluster::tool("helm").args([
            "rollback",
            "cni-drain",
            "1",
            "--namespace=kube-system",
        ]));
        await_agent_other_than(new);
        assert_whole(&json_from(&mut release::command(&["history"])), &history);
        assert_eq!(download.read(), Received::WHOLE);
        assert_eq!(agent::drain("held-again")["outcome"], "drained");

        cluster::await_agent();
        assert_eq!(fs::read(CONFLIST).unwrap(), conflist);
        assert!(
            fs::read("/opt/cni/bin/cni-drain").unwrap()
                == fs::read(release::path("bin/cni-drain")).unwrap()
        );
        agent::await_status("last", "gate", "listening");
        last.delete();
        assert_eq!(agent::gate("last")["outcome"], "drained");
    });
}

/// It is not ready before the hold ends, as its binary waits.
fn await_agent_other_than(old: Pid) {
    eventually("the old agent to go", || !Path::new(&format!("/proc/{old}")).exists());
    eventually("the next agent", || agent::get("/healthz").is_some());
}
