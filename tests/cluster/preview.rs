//! `kubectl cni-drain preview`, against what the label then really does.

use std::fs;

use drain_tests::{
    cluster::{self, Cluster, PodSpec, kubectl},
    isolated,
    shell::{eventually, fail, succeed, wait_for},
};
use serde_json::{Value, json};

#[test]
fn a_viewer_sees_before_the_install_what_the_label_then_does() {
    isolated(|| {
        let _cluster = Cluster::start();
        // No node takes them, and admission is all that matters here.
        let pod =
            |name| PodSpec::new(name, "workload").set(&["spec", "schedulerName"], "nobody".into());
        let deployment = |pod: PodSpec, spec| pod.controlled_by("apps/v1", "Deployment", spec);
        let meshed =
            pod("meshed").set(&["metadata", "annotations", "linkerd.io/inject"], "enabled".into());
        let job = pod("backup").set(&["spec", "restartPolicy"], "Never".into()).controlled_by(
            "batch/v1",
            "Job",
            json!({}),
        );
        let objects = [
            deployment(pod("bare"), json!({})),
            deployment(pod("sleepy").sleep(20), json!({})),
            deployment(pod("lone"), json!({"strategy": {"type": "Recreate"}})),
            deployment(meshed, json!({})),
            deployment(
                pod("hasty").set(&["spec", "terminationGracePeriodSeconds"], 0.into()),
                json!({}),
            ),
            pod("db").controlled_by("apps/v1", "StatefulSet", json!({})),
            json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "backup"}, "spec": {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job["spec"]}}}),
            pod("solo").gate("").0,
        ];
        cluster::create(&json!({"apiVersion": "v1", "kind": "List", "items": objects}));
        kubectl("create rolebinding viewer --clusterrole=view --user=viewer");
        let preview = |words: &str| cluster::plugin(&format!("preview --as=viewer {words}"));
        eventually("the role and the pods", || {
            preview("").output().unwrap().status.success() && cluster::list("pods").len() == 7
        });
        println!("{}", succeed(&mut preview("")));
        let rows = |words: &str| {
            let mut json: Value =
                serde_json::from_str(&succeed(&mut preview(&format!("-o json {words}")))).unwrap();
            json["workloads"].take().as_array().unwrap().clone()
        };
        let (all, cautious) = (rows("--mode=replace-sleep"), rows(""));
        let of = |rows: &[Value], name: &str| {
            rows.iter().find(|row| row["workload"] == name).unwrap().clone()
        };
        assert_eq!(all.len(), 8);
        for (name, key, words) in [
            ("bare", "warnings", "[]"),
            ("sleepy", "warnings", "no work after a response"),
            ("lone", "warnings", "one replica and no surge"),
            ("meshed", "warnings", "mesh sidecar"),
            ("hasty", "warnings", "grace period is 0"),
            ("db", "leftAloneBecause", "its StatefulSet may start the next pod"),
            ("backup", "leftAloneBecause", "its Job may start"),
            ("solo", "leftAloneBecause", "has the gate already"),
        ] {
            assert!(of(&all, name)[key].to_string().contains(words), "{}", of(&all, name));
        }
        assert!(
            of(&cautious, "sleepy")["leftAloneBecause"].to_string().contains("only replace-sleep")
        );
        assert_eq!(of(&cautious, "sleepy")["movesClients"], true);
        assert!(succeed(&mut cluster::plugin("preview -A")).contains("deployment/sleepy"));
        fs::write(
            "/run/all.json",
            json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        )
        .unwrap();
        for (words, expected) in [
            ("deploy/bare", "waits about 2 s, 15 s at most"),
            ("deploy/sleepy", "keeps its hook; its clients are moved"),
            ("deploy/sleepy --mode=replace-sleep", "20 s at most"),
            ("deploy/sleepy --mode=replace-sleep", "--undo"),
            ("deploy/lone", "does not wait"),
            ("sts/db", "its StatefulSet may start"),
        ] {
            let text = succeed(&mut preview(words));
            assert!(
                text.contains(expected) && text.lines().all(|line| line.len() <= 120),
                "{text}"
            );
            assert!(!text.contains("hasty"), "{text}");
            assert_eq!(
                succeed(&mut preview(&format!("{words} -f /run/all.json --kubeconfig=/none"))),
                text
            );
        }
        assert!(fail(&mut preview("deploy/nobody")).contains("there is no deployment/nobody"));

        cluster::apply_chart(&["gate.inject=true"]);
        kubectl("label namespace default cni-drain/gate=replace-sleep");
        eventually("the policy", || {
            cluster::dry_run(&pod("probe").0)["spec"]["terminationGracePeriodSeconds"] == 45
        });
        kubectl("delete pods --all --force");
        for row in all
            .iter()
            .filter(|row| !["solo", "backup"].contains(&row["workload"].as_str().unwrap()))
        {
            let selector = format!("pods?labelSelector=app={}", row["workload"].as_str().unwrap());
            let spec = wait_for(&selector, || Some(cluster::list(&selector).pop()?["spec"].take()));
            let expected =
                if row["withLabel"].is_null() { &row["today"] } else { &row["withLabel"] };
            let path = spec["containers"][0]["lifecycle"]["preStop"]["httpGet"]["path"].as_str();
            assert_eq!(path.unwrap_or("none"), expected["hooks"][0]["preStop"], "{row}");
            assert_eq!(spec["terminationGracePeriodSeconds"], expected["graceSeconds"], "{row}");
        }
    });
}
