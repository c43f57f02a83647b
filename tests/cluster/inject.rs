//! `kubectl cni-drain inject`, between the real tools that come before and after it.

use std::{fs, time::Duration};

use drain_tests::{
    cluster::{self, Cluster, NODE_IP, kubectl},
    isolated,
    load::Load,
    shell::{printed, project, succeed},
};
use serde_json::{Value, json};

use crate::side_by_side;

fn shell(script: &str) -> String {
    succeed(
        cluster::tool("bash")
            .args(["-euo", "pipefail", "-c", script])
            .current_dir(project("tests/fixtures")),
    )
}

#[test]
fn with_no_policy_an_injected_chart_rolls_with_no_failure() {
    const LOAD: Load = Load {
        clients: 4,
        interval: Duration::from_millis(500),
        path: "/think/0.5",
        keeps_alive: true,
    };

    isolated(|| {
        let cluster = Cluster::start();
        cluster.daemons.restart_api_server("");
        assert!(!kubectl("api-resources").contains("MutatingAdmissionPolicy"));
        cluster::install_chart(&[]);
        let failures = |app: &str, filter: &str, node_port| {
            shell(&format!("helm template {app} shop-chart | {filter} | kubectl apply -f -"));
            kubectl(&format!("rollout status deployment/{app} --timeout=60s"));
            cluster::expose(app, node_port);
            LOAD.during(&cluster.client, (NODE_IP, node_port).into(), || cluster::roll(app))
                .1
                .failed
        };
        side_by_side(&[
            &|| assert!(failures("plain", "cat", 30080) > 0),
            &|| assert_eq!(failures("kept", "kubectl cni-drain inject -f -", 30081), 0),
            &|| {
                let filter = "kubectl cni-drain inject --mode=replace-sleep";
                assert_eq!(failures("replaced", filter, 30082), 0);
            },
        ]);
    });
}

#[test]
fn kubectl_reads_every_other_value_as_it_did_before() {
    isolated(|| {
        let read = |filter: &str| -> Value {
            let json = shell(&format!(
                "cat spellings.yaml | {filter} | kubectl annotate --local -o json -f - a=b"
            ));
            serde_json::from_str(&json).unwrap()
        };
        let (mut before, injected) = (read("cat"), read("kubectl cni-drain inject"));
        let spec = &injected["spec"]["template"]["spec"];
        assert_eq!(spec["terminationGracePeriodSeconds"], 45);
        assert_eq!(spec["containers"][1]["lifecycle"]["preStop"]["httpGet"]["port"], 9755);
        // It was there with no value.
        before["spec"]["template"]["metadata"].as_object_mut().unwrap().remove("annotations");
        assert_eq!(read("kubectl cni-drain inject | kubectl cni-drain inject --undo"), before);

        fs::write("/run/bad.yaml", shell("helm template web shop-chart") + "---\nkind: [Pod\n")
            .unwrap();
        let refused = cluster::plugin("inject -f /run/bad.yaml").output().unwrap();
        assert!(!refused.status.success() && refused.stdout.is_empty());
        assert!(
            printed(&refused).contains("/run/bad.yaml: document 2, line "),
            "{}",
            printed(&refused)
        );
    });
}

#[test]
fn it_is_a_post_renderer_and_a_transformer() {
    isolated(|| {
        let has_label = |manifest: String| manifest.contains("cni-drain/gate-added-label");
        assert!(!has_label(shell("helm template web shop-chart")));
        assert!(has_label(shell(
            "if helm version --short | grep -q ^v3; then renderer='kubectl-cni_drain --post-renderer-args=inject'
            else helm plugin install ../../deploy/helm-plugin; renderer=cni-drain; fi
            helm template web shop-chart --post-renderer $renderer"
        )));

        let page = fs::read_to_string(project("docs").join("injection.md")).unwrap();
        let transformer = page.split_once("# gate.yaml\n").unwrap().1.split_once("```").unwrap().0;
        let kustomization = json!({"resources": ["web.yaml"], "transformers": ["gate.yaml"]});
        fs::create_dir("/run/overlay").unwrap();
        fs::write("/run/overlay/gate.yaml", transformer).unwrap();
        fs::write("/run/overlay/kustomization.yaml", kustomization.to_string()).unwrap();
        assert!(has_label(shell(
            "helm template web shop-chart >/run/overlay/web.yaml
            kustomize build --enable-alpha-plugins --enable-exec /run/overlay"
        )));
    });
}
