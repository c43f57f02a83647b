//! The README's way from an empty cluster to the hold and the gate, with its own commands.

use std::{fs, os::unix::fs::symlink};

use drain_tests::{
    agent,
    cluster::{self, Cluster, kubectl},
    isolated,
    shell::{eventually, project, succeed},
};

use crate::{assert_rescued, nginx};

const WORK_DIR: &str = "/run/checkout";

/// The README's text after `start`, up to `end`.
fn excerpt(start: &str, end: &str) -> String {
    let readme = fs::read_to_string(project("README.md")).unwrap();
    let Some((_, rest)) = readme.split_once(start) else { panic!("the README has no {start}") };
    rest.split_once(end).unwrap().0.to_owned()
}

/// Runs the README's line that has `start`, from there on.
#[track_caller]
fn type_in(start: &str) -> String {
    let line = format!("{start}{}", excerpt(start, "\n"));
    succeed(cluster::tool("sh").args(["-ec", &line]).current_dir(WORK_DIR))
}

fn install(values: &str) {
    fs::write(format!("{WORK_DIR}/values.yaml"), values).unwrap();
    type_in("helm upgrade");
    type_in("kubectl rollout");
    type_in("kubectl cni-drain doctor");
}

#[test]
fn its_commands_work_as_typed() {
    isolated(|| {
        let cluster = Cluster::start();
        fs::create_dir(WORK_DIR).unwrap();
        symlink(project("deploy"), format!("{WORK_DIR}/deploy")).unwrap();
        let values = excerpt("# values.yaml\n", "```");
        install(&values);

        let [observed, held] = cluster.start_pods([nginx("observed"), nginx("held")]);
        let _download = cluster.download(&observed);
        observed.delete();
        assert_eq!(agent::drain("observed")["outcome"], "observed");
        let report = type_in("kubectl cni-drain report");
        let heading = |table: &str| {
            Vec::from_iter(table.lines().next().unwrap().split_whitespace()).join(" ")
        };
        assert_eq!(heading(&report), heading(&excerpt("$ kubectl cni-drain report\n", "```")));
        assert!(report.contains("pod/observed"), "{report}");

        install(&(values.replace("mode: observe", "mode: enforce") + "gate:\n  inject: true\n"));
        let download = cluster.download(&held);
        held.delete();
        assert_rescued(&held, download);

        kubectl("create namespace shop");
        eventually("the namespace", || {
            cluster::get("/namespaces/shop/serviceaccounts/default").is_some()
        });
        let chart = project("tests/fixtures/shop-chart");
        let manifest = succeed(cluster::tool("helm").args(["template", "web"]).arg(chart));
        fs::write(format!("{WORK_DIR}/web.yaml"), manifest).unwrap();
        type_in("kubectl cni-drain inject");
        assert!(type_in("kubectl cni-drain preview").contains("deployment/web"));
        kubectl("rollout status --namespace=shop deployment/web --timeout=60s");
        kubectl("delete pods --namespace=shop --all");
        type_in("kubectl cni-drain report deployment/web");

        type_in("kubectl label");
        let bare = nginx("bare").set(&["metadata", "namespace"], "shop".into());
        eventually("the hook", || {
            let stored = cluster::dry_run(&bare.0);
            stored["spec"]["containers"][0]["lifecycle"]["preStop"]["httpGet"]["port"] == 9755
        });
    });
}
