//! `kubectl cni-drain` and the dashboard, against what real clients have seen.

use std::{
    fs,
    net::SocketAddr,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use drain_tests::{
    agent,
    cluster::{self, Cluster, NODE, PodSpec, SECOND_NODE, kubectl},
    isolated,
    load::Load,
    shell::{eventually, fail, kill, printed, project, succeed, wait_for},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::side_by_side;

/// Each client nearly always has a request running.
const LOAD: Load =
    Load { clients: 8, interval: Duration::from_secs(2), path: "/think/2", keeps_alive: true };

fn json_of(words: &str) -> Value {
    serde_json::from_str(&succeed(&mut cluster::plugin(&format!("{words} -o json")))).unwrap()
}

/// Waits until the report has this many terminations of the workload.
fn row(options: &str, workload: &str, terminations: u64) -> Value {
    wait_for(workload, || {
        let rows = json_of(&format!("report {options}"))["workloads"].as_array()?.clone();
        rows.into_iter()
            .find(|row| row["workload"] == workload && row["terminations"] == terminations)
    })
}

fn check(words: &str) -> i32 {
    let output = cluster::plugin(&format!("report --check {words}")).output().unwrap();
    println!("{}", printed(&output));
    output.status.code().unwrap()
}

fn failed(row: &Value) -> usize {
    ["requestsCut", "connectionsRefused"]
        .map(|key| row[key].as_u64().unwrap() as usize)
        .iter()
        .sum()
}

fn failures_in_a_rollout(cluster: &Cluster, app: &str, address: SocketAddr) -> usize {
    cluster::await_routes(app);
    LOAD.during(&cluster.client, address, || cluster::roll(app)).1.failed
}

#[test]
fn the_report_shows_what_clients_lost_and_then_what_the_gate_saved() {
    isolated(|| {
        let cluster = Cluster::of_two_nodes();
        cluster::install_chart(&["plugin.mode=observe", "gate.followNamespaces={other,Default}"]);
        let server = |name| {
            PodSpec::new(name, "workload")
                .set(&["spec", "terminationGracePeriodSeconds"], 60.into())
        };
        let web = cluster::deploy(server("web").on_node(SECOND_NODE), 2, 30080);
        side_by_side(&[
            &|| {
                let counted = failures_in_a_rollout(&cluster, "web", web);
                let row = row("", "web", 2);
                assert!(
                    counted > 0 && (counted.div_ceil(2)..=counted).contains(&failed(&row)),
                    "{counted}: {row}"
                );
                assert!(
                    row["advice"].as_str().unwrap().contains("give its pods the gate"),
                    "{row}"
                );
                assert_eq!(check("deploy/web"), 1);
                assert!(
                    kubectl("get events --field-selector reason=RequestsFailed")
                        .contains("give its pods the gate")
                );
            },
            &|| {
                let address = cluster::deploy(server("sleepy").sleep(15).on_node(NODE), 1, 30081);
                let quick = Load {
                    interval: Duration::from_millis(200),
                    path: "/",
                    keeps_alive: false,
                    ..LOAD
                };
                assert_eq!(
                    quick.during(&cluster.client, address, || cluster::roll("sleepy")).1.failed,
                    0
                );
                let row = row("-A", "sleepy", 1);
                assert!(
                    failed(&row) == 0 && row["terminationMs"].as_u64() >= Some(14_000),
                    "{row}"
                );
                // On a busy machine even steady clients pause, and a silence then proves less.
                let expected = if row["doubts"][0]["why"] == "still-arriving" { 3 } else { 0 };
                assert_eq!(
                    ["deployment/sleepy --since 2d", "deployment/nobody"].map(check),
                    [expected, 3]
                );
            },
            &|| {
                let deaf =
                    PodSpec::new("deaf", "workload").container("command", json!(["sleep", "1000"]));
                cluster::create(&deaf.set(&["spec", "terminationGracePeriodSeconds"], 3.into()).0);
                let pod = cluster.await_pod("deaf");
                pod.delete();
                pod.await_gone();
                eventually("the pod's end", || {
                    json_of("explain pod/deaf")["terminations"][0]["timeline"]["goneAtMs"].is_u64()
                });
                assert!(
                    row("-n default", "deaf", 1)["advice"]
                        .as_str()
                        .unwrap()
                        .contains("ignores SIGTERM")
                );
                let chart = succeed(&mut cluster::plugin("explain deaf"));
                assert!(chart.contains('█') && chart.contains("ended by SIGKILL"), "{chart}");
            },
        ]);
        println!("{}", succeed(&mut cluster::plugin("report")));
        assert_eq!(json_of("report")["workloads"][0]["workload"], "web");
        assert_eq!(json_of("report -n kube-public")["workloads"], json!([]));

        let gated = server("web").on_node(SECOND_NODE).readiness_probe().gate("?sleep=25");
        cluster::patch("deployment web", &json!({"spec": {"template": {"spec": gated.0["spec"]}}}));
        kubectl("rollout status deployment/web --timeout=60s");
        row("", "web", 4);
        let since = Instant::now();
        assert_eq!(failures_in_a_rollout(&cluster, "web", web), 0);
        assert!(row("", "web", 6)["advice"].as_str().unwrap().contains("before its last change"));
        assert_eq!(["deploy/web", "deploy/web --wait"].map(check), [1, 0]);
        let recent = wait_for("the last two", || {
            let recent =
                json_of(&format!("report --since {}ms", since.elapsed().as_millis()))["workloads"]
                    [0]
                .take();
            (recent["terminations"] == 2).then_some(recent)
        });
        assert!(failed(&recent) == 0 && recent["savedMs"].as_u64() > Some(0), "{recent}");
        assert!(succeed(&mut cluster::plugin("report")).contains("before its last change"));
        let last = cluster.on_second_node(agent::drains).remove(0);
        let name = last["pod"].as_str().unwrap();
        for words in [name, &format!("default/{name} -n other"), "deployment/web"] {
            let chart = succeed(&mut cluster::plugin(&format!("explain {words}")));
            println!("{chart}");
            assert!(chart.starts_with(&format!("default/{name} of deployment/web")), "{words}");
        }

        let nodes = Vec::from_iter(
            json_of("status")["pods"].as_array().unwrap().iter().map(|pod| pod["node"].clone()),
        );
        assert_eq!(nodes, [NODE, SECOND_NODE, SECOND_NODE]);
        println!("{}", succeed(&mut cluster::plugin("doctor")));
        agent::signal(Signal::SIGSTOP);
        let partial = cluster::plugin("report --request-timeout=3s").output().unwrap();
        assert!(partial.status.success() && printed(&partial).contains("deployment/web"));
        assert!(printed(&partial).contains("node node1 is known only from its Events: no answer"));
        assert!(printed(&partial).contains("deployment/sleepy"));
        assert_eq!(check("deployment/sleepy --request-timeout=3s"), 3);
        assert!(
            fail(&mut cluster::plugin("doctor --request-timeout=3s"))
                .contains("1 of 2 nodes failed")
        );
    });
}

/// A service account with no rights, and a kubeconfig for it.
fn add_user(name: &str) {
    kubectl(&format!("create serviceaccount {name}"));
    fs::copy(cluster::ADMIN_CONFIG, format!("/run/{name}.conf")).unwrap();
    let (token, config) =
        (kubectl(&format!("create token {name}")), format!("--kubeconfig=/run/{name}.conf config"));
    kubectl(&format!("{config} set-credentials {name} --token={token}"));
    kubectl(&format!("{config} set-context {name} --user={name} --cluster=lab"));
}

fn as_user(name: &str, words: &str) -> Command {
    cluster::plugin(&format!("{words} --kubeconfig=/run/{name}.conf --context={name}"))
}

#[test]
fn a_namespaces_admin_gets_the_same_figures_from_events() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["gate.followNamespaces={default}"]);
        add_user("owner");
        kubectl("create rolebinding owner --clusterrole=admin --serviceaccount=default:owner");
        let web = cluster::deploy(PodSpec::new("web", "workload"), 1, 30080);
        let [gated] = cluster.start_pods([PodSpec::new("gated", "workload").gate("?sleep=15")]);
        gated.delete();
        assert!(failures_in_a_rollout(&cluster, "web", web) > 0);
        gated.await_gone();
        let owners = |words: &str| as_user("owner", words).output().unwrap();
        eventually("the same report", || {
            let from_events: Value =
                serde_json::from_slice(&owners("report -o json").stdout).unwrap();
            let rows = &from_events["workloads"];
            rows.as_array().unwrap().len() == 2 && *rows == json_of("report")["workloads"]
        });
        let report = owners("report --check");
        assert!(report.status.code() == Some(1) && printed(&report).contains("from Events alone"));
        assert_eq!(owners("report pod/gated --check").status.code(), Some(0));
        assert_eq!(owners("report deployment/web --check --wait").status.code(), Some(1));
        assert!(printed(&owners("explain deployment/web")).contains("was seen to cut"));
        assert!(
            fail(&mut as_user("owner", "report -n kube-public")).contains("cannot list Events")
        );
    });
}

#[test]
fn the_documented_role_is_enough_and_mistakes_are_named() {
    isolated(|| {
        let _cluster = Cluster::with_chart(&[]);
        add_user("reader");
        let as_reader = || as_user("reader", "report");
        assert!(fail(&mut as_reader()).contains("cannot list the agents' pods"));

        let page = fs::read_to_string(project("docs").join("installing.md")).unwrap();
        fs::write(
            "/run/role.yaml",
            page.split("```yaml").nth(1).unwrap().split("```").next().unwrap(),
        )
        .unwrap();
        kubectl("create --filename=/run/role.yaml");
        kubectl(
            "create rolebinding reader -n kube-system --role=cni-drain-reader --serviceaccount=default:reader",
        );
        eventually("the role", || as_reader().output().unwrap().status.success());

        for (words, cause) in [
            ("report --since yesterday", "--since"),
            ("report --context nowhere", "nowhere"),
            ("status --agent-namespace default", "pass --agent-namespace"),
            ("report web", "KIND/NAME"),
            ("explain nobody", "no agent remembers"),
        ] {
            assert!(fail(&mut cluster::plugin(words)).contains(cause), "{words}");
        }
        assert!(succeed(&mut cluster::plugin("completions bash")).contains("--since"));
    });
}

#[test]
fn every_query_of_the_dashboard_finds_data_in_a_real_prometheus() {
    isolated(|| {
        let cluster = Cluster::with_chart(&["dashboard.enabled=true"]);
        let shipped = kubectl(
            "get configmap -n kube-system -l grafana_dashboard=1 --output=jsonpath={.items[0].data.*}",
        );
        let dashboard: Value = serde_json::from_str(&shipped).unwrap();
        let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [{"job_name": "cni-drain", "static_configs": [{"targets": ["127.0.0.1:9754"]}]}]});
        fs::write("/run/prometheus.yaml", config.to_string()).unwrap();
        let options = [
            "--config.file=/run/prometheus.yaml",
            "--storage.tsdb.path=/run/tsdb",
            "--web.listen-address=127.0.0.1:9090",
        ];
        let prometheus =
            Command::new("prometheus").args(options).stderr(Stdio::null()).spawn().unwrap();
        let values = |query: &str| {
            let output = Command::new("promtool")
                .args(["query", "--format=json", "instant", "http://127.0.0.1:9090", query])
                .env("NO_PROXY", "*")
                .output();
            let series: Vec<Value> =
                serde_json::from_slice(&output.unwrap().stdout).unwrap_or_default();
            Vec::from_iter(
                series.iter().map(|one| one["value"][1].as_str().unwrap().parse::<f64>().unwrap()),
            )
        };

        let followed = PodSpec::new("web", "workload")
            .set(&["metadata", "annotations"], json!({"cni-drain/follow": " Yes"}));
        let address = cluster::deploy(followed, 1, 30080);
        let [gated] = cluster.start_pods([PodSpec::new("gated", "workload").gate("?sleep=15")]);
        eventually("a scrape of both", || {
            values("cni_drain_workload_terminations_total") == [0.0; 2]
        });
        gated.delete();
        assert!(failures_in_a_rollout(&cluster, "web", address) > 0);
        for panel in dashboard["panels"].as_array().unwrap() {
            let (title, query) =
                (panel["title"].as_str().unwrap(), panel["targets"][0]["expr"].as_str().unwrap());
            let query = query
                .replace("$__rate_interval", "5m")
                .replace("$__range", "1h")
                .replace("$namespace", ".*");
            let must_rise = ["Failed", "Time", "Mean", "Terminations"]
                .iter()
                .any(|word| title.starts_with(word));
            eventually(title, || {
                values(&query).iter().any(|&value| value > 0.0 || (value == 0.0 && !must_rise))
            });
        }
        kill(prometheus);
    });
}
