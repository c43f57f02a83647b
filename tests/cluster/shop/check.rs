//! The exit code of `report --check`, where a count alone would mislead.

use std::time::Duration;

use drain_tests::{
    cluster::{self, PodSpec, kubectl},
    isolated,
    load::Load,
    shell::sh,
};
use serde_json::json;

use super::{Shop, Stall, a_few_at_a_time, asks_for_a_longer_silence, check, paste};
use crate::side_by_side;

#[test]
fn what_could_not_be_seen_is_neither_a_pass_nor_a_failure() {
    isolated(|| {
        let shop = Shop::open(&[]);
        let go =
            |manner, client| Stall::new("go", manner, client).followed().with(|pod| pod.sleep(4));
        let busy = Stall::new("http", "exits", "short").with(|pod| pod.gate("?sleep=2")).lagging(6);
        // Each has whether its clients fail, and the doubt that the report must name.
        let mut cases = vec![
            ("plainest", Stall::new("http", "exits", "short").lagging(4), true, "not-followed"),
            ("grpc", Stall::new("grpc", "exits", "grpc"), true, "not-followed"),
            ("busy", busy, true, "still-arriving"),
            ("closes-h1", go("closes", "h1"), true, "unreadable"),
            ("closes-h2", go("closes", "h2"), true, "unreadable"),
            ("alerts", go("alerts", "h2"), true, "unreadable"),
            ("scraped", Stall::new("http", "lingers", "scraper").lagging(3), false, "refusals"),
            (
                "redialled",
                Stall::new("grpc", "lingers", "grpc").followed().lagging(3),
                false,
                "refusals",
            ),
        ];
        // A close_notify finds its client gone in only some of these.
        cases.extend(
            ["h1", "h2"]
                .repeat(3)
                .into_iter()
                .map(|client| ("graceful", go("graceful", client), false, "")),
        );
        a_few_at_a_time(
            &Vec::from_iter(cases.iter().enumerate()),
            |&(number, &(name, ref stall, fails, doubt))| {
                let deletion = shop.delete(&format!("{name}-{number}"), stall);
                println!(
                    "{} failed, and the report says:\n{}",
                    deletion.failures.len(),
                    deletion.text
                );
                assert_eq!(!deletion.failures.is_empty(), fails, "{deletion:?}");
                assert!(deletion.row["doubts"].to_string().contains(doubt), "{deletion:?}");
                assert!(
                    name != "closes-h1" || deletion.figure("connectionsCut") > 0,
                    "{deletion:?}"
                );
                assert!(!deletion.text.contains("until=quiet"), "{deletion:?}");
            },
        );
    });
}

#[test]
fn wait_judges_the_running_rollout_and_all_of_it() {
    const LOAD: Load =
        Load { clients: 4, interval: Duration::from_millis(100), path: "/", keeps_alive: false };

    isolated(|| {
        let shop = Shop::open(&["gate.inject=true"]);
        let deploy = |name, replicas, port| {
            cluster::deploy(PodSpec::new(name, "workload").labelled("enabled"), replicas, port)
        };
        // Gives the requests that failed, the exit code and the report.
        let roll = |name: &str, address| {
            cluster::await_routes(name);
            let ((code, text), tally) = LOAD.during(&shop.cluster.client, address, || {
                kubectl(&format!("rollout restart deployment/{name}"));
                check(&format!("deployment/{name} --wait"))
            });
            println!("{} failed, and the report says:\n{text}", tally.failed);
            (tally.failed, code, text)
        };
        side_by_side(&[
            &|| {
                let address = deploy("lone", 1, 30080);
                assert_eq!(check("deployment/lone --wait").0, 0);
                let strategy = json!({"type": "Recreate", "rollingUpdate": null});
                cluster::patch("deployment lone", &json!({"spec": {"strategy": strategy}}));
                let (failed, code, text) = roll("lone", address);
                assert!(
                    failed > 0
                        && code != 0
                        && text.contains("the Service lone had no ready endpoint")
                );
                paste(&text);
                // A new connection that has the port of one which hung would follow that to the old pod.
                sh("conntrack --delete --proto tcp --dport 30080 || true");
                let mut outcome = roll("lone", address);
                if asks_for_a_longer_silence(&outcome.2) {
                    paste(&outcome.2);
                    check("deployment/lone --wait");
                    outcome = roll("lone", address);
                }
                assert!(matches!(outcome, (0, 0, text) if text.contains("1 pod ended")));
                assert_ne!(check("deployment/lone").0, 0);
            },
            &|| {
                let address = deploy("partly", 3, 30081);
                let first = cluster::pods_of("partly").remove(0);
                kubectl(&format!(
                    "annotate pod {} cni-drain/deadline=0",
                    first["metadata"]["name"].as_str().unwrap()
                ));
                let (_, code, text) = roll("partly", address);
                assert!(code == 3 && text.contains("opts it out"), "{text}");
            },
            &|| {
                deploy("stuck", 1, 30082);
                let unplaceable = json!({"template": {"spec": {"schedulerName": "nobody"}}});
                cluster::patch("deployment stuck", &json!({"spec": unplaceable}));
                for (words, cause) in [
                    ("deployment/stuck --wait --timeout=2s", "did not end within 2s"),
                    ("deployment/nobody --wait", "cannot get deployment/nobody"),
                    ("job/stuck --wait", "--wait takes a Deployment"),
                ] {
                    assert!(matches!(check(words), (3, text) if text.contains(cause)), "{words}");
                }
            },
        ]);
    });
}
