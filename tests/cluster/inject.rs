//! `kubectl cni-drain inject`, between the real tools that come before and after it.

use std::{fs, iter, time::Duration};

use drain_tests::{
    cluster::{self, Cluster, NODE_IP, PodSpec, kubectl},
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

/// What kubectl makes of a file, with no nulls. `None` if it refuses that.
fn as_kubectl_reads(file: &str, filter: &str) -> Option<Vec<Value>> {
    fn without_nulls(value: &mut Value) {
        if let Value::Object(entries) = value {
            entries.retain(|_, value| !value.is_null());
            entries.values_mut().for_each(without_nulls);
        }
        value.as_array_mut().into_iter().flatten().for_each(without_nulls);
    }

    let script = format!("cat {file} | {filter} | kubectl annotate --local -o json -f - a=b");
    let output = cluster::tool("bash").args(["-o", "pipefail", "-c", &script]).output().unwrap();
    let values = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let mut values = output.status.success().then(|| Vec::from_iter(values.map(Result::unwrap)))?;
    values.iter_mut().for_each(without_nulls);
    Some(values)
}

#[test]
fn it_reads_what_kubectl_reads_and_kubectl_reads_every_other_value_as_before() {
    const POD: &str =
        "apiVersion: v1\nkind: Pod\nmetadata:\n  name: web\nspec:\n  containers:\n  - name: app\n";
    const ENDINGS: [&str; 24] = [
        "    args: [cat, -]\n",
        "    args: [-, --a=b:c, a#b, -x, \"--addr=:\", --listen=:, 'it''s']\n",
        "    args: [\n  a,\n b,\n]\n",
        "    args:\t[a,\tb]\t# tabs\n",
        "    args: [\"a\n b\", 'c\n\n d']\n",
        "    args: [\"it\\'s\", \"\\_\\N\\x41\\u00e9\"]\n",
        "    args: ['a']#close\n",
        "    args:\n    - >-\n      no last newline",
        "    args:\n    - |+\n      kept\n\n\n",
        "    args:\n    - |2\n        indented\n   # a comment\n",
        "    args:\n      - a\n        b\n      -\n",
        "    args: [!!str 1, ! 2, !custom three, !!binary aGk=]\n",
        "    ? image\n    : web\n",
        "    image: one\n    image: two\n",
        "    image: \"web\"   \n\n   \n",
        "    resources: {limits: {cpu: .5, memory: 1e3}, requests: }\n",
        "    ports: [{containerPort: 0x50}, {containerPort: 8_080}]\n",
        "    stdin: Yes\n    tty: off\n",
        "    env: [name: A]\n",
        "...\n",
        "---\n---\n# nothing\n--- # more\n",
        "---# close\napiVersion: v1\nkind: Secret\nmetadata: {name: a}\n",
        "    workingDir: /é😀\u{a0}x\n",
        "  - &twin {name: a, image: b}\n  - {<<: *twin, name: c}\n",
    ];

    isolated(|| {
        let spellings = fs::read_to_string(project("tests/fixtures/spellings.yaml")).unwrap();
        let json = r#"{"apiVersion": "v1", "kind": "Pod",	"metadata": {"name": "\ud83d\ude00\/"}, "spec": {"containers": [{"name": "app"}]}}"#;
        let whole = [
            spellings,
            format!("{POD}---\n\u{feff}{POD}"),
            format!("\u{feff}---\n{POD}").replace('\n', "\r\n"),
            String::from_iter(POD.lines().map(|line| format!("   {line}\n"))),
            format!("{json}{json}\n"),
        ];
        for input in ENDINGS.map(|ending| format!("{POD}{ending}")).into_iter().chain(whole) {
            fs::write("/run/odd.yaml", &input).unwrap();
            let read = |filter| {
                as_kubectl_reads("/run/odd.yaml", filter)
                    .unwrap_or_else(|| panic!("{filter}: {input}"))
            };
            // The same change, made in what kubectl has read, is the reference.
            let reference =
                read("kubectl annotate --local -o json -f - c- | kubectl cni-drain inject");
            assert!(reference[0].to_string().contains("/cni-drain?"), "{input}");
            assert_eq!(read("kubectl cni-drain inject"), reference, "{input}");
        }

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
fn its_output_and_that_of_undo_apply_however_the_workload_was_made() {
    isolated(|| {
        let _cluster = Cluster::start();
        let stop = |name: &str| {
            let json = kubectl(&format!(
                "get deployment/{name} --output=jsonpath={{.spec.template.spec}}"
            ));
            let spec: Value = serde_json::from_str(&json).unwrap();
            (
                spec["containers"][0]["lifecycle"]["preStop"].clone(),
                spec["terminationGracePeriodSeconds"].clone(),
            )
        };
        let exec = json!({"preStop": {"exec": {"command": ["sleep", "15"]}}});
        let pod = PodSpec::new("", "workload");
        let hooks = [pod.clone().sleep(15), pod.clone().container("lifecycle", exec), pod];
        let ways = [
            "kubectl create -f -",
            "kubectl apply --server-side -f -",
            "kubectl apply -f -",
            "helm",
        ];
        for (number, (pod, way)) in
            hooks.iter().flat_map(|pod| ways.map(|way| (pod, way))).enumerate()
        {
            let make = |name: &str, filter: &str| {
                let object = pod.clone().named(name).controlled_by(
                    "apps/v1",
                    "Deployment",
                    json!({"replicas": 0}),
                );
                fs::write(format!("/run/{name}.json"), object.to_string()).unwrap();
                let by_helm = format!(
                    "(mkdir -p /run/{name}/templates; cp shop-chart/Chart.yaml /run/{name}; cat >/run/{name}/templates/all.yaml; helm upgrade --install {name} /run/{name})"
                );
                shell(&format!(
                    "cat /run/{name}.json | {filter} | {}",
                    if way == "helm" { &by_helm } else { way }
                ));
                stop(name)
            };
            let apply = |name: &str, filter: &str| {
                shell(&format!("cat /run/{name}.json | {filter} | kubectl apply -f -"));
                stop(name)
            };
            let inject = "kubectl cni-drain inject --mode=replace-sleep";
            let undo = format!("{inject} | kubectl cni-drain inject --undo");
            let (plain, injected) = (format!("plain-{number}"), format!("injected-{number}"));
            let (original, gated) = (make(&plain, "cat"), make(&injected, inject));
            assert_ne!(original, gated);
            assert_eq!(apply(&plain, inject), gated, "{way}");
            for name in [plain, injected] {
                assert_eq!(apply(&name, &undo), original, "{way}");
            }
            // Helm 4 applies on the server too, where only a field's own manager can remove it.
            let name = format!("again-{number}");
            if way == "helm" || way.contains("--server-side") {
                assert_eq!(make(&name, "cat"), original);
                assert_eq!(make(&name, inject), gated, "{way}");
                assert_eq!(make(&name, &undo), original, "{way}");
            }
        }
    });
}

#[test]
fn a_long_list_takes_memory_in_proportion() {
    isolated(|| {
        let one = PodSpec::new("web", "workload").controlled_by("apps/v1", "Deployment", json!({}));
        let small = json!({"kind": "Other", "numbers": vec![0; 2_500_000]});
        let items = Vec::from_iter(iter::repeat_n(&one, 20_000).chain([&small]));
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
        fs::write("/run/list.json", &list).unwrap();
        let cap_kib = list.len() * 20 / 1024;
        let gated = shell(&format!(
            "ulimit -v {cap_kib}; kubectl-cni_drain inject -f /run/list.json 2>/run/notes"
        ));
        assert_eq!(gated.matches("/cni-drain?").count(), 20_000);
    });
}

#[test]
fn an_uninstall_names_the_way_to_get_replaced_sleeps_back() {
    isolated(|| {
        let _cluster = Cluster::with_chart(&[]);
        let inject = "kubectl cni-drain inject --mode=replace-sleep";
        shell(&format!("helm template web shop-chart | {inject} | kubectl apply -f -"));
        let warning = succeed(&mut cluster::plugin("preview deployment/web"));
        assert!(warning.contains("`inject` has replaced its sleep"), "{warning}");
        let goodbye = shell("helm uninstall cni-drain --namespace=kube-system");
        let kept = goodbye.split_once("[ConfigMap] ").unwrap().1.split_whitespace().next().unwrap();
        let way_out = kubectl(&format!(
            "get configmap {kept} --namespace=kube-system --output=jsonpath={{.data.command}}"
        ));
        // A controller may write to the workload between the command's read and its write.
        let with_one_conflict = r#"kubectl() {
            if [ "$1" != replace ] || [ -e /run/read.yaml ]; then command kubectl "$@"; return; fi
            cat >/run/read.yaml
            command kubectl annotate deployment/web changed=meanwhile
            command kubectl "$@" </run/read.yaml
        }"#;
        shell(&format!("{with_one_conflict}\n{way_out}"));
        assert!(kubectl("get deployment/web --output=yaml").contains("changed: meanwhile"));
        let hook = kubectl(
            "get deployment/web --output=jsonpath={.spec.template.spec.containers[0].lifecycle}",
        );
        assert!(hook.contains("sleep") && !hook.contains("httpGet"), "{hook}");
        // What was left is no obstacle to another install.
        cluster::install_chart(&[]);
    });
}

#[test]
fn it_is_a_post_renderer_and_a_transformer() {
    isolated(|| {
        let has_label = |manifest: String| manifest.contains("cni-drain/gate-added-label");
        assert!(!has_label(shell("helm template web shop-chart")));
        assert!(has_label(shell(
            "if helm version --short | grep -q ^v3; then renderer='kubectl-cni_drain --post-renderer-args=inject'
            else renderer=cni-drain; fi
            HELM_PLUGINS=../../deploy helm template web shop-chart --post-renderer $renderer"
        )));

        let page = fs::read_to_string(project("docs").join("choosing.md")).unwrap();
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
