//! Gates on a node with no Kubernetes. The agent learns of the pods from its run dir, as it does
//! while the API server is away, and the test calls the hook from where kubelet would.

use std::{
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    agent::{self, RUN_DIR},
    filters,
    lab::{Family, Lab, Pod, Spec},
    shell::succeed,
};

pub const PORT: u16 = 9755;

/// A gate with this query runs until it is released.
pub const ENDLESS: &str = "min=50m";

/// Gives the pod of this name a hook. It must be called before the agent starts.
pub fn declare(name: &str, query: &str) {
    declare_with(name, query, json!({}));
}

pub fn declare_with(name: &str, query: &str, more: Value) {
    let mut pod = json!({
        "version": 1, "namespace": "default", "pod": name, "uid": name,
        "isTerminating": true, "graceSeconds": 3600, "hooks": [{"query": query}],
    });
    pod.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    fs::create_dir_all(format!("{RUN_DIR}/pods")).unwrap();
    fs::write(format!("{RUN_DIR}/pods/id-{name}@eth0.json"), pod.to_string()).unwrap();
}

impl Lab {
    /// Makes a pod that was declared, and waits until its gate is ready.
    pub fn gated_pod(&self, name: &str) -> Pod {
        self.gated_pod_with(name, Spec::default().keys)
    }

    /// The same, with these keys for the plugin.
    pub fn gated_pod_with(&self, name: &str, keys: Value) -> Pod {
        let pod = self.pod_with(name, keys);
        pod.netns.sh("ip link set lo up");
        agent::await_status(name, "gate", "listening");
        filters::await_on(&pod.netns, "eth0");
        pod
    }
}

/// One call of a pod's hook.
pub struct Hook {
    pod: String,
    call: JoinHandle<(bool, Duration)>,
}

impl Hook {
    pub fn call(pod: &Pod) -> Self {
        Self::call_over(pod, Family::V4)
    }

    pub fn call_over(pod: &Pod, family: Family) -> Self {
        Self::call_at(pod, (pod.ip(family), PORT).into(), "/cni-drain")
    }

    /// For a hook that a mesh has rewritten.
    pub fn call_at(pod: &Pod, address: SocketAddr, path: &str) -> Self {
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: pod\r\nUser-Agent: kube-lifecycle/1.34\r\n\r\n");
        let call = thread::spawn(move || {
            let began = Instant::now();
            let answer = TcpStream::connect(address).and_then(|mut stream| {
                stream.write_all(request.as_bytes())?;
                stream.read(&mut [0; 256])
            });
            (answer.is_ok_and(|length| length > 0), began.elapsed())
        });
        Self { pod: pod.name.clone(), call }
    }

    /// Returns once the gate runs.
    pub fn start(pod: &Pod) -> Self {
        let hook = Self::call(pod);
        agent::await_status(&pod.name, "gate", "holding");
        hook
    }

    pub fn is_over(&self) -> bool {
        self.call.is_finished()
    }

    /// Whether it got an answer, and how long it kept kubelet waiting.
    pub fn join(self) -> (bool, Duration) {
        self.call.join().unwrap()
    }

    /// Waits for the answer, and gives the gate's record.
    #[track_caller]
    pub fn gate(self) -> Value {
        let pod = self.pod.clone();
        assert!(self.join().0, "the hook of {pod} got no answer");
        agent::await_status(&pod, "gate", "listening");
        agent::gate(&pod)
    }

    pub fn release(self) -> Value {
        succeed(&mut agent::command(&["release", &self.pod]));
        self.gate()
    }
}
