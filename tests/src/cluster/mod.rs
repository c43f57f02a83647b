//! A real Kubernetes inside the isolated machine, with a client outside it.

mod api;
mod balancer;
mod config;
mod dns;
mod node;
mod pods;
mod rollout;
mod second;

use std::{
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

pub use api::{create_quickly, dry_run_quickly, get, list};
pub use balancer::Balancer;
pub use dns::Dns;
pub use node::{ADMIN_CONFIG, CONF_DIR, CONFLIST, NODE_IP, Runtime, STATIC_PODS};
pub use pods::{HTTP_PORT, Pod, PodSpec};
pub use rollout::{await_routes, create_deployment, deploy, pods_of, roll};
use serde_json::{Value, json};

use self::{node::Daemons, second::SecondNode};
use crate::{
    agent, lab,
    netns::Netns,
    shell::{eventually, printed, project, succeed, wait_for},
};

pub const NODE: &str = "node1";
pub const SECOND_NODE: &str = node::SECOND.name;

pub struct Cluster {
    pub client: Netns,
    pub daemons: Daemons,
    second: Option<(SecondNode, Daemons)>,
}

impl Cluster {
    pub fn start() -> Self {
        Self::start_on(Runtime::Newest)
    }

    pub fn start_on(runtime: Runtime) -> Self {
        let client = lab::outside();
        Self { client, daemons: Daemons::start(runtime), second: None }.ready()
    }

    pub fn of_two_nodes() -> Self {
        let (client, second) = (lab::outside(), SecondNode::create());
        let daemons = Daemons::start(Runtime::Newest);
        let joined = second.join(Runtime::Newest);
        Self { client, daemons, second: Some((second, joined)) }.ready()
    }

    /// Runs `work` on the second node.
    pub fn on_second_node<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.second.as_ref().unwrap().0.enter(work)
    }

    fn ready(self) -> Self {
        for name in [NODE].into_iter().chain(self.second.as_ref().map(|_| SECOND_NODE)) {
            eventually(name, || {
                get(&format!("/nodes/{name}"))
                    .is_some_and(|node| node["spec"]["taints"].is_null() && is_ready(&node))
            });
        }
        eventually("the namespace", || {
            get("serviceaccounts/default").and(get("configmaps/kube-root-ca.crt")).is_some()
        });
        kubectl("label namespace default pod-security.kubernetes.io/enforce=restricted");
        self
    }

    /// With the chart installed. The deadline is long, so that a slow machine cannot reach it.
    pub fn with_chart(values: &[&str]) -> Self {
        let cluster = Self::start();
        install_chart(values);
        cluster
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for query in [
                "get pods -A -o wide",
                "get events -A --field-selector source=cni-drain",
                "logs -n kube-system -l app.kubernetes.io/name=cni-drain --tail 40",
            ] {
                eprintln!("{}", printed(&tool("kubectl").args(query.split(' ')).output().unwrap()));
            }
            self.daemons.print_logs();
            if let Some((node, daemons)) = &self.second {
                node.enter(|| daemons.print_logs());
            }
        }
    }
}

pub fn tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("KUBECONFIG", node::ADMIN_CONFIG).env("HOME", node::STATE);
    command
}

#[track_caller]
pub fn kubectl(words: &str) -> String {
    succeed(tool("kubectl").args(words.split_whitespace()))
}

/// Lets pods run Debian's programs, and do all else that Pod Security forbids.
pub fn allow_privileged_pods() {
    kubectl("label namespace default --overwrite pod-security.kubernetes.io/enforce=privileged");
}

#[track_caller]
pub fn create(object: &Value) {
    submit(object, "none");
}

/// The object as the API server would store it.
#[track_caller]
pub fn dry_run(object: &Value) -> Value {
    serde_json::from_slice(&submit(object, "server")).unwrap()
}

#[track_caller]
fn submit(object: &Value, dry_run: &str) -> Vec<u8> {
    let mut child = tool("kubectl")
        .args(["create", "--filename=-", "--output=json", &format!("--dry-run={dry_run}")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(object.to_string().as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    output.stdout
}

#[track_caller]
pub fn patch(words: &str, merge: &Value) {
    succeed(
        tool("kubectl")
            .args(["patch", "--type=merge", "--patch", &merge.to_string()])
            .args(words.split_whitespace()),
    );
}

pub fn is_ready(object: &Value) -> bool {
    object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

/// A Service for the pods with the label `app`. Gives its cluster IP.
pub fn expose(app: &str, node_port: u16) -> std::net::IpAddr {
    let spec = json!({"type": "NodePort", "selector": {"app": app}, "ports": [{"port": HTTP_PORT, "nodePort": node_port}]});
    create(
        &json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": app}, "spec": spec}),
    );
    eventually("kube-proxy", || !rollout::targets_of(app).is_empty());
    get(&format!("services/{app}")).unwrap()["spec"]["clusterIP"].as_str().unwrap().parse().unwrap()
}

/// The chart's pods of one component: `agent` or `evacuator`.
pub fn own_pods(component: &str) -> Vec<Value> {
    list(&format!(
        "/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/component={component}"
    ))
}

/// Waits for an Event on the pod, and gives its message.
#[track_caller]
pub fn event(pod: &str, reason: &str) -> String {
    let selector = format!("events?fieldSelector=involvedObject.name={pod},reason={reason}");
    wait_for(&selector, || Some(get(&selector)?["items"][0]["message"].as_str()?.to_owned()))
}

/// The reasons of the Events that we have left on the pod, but for the one that carries its record.
pub fn event_reasons(pod: &str) -> Vec<String> {
    let events = list(&format!(
        "events?fieldSelector=involvedObject.name={pod},source=cni-drain,reason!=Terminated"
    ));
    events.iter().map(|event| event["reason"].as_str().unwrap().to_owned()).collect()
}

/// Installs or upgrades the chart, and does not wait.
pub fn apply_chart(values: &[&str]) {
    let mut helm = tool("helm");
    helm.args([
        "upgrade",
        "--install",
        "cni-drain",
        "--namespace=kube-system",
        "--set=plugin.deadline=45s",
    ])
    .arg(project("deploy").join("chart"));
    succeed(helm.args(values.iter().map(|value| format!("--set={value}"))));
}

pub fn install_chart(values: &[&str]) {
    apply_chart(values);
    await_agent();
}

/// Returns once the agent has cleaned up and gone.
pub fn uninstall_chart() {
    succeed(tool("helm").args(["uninstall", "cni-drain", "--namespace=kube-system"]));
    eventually("the pins to go", || !Path::new(agent::PIN_DIR).exists());
}

pub fn await_agent() {
    kubectl("rollout status --namespace kube-system daemonset/cni-drain --timeout=60s");
    eventually("the agent", || {
        agent::get("/readyz").is_some_and(|response| response.status == 200)
    });
}

/// The first node's runtime, such as `containerd://2.1.9`.
pub fn runtime_version() -> String {
    kubectl(&format!(
        "get node {NODE} --output=jsonpath={{.status.nodeInfo.containerRuntimeVersion}}"
    ))
}

/// Runs `kubectl cni-drain`, which kubectl finds on `PATH`.
pub fn plugin(words: &str) -> Command {
    let mut command = tool("kubectl");
    command.arg("cni-drain").args(words.split_whitespace());
    command
}

/// Runs `drain-agent` inside its pod, as the docs say to.
pub fn exec_agent(args: &[&str]) -> Command {
    let mut command = tool("kubectl");
    command
        .args(["exec", "--namespace=kube-system", "daemonset/cni-drain", "--", "drain-agent"])
        .args(args);
    command
}
