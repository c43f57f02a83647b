//! The chart and the manifest, as managed clusters and other tools treat them.

use std::{fs, path::Path};

use drain_tests::{
    agent,
    cluster::{self, Cluster, NODE, PodSpec, kubectl},
    isolated,
    shell::{eventually, fail, printed, project, succeed},
};
use serde_json::json;

use crate::{
    has_entry,
    injection::{injected, label, web},
};

fn helm(words: &str) -> String {
    let chart = project("deploy").join("chart");
    succeed(cluster::tool("helm").args(words.replace("CHART", chart.to_str().unwrap()).split(' ')))
}

fn await_clean_node() {
    eventually("the entry and the pins to go", || {
        !has_entry() && !Path::new(agent::PIN_DIR).exists()
    });
}

#[test]
fn nodes_that_cannot_run_the_agent_stop_no_upgrade_and_are_not_counted() {
    isolated(|| {
        let _cluster = Cluster::start();
        let add_node = |name: &str, key: &str, value: &str| {
            let mut labels = json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"});
            labels[key] = value.into();
            cluster::create(
                &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}),
            );
        };
        add_node("fargate", "eks.amazonaws.com/compute-type", "fargate");
        add_node("virtual", "type", "virtual-kubelet");
        add_node("mainframe", "kubernetes.io/arch", "s390x");
        let upgrade = "upgrade --install cni-drain CHART -n kube-system --wait --timeout=90s";
        helm(upgrade);
        helm(&format!("{upgrade} --set=log.level=debug"));
        cluster::await_agent();
        assert_eq!(succeed(&mut cluster::plugin("doctor")).lines().count(), 2);

        // The control, which only the user's affinity keeps the agent from.
        add_node("batch", "pool", "batch");
        let affinity = |pool: &str| {
            let term = json!({"matchExpressions": [{"key": "pool", "operator": "NotIn", "values": [pool]}]});
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
            format!("--set-json=affinity={}", json!({"nodeAffinity": required}))
        };
        helm(&format!(
            "{upgrade} {} --set=gate.inject=true,tolerations[0].key=gpu,tolerations[0].operator=Exists",
            affinity("batch")
        ));
        cluster::await_agent();
        let report = succeed(&mut cluster::plugin("doctor"));
        assert!(report.lines().count() == 3 && report.contains("it has no agent pod"), "{report}");

        // A pod that may land on a node with no agent keeps its sleep.
        kubectl("label namespace default cni-drain/gate=replace-sleep");
        let has_gate =
            |pod: PodSpec| cluster::dry_run(&pod.0).to_string().contains("replaces=sleep");
        let sleepy = || PodSpec::new("sleepy", "workload").sleep(15);
        eventually("the policy", || {
            has_gate(sleepy().set(&["spec", "nodeSelector", "cni-drain/agent"], "true".into()))
        });
        assert!(!has_gate(sleepy()));

        assert!(has_entry());
        kubectl(&format!("label node {NODE} pool=batch"));
        await_clean_node();
    });
}

#[test]
fn under_kustomize_an_uninstall_leaves_a_clean_node() {
    isolated(|| {
        let _cluster = Cluster::start();
        kubectl("create namespace infra");
        fs::create_dir("/run/overlay").unwrap();
        std::os::unix::fs::symlink(project("deploy"), "/run/overlay/base").unwrap();
        let overlay = json!({"resources": ["base"], "namespace": "infra", "namePrefix": "our-"});
        fs::write("/run/overlay/kustomization.yaml", overlay.to_string()).unwrap();
        kubectl("apply --kustomize=/run/overlay");
        kubectl("rollout status --namespace=infra daemonset/our-cni-drain --timeout=60s");
        assert!(has_entry());
        kubectl("delete --kustomize=/run/overlay");
        await_clean_node();
    });
}

#[test]
fn outside_kube_system_it_passes_gkes_quota_and_doctor_names_pod_security() {
    isolated(|| {
        let cluster = Cluster::start();
        let scope = json!({"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]});
        let limits = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "ResourceQuotaConfiguration", "limitedResources": [{"resource": "pods", "matchScopes": [scope]}]});
        let admission = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": [{"name": "ResourceQuota", "configuration": limits}]});
        fs::write("/run/admission.json", admission.to_string()).unwrap();
        cluster.daemons.restart_api_server("--admission-control-config-file /run/admission.json");
        let critical =
            "run critical --image=none --privileged=false --dry-run=server --namespace=kube-system";
        let overrides = json!({"spec": {"priorityClassName": "system-node-critical"}});
        eventually("the control's refusal", || {
            fail(
                cluster::tool("kubectl")
                    .args(critical.split(' '))
                    .arg(format!("--overrides={overrides}")),
            )
            .contains("insufficient quota")
        });

        helm("install cni-drain CHART -n default");
        let doctor =
            || printed(&cluster::plugin("doctor --agent-namespace=default").output().unwrap());
        eventually("the cause", || doctor().contains("Pod Security refuses them"));
        cluster::allow_privileged_pods();
        kubectl("rollout restart daemonset/cni-drain");
        kubectl("rollout status daemonset/cni-drain --timeout=90s");
        assert!(
            kubectl("get pods --output=jsonpath={..priorityClassName}")
                .contains("system-node-critical")
        );
        assert!(
            !helm("template cni-drain CHART --set=priorityClassName=none")
                .contains("system-node-critical")
        );
    });
}

fn policies() -> usize {
    let kinds = "mutatingadmissionpolicies,mutatingadmissionpolicybindings";
    kubectl(&format!("get {kinds} --output=name")).lines().count()
}

/// v1alpha1 and v1beta1 stand in for the v1beta1 of Kubernetes 1.34 and the v1 of 1.36.
#[test]
fn a_release_rolls_back_to_a_revision_from_before_its_policys_api_went() {
    isolated(|| {
        let cluster = Cluster::start();
        cluster.daemons.serve_policies_as("v1alpha1");
        cluster::install_chart(&["gate.inject=true"]);
        let stored = helm("get all cni-drain -n kube-system");
        assert!(!stored.contains("admissionregistration.k8s.io/v1"), "{stored}");

        cluster.daemons.serve_policies_as("v1beta1");
        cluster::apply_chart(&["gate.inject=true", "gate.sleep=20s"]);
        label("replace-sleep");
        helm("rollback cni-drain 1 -n kube-system");
        eventually("the first revision's policy", || {
            cluster::dry_run(&web("probe").0)["spec"]["terminationGracePeriodSeconds"] == 45
        });
        helm("uninstall cni-drain -n kube-system");
        eventually("pods to keep their sleep", || injected(&web("probe").sleep(1)).is_none());
    });
}

#[test]
fn a_policy_that_is_left_without_the_chart_changes_no_pod() {
    isolated(|| {
        let _cluster = Cluster::start();
        let api = "--api-versions=admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy";
        let rendered =
            helm(&format!("template cni-drain CHART -n kube-system --set=gate.inject=true {api}"));
        fs::write("/run/rendered.yaml", rendered).unwrap();
        // Twice, because the API server stops and starts its cache of the parameter in between.
        for _ in 0..2 {
            kubectl("apply --filename=/run/rendered.yaml");
            label("replace-sleep");
            kubectl("delete clusterrole cni-drain");
            eventually("pods to keep their sleep", || injected(&web("probe").sleep(1)).is_none());
            assert!(injected(&web("probe")).is_none() && policies() == 3);
            kubectl("delete --ignore-not-found --filename=/run/rendered.yaml");
        }
    });
}

#[test]
fn a_beta_policy_goes_with_its_release_and_never_blocks_it() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["gate.inject=true"]);
        assert_eq!(policies(), 3);
        cluster::apply_chart(&["gate.inject=false"]);
        eventually("the policy to go", || policies() == 0);
        helm("rollback cni-drain 1 -n kube-system");
        assert_eq!(policies(), 3);
        helm("uninstall cni-drain -n kube-system");
        eventually("the policy to go", || policies() == 0);
        assert!(!kubectl("get clusterroles").contains("cni-drain"));

        // The version that the chart's refusal names for this cluster.
        let hint = fail(
            cluster::tool("helm")
                .args(["template", "--set=gate.inject=true"])
                .arg(project("deploy").join("chart")),
        );
        let version = hint.split_once(" for 1.34").unwrap().0.rsplit(' ').next().unwrap();
        let rendered = helm(&format!(
            "template cni-drain CHART -n kube-system --set=gate.inject=true --api-versions={version}"
        ));
        fs::write("/run/rendered.yaml", rendered).unwrap();
        assert!(
            kubectl("apply --dry-run=server --filename=/run/rendered.yaml")
                .contains("mutatingadmissionpolicy.")
        );

        cluster::apply_chart(&["gate.inject=true"]);
        cluster.daemons.restart_api_server("");
        cluster::apply_chart(&[]);
        helm("uninstall cni-drain -n kube-system");
    });
}
