//! Test pods. They pass Pod Security `restricted`, unless they run one of Debian's programs.

use std::{
    collections::BTreeMap,
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    thread,
};

use serde_json::{Value, json};

use super::{Cluster, create, is_ready, kubectl, list, node::SECOND, pods_of};
use crate::{
    agent::RUN_DIR,
    debian, http, lab,
    netns::Netns,
    shell::{eventually, wait_for},
    traffic::{Download, Unplugged},
};

pub const HTTP_PORT: u16 = 8080;

#[derive(Clone)]
pub struct PodSpec(pub Value);

impl PodSpec {
    /// `image` is `nginx-graceful`, `nginx-abrupt` or `workload`. The whole body fits a send buffer.
    pub fn new(name: &str, image: &str) -> Self {
        let security = json!({"runAsNonRoot": true, "runAsUser": 65534, "seccompProfile": {"type": "RuntimeDefault"}});
        let container = json!({
            "name": "main", "image": format!("localhost/{image}:test"),
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        });
        let spec = json!({"containers": [container], "securityContext": security, "automountServiceAccountToken": false});
        Self(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}, "spec": spec})).send_buffer(4 << 20)
    }

    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap()
    }

    /// Its label `app` follows.
    pub fn named(self, name: &str) -> Self {
        self.set(&["metadata", "name"], name.into())
            .set(&["metadata", "labels", "app"], name.into())
    }

    pub fn labelled(self, value: &str) -> Self {
        self.set(&["metadata", "labels", "cni-drain/gate"], value.into())
    }

    pub fn send_buffer(self, bytes: usize) -> Self {
        self.set(
            &["spec", "securityContext", "sysctls"],
            json!([{"name": "net.ipv4.tcp_wmem", "value": format!("4096 {bytes} {bytes}")}]),
        )
    }

    pub fn set(mut self, path: &[&str], value: Value) -> Self {
        *path.iter().fold(&mut self.0, |object, key| &mut object[key]) = value;
        self
    }

    /// Sets a field of the container that was added last.
    pub fn container(mut self, key: &str, value: Value) -> Self {
        self.containers().last_mut().unwrap()[key] = value;
        self
    }

    /// Adds a copy of the first container that runs something else.
    pub fn sidecar(mut self, command: Value) -> Self {
        let copy = self.containers()[0].clone();
        self.containers().push(copy);
        self.container("name", "sidecar".into()).container("command", command)
    }

    pub fn gate(self, query: &str) -> Self {
        self.container(
            "lifecycle",
            json!({"preStop": {"httpGet": {"path": format!("/cni-drain{query}"), "port": 9755}}}),
        )
    }

    pub fn sleep(self, seconds: u32) -> Self {
        self.container("lifecycle", json!({"preStop": {"sleep": {"seconds": seconds}}}))
    }

    /// Runs one of Debian's programs, for which the namespace must allow more than `restricted`.
    pub fn debian(self, words: &str) -> Self {
        debian::mount();
        self.set(&["spec", "securityContext"], Value::Null)
            .set(
                &["spec", "volumes"],
                json!([{"name": "debian", "hostPath": {"path": debian::ROOT}}]),
            )
            .container("securityContext", Value::Null)
            .container("volumeMounts", json!([{"name": "debian", "mountPath": "/debian"}]))
            .container("command", debian::chrooted("/debian", words).into())
    }

    pub fn on_node(self, name: &str) -> Self {
        self.set(&["spec", "nodeName"], name.into())
    }

    /// One of the gRPC servers in `tests/fixtures`, with a probe that it can answer.
    pub fn grpc(self, words: &str) -> Self {
        self.debian(words).tcp_probe()
    }

    pub fn tcp_probe(self) -> Self {
        let probe = json!({"tcpSocket": {"port": HTTP_PORT}, "periodSeconds": 1});
        self.container("readinessProbe", probe)
    }

    /// Unless it has one.
    pub fn readiness_probe(mut self) -> Self {
        if self.containers().last().is_some_and(|last| !last["readinessProbe"].is_null()) {
            return self;
        }
        self.container(
            "readinessProbe",
            json!({"httpGet": {"path": "/", "port": HTTP_PORT}, "periodSeconds": 1}),
        )
    }

    /// A Job, Deployment or StatefulSet of this pod, with more fields for its spec.
    pub fn controlled_by(&self, api_version: &str, kind: &str, mut spec: Value) -> Value {
        let metadata = &self.0["metadata"];
        spec["template"] = json!({"metadata": {"labels": metadata["labels"], "annotations": metadata["annotations"]}, "spec": self.0["spec"]});
        if kind != "Job" {
            spec["selector"] = json!({"matchLabels": {"app": metadata["labels"]["app"]}});
        }
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": metadata["name"]}, "spec": spec})
    }

    fn containers(&mut self) -> &mut Vec<Value> {
        self.0["spec"]["containers"].as_array_mut().unwrap()
    }
}

#[derive(Clone)]
pub struct Pod {
    pub name: String,
    pub ip: Ipv4Addr,
}

impl Pod {
    pub fn address(&self) -> SocketAddr {
        (self.ip, HTTP_PORT).into()
    }

    /// By the record that its ADD left, so that it needs no agent.
    pub fn netns(&self) -> Netns {
        let files = fs::read_dir(format!("{RUN_DIR}/sandboxes")).unwrap();
        let mut records = files.map(|file| {
            serde_json::from_slice::<Value>(&fs::read(file.unwrap().path()).unwrap()).unwrap()
        });
        Netns::at(
            records.find(|record| record["pod"] == self.name).unwrap()["netns"].as_str().unwrap(),
        )
    }

    /// Deletes it as usual, and does not wait.
    pub fn delete(&self) {
        kubectl(&format!("delete pod {} --wait=false", self.name));
    }

    pub fn await_gone(&self) {
        eventually("the pod to go", || {
            list(&format!("pods?fieldSelector=metadata.name={}", self.name)).is_empty()
        });
    }

    /// It makes no connection: a gate would take the time from that to the test's own for a pause
    /// in the pod's traffic, and wait the longer.
    fn is_listening(&self) -> bool {
        let own_address = format!("-- {} /32 host LOCAL", self.ip);
        let listener = format!(":{HTTP_PORT:04X} ");
        let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        let one_for_each_netns: BTreeMap<_, _> = processes
            .filter_map(|process| Some((fs::read_link(process.join("ns/net")).ok()?, process)))
            .collect();
        one_for_each_netns.values().any(|process| {
            let read =
                |name| fs::read_to_string(process.join("net").join(name)).unwrap_or_default();
            Vec::from_iter(read("fib_trie").split_whitespace()).join(" ").contains(&own_address)
                && (read("tcp") + &read("tcp6"))
                    .lines()
                    .any(|socket| socket.contains(&listener) && socket.contains(":0000 0A "))
        })
    }

    /// The main plugin's DEL takes the pod's route away with its link.
    fn is_plugged(&self) -> bool {
        let is_on_second = self.ip >= SECOND.pods;
        let node = if is_on_second {
            format!("/run/netns/{}", SECOND.name)
        } else {
            "/proc/1/ns/net".into()
        };
        Netns::at(node)
            .enter(|| fs::read_to_string("/proc/thread-self/net/route").unwrap())
            .contains(&format!("\t{:08X}\t", u32::from_ne_bytes(self.ip.octets())))
    }
}

impl Cluster {
    /// Starts the pods, and waits until each serves.
    pub fn start_pods<const N: usize>(&self, specs: [PodSpec; N]) -> [Pod; N] {
        create(
            &json!({"apiVersion": "v1", "kind": "List", "items": specs.iter().map(|spec| &spec.0).collect::<Vec<_>>()}),
        );
        specs.map(|spec| self.await_server(spec.name()))
    }

    /// Waits for a pod with the label `app` that serves.
    pub fn await_server(&self, app: &str) -> Pod {
        let pod = self.await_pod(app);
        eventually("the server", || pod.is_listening());
        pod
    }

    /// Waits for a Ready pod with the label `app`.
    pub fn await_pod(&self, app: &str) -> Pod {
        wait_for(app, || {
            let pod = pods_of(app).into_iter().next()?;
            let ip = pod["status"]["podIP"].as_str().filter(|_| is_ready(&pod))?.parse().ok()?;
            Some(Pod { name: pod["metadata"]["name"].as_str()?.to_owned(), ip })
        })
    }

    pub fn download(&self, pod: &Pod) -> Download {
        self.download_via(pod, pod.ip.into())
    }

    /// Asks for the body, and reads only the response's head.
    pub fn download_via(&self, pod: &Pod, ip: IpAddr) -> Download {
        let mut stream = lab::dial(&self.client, (ip, HTTP_PORT).into());
        http::send(&mut stream, "/body").and_then(|()| http::read_head(&mut stream)).unwrap();
        let (unplugged, pod) = (Unplugged::default(), pod.clone());
        let download = Download { stream, unplugged: unplugged.clone() };
        thread::spawn(move || {
            while pod.is_plugged() {
                thread::sleep(std::time::Duration::from_millis(20));
            }
            unplugged.set();
        });
        download
    }
}
