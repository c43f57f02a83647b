//! The chart, with no cluster.

use std::{fs, process::Command};

use drain_tests::shell::{fail, project, succeed};

fn template(values: &[&str]) -> Command {
    let mut helm = Command::new("helm");
    helm.args(["template", "cni-drain", "--namespace=kube-system"])
        .arg(project("deploy").join("chart"));
    helm.args(values.iter().map(|value| format!("--set={value}")));
    helm
}

#[test]
fn the_manifest_is_what_the_chart_gives() {
    let manifest = fs::read_to_string(project("deploy").join("cni-drain.yaml")).unwrap();
    assert!(
        manifest.split_once('\n').unwrap().1 == succeed(&mut template(&[])),
        "run `cargo xtask manifest`"
    );
    assert!(manifest.contains(&format!("localhost/cni-drain:{}", env!("CARGO_PKG_VERSION"))));
    assert!(!manifest.contains("evacuat") && !manifest.contains("delete"));
}

#[test]
fn values_are_taken_as_people_type_them_and_mistakes_are_named() {
    let typed = [
        "plugin.mode=Observe",
        "plugin.deadline=15",
        "plugin.idleAfter=never",
        "plugin.reset=false",
        "gate.ports={80,443}",
        "gate.min=1m30s",
        "gate.until=Safe",
        "gate.keepAlive=Leave",
        "gate.sleep=20",
        "privileged=true",
        "cni.trustBinDir=true",
    ];
    let rendered = succeed(&mut template(&typed));
    for expected in [
        r#"\"deadline\":15"#,
        r#"\"reset\":false"#,
        "keepAlive=Leave&min=1m30s&ports=80,443&quiet=2s&sleep=20&until=Safe",
        "privileged: true",
        r#"TRUST_BIN_DIR, value: "true""#,
    ] {
        assert!(rendered.contains(expected), "{expected}");
    }
    for (value, named) in [
        ("plugin.deadline=soon", "deadline"),
        ("plugin.dedline=5s", "dedline"),
        ("gate.inject=true", "upgrade to Kubernetes 1.36"),
        ("gate.keepAlive=off", "keepAlive"),
        ("evacuation.after=later", "after"),
        ("cni.binDir=bin", "binDir"),
    ] {
        assert!(fail(&mut template(&[value])).contains(named), "{value}");
    }
}

#[test]
fn a_blank_value_means_its_default() {
    let values = fs::read_to_string(project("deploy").join("chart/values.yaml")).unwrap();
    let lines = Vec::from_iter(
        values.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#')),
    );
    let defaults = fs::read_to_string(project("deploy").join("chart/defaults.yaml")).unwrap();
    assert!(defaults.lines().skip(1).eq(lines.iter().copied()), "run `cargo xtask manifest`");

    let keys = |indent: usize| {
        let is_kept =
            |line: &&&str| line.len() - line.trim_start().len() <= indent && !line.contains("- ");
        let blanks = lines
            .iter()
            .filter(is_kept)
            .map(|line| format!("{}:\n", line.split(':').next().unwrap()));
        // Blank resources are none, as in every chart.
        String::from_iter(blanks.filter(|line| !["resources:", "requests:"].contains(&line.trim())))
    };
    let (plain, file) = (succeed(&mut template(&[])), tempfile::NamedTempFile::new().unwrap());
    for blanks in [keys(0), keys(2), "maxFlows: ''\ngate: {port: ' ', sleep: ''}".to_owned()] {
        fs::write(&file, &blanks).unwrap();
        assert_eq!(succeed(template(&[]).arg("--values").arg(file.path())), plain, "{blanks}");
    }
}

#[test]
fn the_policy_takes_the_newest_version_that_the_cluster_serves() {
    for (served, chosen) in [("v1alpha1", "v1alpha1"), ("v1beta1 v1", "v1")] {
        let option = |version| {
            format!("--api-versions=admissionregistration.k8s.io/{version}/MutatingAdmissionPolicy")
        };
        let rendered = succeed(template(&["gate.inject=true"]).args(served.split(' ').map(option)));
        assert!(rendered.contains(&format!(".io/{chosen}\nkind: MutatingAdmissionPolicy\n")));
    }
}

#[test]
fn the_alerts_pass_promtool_and_name_real_metrics() {
    let alerts = project("deploy").join("chart/alerts.yaml");
    succeed(Command::new("promtool").args(["check", "rules"]).arg(&alerts));
    succeed(
        Command::new("promtool")
            .args(["test", "rules"])
            .arg(project("tests").join("fixtures/alerts-test.yaml")),
    );
    let rendered = succeed(&mut template(&["alerts.enabled=true", "podMonitor.enabled=true"]));
    assert!(
        rendered.contains("alert: CniDrainAgentDown")
            && rendered.contains("kind: PodMonitor")
            && rendered.contains("--listen=0.0.0.0:9754")
    );

    let tested = fs::read_to_string(project("tests").join("fixtures/alerts-test.yaml")).unwrap();
    for alert in rendered.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tested.contains(&format!("alertname: {alert}\n")), "{alert} never fires in a test");
    }

    // Another test holds the docs to what the agent serves.
    let docs = fs::read_to_string(project("docs").join("reference/metrics.md")).unwrap();
    for rest in fs::read_to_string(alerts).unwrap().split("cni_drain_").skip(1) {
        let name: String =
            rest.chars().take_while(|&c| c.is_ascii_lowercase() || c == '_').collect();
        assert!(docs.contains(&format!("`{name}`")), "{name}");
    }
}
