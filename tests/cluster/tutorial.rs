//! The tutorial, with its commands as they are typed.

use std::{collections::BTreeSet, fs, os::unix::fs::symlink, time::Duration};

use drain_tests::{
    cluster::{self, Cluster, NODE_IP, PodSpec, kubectl},
    isolated,
    load::Load,
    shell::{eventually, printed, project, sh},
};
use serde_json::json;

use crate::shop::{asks_for_a_longer_silence, paste};

const WORK_DIR: &str = "/run/checkout";

const LOAD: Load =
    Load { clients: 8, interval: Duration::from_millis(100), path: "/", keeps_alive: false };

/// Each command of the page's `console` blocks, and what the page shows under it.
fn steps(page: &str) -> Vec<(String, String)> {
    let blocks = page.split("```console\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let step = |text: &str| {
        let is_command = |&(number, line): &(usize, &str)| number == 0 || line.starts_with("    ");
        let command =
            Vec::from_iter(text.lines().enumerate().take_while(is_command).map(|(_, line)| line));
        (command.join("\n"), Vec::from_iter(text.lines().skip(command.len())).join("\n"))
    };
    blocks.flat_map(|block| block.strip_prefix("$ ").unwrap().split("\n$ ")).map(step).collect()
}

/// Without the words that differ from run to run.
fn gist(text: &str) -> String {
    let is_fixed = |word: &&str| !word.contains(|c: char| c.is_ascii_digit() || "█\\".contains(c));
    text.split_whitespace().filter(is_fixed).collect()
}

#[test]
fn its_commands_work_as_typed() {
    isolated(|| {
        let [page, readme] = ["docs/tutorial.md", "README.md"]
            .map(|file| fs::read_to_string(project(file)).unwrap());
        let install = readme.split("```sh\n").nth(1).unwrap().split_once("```").unwrap().0;
        assert!(install.lines().all(|line| page.contains(&format!("$ {line}\n"))), "{install}");

        let cluster = Cluster::start();
        fs::create_dir(WORK_DIR).unwrap();
        symlink(project("deploy"), format!("{WORK_DIR}/deploy")).unwrap();
        let values = page.split_once("# values.yaml\n").unwrap().1.split_once("```").unwrap().0;
        fs::write(format!("{WORK_DIR}/values.yaml"), values).unwrap();
        start_the_shop();

        let steps = steps(&page);
        let first_check =
            steps.iter().position(|(command, _)| command.contains("--check")).unwrap();
        let last_rollout =
            steps.iter().rposition(|(command, _)| command.contains("rollout restart")).unwrap();
        let (before, between, after) =
            (&steps[..=first_check], &steps[first_check + 1..last_rollout], &steps[last_rollout..]);
        let type_all = |steps: &[(String, String)]| {
            Vec::from_iter(steps.iter().map(|(command, _)| type_in(command)))
        };

        let (first, _) = LOAD.during(&cluster.client, (NODE_IP, 30080).into(), || type_all(before));
        let check = &first[first_check];
        let (pasted, _) =
            between.iter().find(|(command, _)| command.starts_with("kubectl patch")).unwrap();
        // A connection that was dropped before it had shown its protocol may not be one for the gate.
        let asks_to_follow = check.text.contains("cni-drain/follow=true");
        assert!(check.code != 0 && (gist(&check.text).contains(&gist(pasted)) || asks_to_follow));

        // These pods get no traffic yet. Clients that hang on the old ones would look to them like a pause.
        let second = type_all(between);
        await_routes();
        // A new connection that has the port of one which hung would follow that to the old pod.
        sh("conntrack --delete --proto tcp --dport 30080 || true");
        let (last, tally) = LOAD.during(&cluster.client, (NODE_IP, 30080).into(), || {
            let last = type_all(after);
            if !asks_for_a_longer_silence(&last[1].text) {
                return last;
            }
            paste(&last[1].text);
            type_in(&after[1].0);
            type_all(after)
        });
        assert_eq!((last[1].code, tally.failed), (0, 0));
        for ((command, shown), typed) in steps.iter().zip(first.iter().chain(&second).chain(&last))
        {
            // What a pod with no gate is seen to fail is a matter of luck, and so is how its gate ends.
            let lines = if typed.code != 0 || command.contains("explain") { 1 } else { usize::MAX };
            let start = |text: &str| gist(&Vec::from_iter(text.lines().take(lines)).join("\n"));
            assert!(
                shown.is_empty() || start(shown) == start(&typed.text),
                "the page shows:\n{shown}"
            );
        }
    });
}

struct Typed {
    code: i32,
    text: String,
}

/// Only a check may fail.
fn type_in(command: &str) -> Typed {
    let mut shell = cluster::tool("bash");
    shell
        .args(["-o", "pipefail", "-c", command])
        .env("CHART", "deploy/chart")
        .current_dir(WORK_DIR);
    let output = shell.output().unwrap();
    let text = printed(&output);
    println!("$ {command}\n{text}");
    assert!(output.status.success() || command.contains("--check"));
    Typed { code: output.status.code().unwrap(), text }
}

/// What the tutorial's reader has already.
fn start_the_shop() {
    kubectl("create namespace shop");
    let strategy = json!({"rollingUpdate": {"maxUnavailable": 0}});
    let spec = json!({"replicas": 2, "strategy": strategy});
    let mut web = PodSpec::new("web", "workload").readiness_probe().controlled_by(
        "apps/v1",
        "Deployment",
        spec,
    );
    web["metadata"]["namespace"] = "shop".into();
    cluster::create(&web);
    kubectl("create service nodeport web --namespace=shop --tcp=8080 --node-port=30080");
    kubectl("rollout status --namespace=shop deployment/web --timeout=60s");
    await_routes();
}

/// A pod that had no gate can be gone before kube-proxy has taken its rule out.
fn await_routes() {
    eventually("kube-proxy", || {
        let pods = kubectl("get pods --namespace=shop --output=jsonpath={..status.podIP}");
        let rules = sh("iptables-save -t nat");
        let targets = rules.split("shop/web:8080 -> ").skip(1).flat_map(|it| it.split(':').next());
        BTreeSet::from_iter(targets) == pods.split_whitespace().collect()
    });
}
