//! No flag, JSON field, route, metric or chart value is gone.

use std::{collections::BTreeSet, process::Command};

use drain_tests::{
    agent::{self, Agent},
    isolated,
    lab::{Family, Lab},
    shell::{project, succeed},
};
use serde_json::Value;

use crate::{json_from, release};

#[track_caller]
fn assert_none_gone(old: BTreeSet<String>, new: BTreeSet<String>, at_least: usize) {
    assert!(old.len() >= at_least, "{old:?}");
    assert_eq!(old.difference(&new).collect::<Vec<_>>(), Vec::<&String>::new());
}

#[test]
fn the_release_is_not_todays_build() {
    let version = succeed(&mut release::command(&["--version"]));
    assert_eq!(version, "drain-agent 0.3.0-released\n");
    assert!(!succeed(&mut release::command(&["--help"])).contains("apply-policy"));
}

#[test]
fn subcommands_flags_and_their_variables() {
    let words_in_help = |command: &dyn Fn(&[&str]) -> Command| {
        let help = succeed(&mut command(&["--help"]));
        let listed = help.lines().skip_while(|&line| line != "Commands:").skip(1);
        let subcommands = listed.map_while(|line| line.split_whitespace().next());
        let mut words = BTreeSet::new();
        for name in subcommands {
            let help = succeed(&mut command(&["help", name]));
            let all = help.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
            let names = all.filter(|word| word.starts_with("--") || word.starts_with("CNI_DRAIN_"));
            words.extend(names.chain([""]).map(|word| format!("{name} {word}")));
        }
        words
    };
    assert_none_gone(
        words_in_help(&|args| release::command(args)),
        words_in_help(&agent::command),
        60,
    );
}

/// Each leaf's path, and its kind.
fn fields(json: &Value, path: &str) -> BTreeSet<String> {
    match json {
        Value::Object(map) => {
            map.iter().flat_map(|(key, inner)| fields(inner, &format!("{path}.{key}"))).collect()
        }
        Value::Array(items) if !items.is_empty() => {
            items.iter().flat_map(|item| fields(item, path)).collect()
        }
        leaf => [format!("{path}: {:?}", std::mem::discriminant(leaf))].into(),
    }
}

#[test]
fn json_fields_routes_and_metrics() {
    isolated(|| {
        let lab = Lab::start();
        let shown = |running: Agent, command: &dyn Fn(&[&str]) -> Command| {
            let pod = lab.pod("web");
            let _flow = pod.connect(Family::V4);
            let mut names = fields(&json_from(&mut command(&["status"])), "status");
            names.extend(fields(&json_from(&mut command(&["flows", "web"])), "flows"));
            let page = agent::get("/metrics").unwrap().body;
            let is_stable = |line: &&str| !line.starts_with("# HELP");
            let series = page
                .lines()
                .filter(is_stable)
                .map(|line| line.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'));
            names.extend(series.map(str::to_owned));
            names.extend(
                ["/healthz", "/readyz"]
                    .map(|route| format!("{route} {}", agent::get(route).unwrap().status)),
            );
            pod.del().finish();
            agent::drain("web");
            names.extend(fields(&json_from(&mut command(&["history"]))["drains"][0], "history"));
            running.stop();
            names
        };
        assert_none_gone(
            shown(release::agent(), &|args| release::command(args)),
            shown(Agent::start(), &agent::command),
            100,
        );
    });
}

#[test]
fn chart_values() {
    let (old, new) = (release::path("deploy/chart"), project("deploy").join("chart"));
    let schema = |chart: &std::path::Path| {
        let schema = std::fs::read(chart.join("values.schema.json")).unwrap();
        let paths = fields(&serde_json::from_slice(&schema).unwrap(), "");
        let named = paths.iter().filter(|path| path.starts_with(".properties"));
        // `.properties.gate.properties.min.$ref: …` names the value `.gate.min`.
        let value = |path: &String| {
            path.split(".properties")
                .map(|part| part.split('.').take(2).collect::<Vec<_>>().join("."))
                .collect()
        };
        named.map(value).collect()
    };
    assert_none_gone(schema(&old), schema(&new), 40);

    // With every switch on, the released values still render, and each still has its effect.
    let rendered = |chart: &std::path::Path| {
        let switches = "evacuation.forceDeleteOnNoExecuteTaint=true,podMonitor.enabled=true,alerts.enabled=true";
        let mut helm = Command::new("helm");
        helm.args(["template", "cni-drain", "--set", switches, "--values"])
            .arg(old.join("values.yaml"));
        // kubelet fills these in.
        let text = succeed(helm.arg(chart))
            .replace("--state=$(OWN_NAMESPACE)/$(OWN_NAME)", "--state=default/cni-drain-evacuator")
            .replace("$(OWN_NAMESPACE)/$(OWN_NAME)", "default/cni-drain");
        let is_setting = |line: &&str| {
            ["- --", "- {name: CNI_DRAIN", "- alert:"].iter().any(|start| line.starts_with(start))
        };
        let settings = text.lines().map(str::trim).filter(is_setting);
        settings.flat_map(|line| line.split(['&', '='])).map(str::to_owned).collect()
    };
    assert_none_gone(rendered(&old), rendered(&new), 40);
}
