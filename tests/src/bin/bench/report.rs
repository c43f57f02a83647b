//! `kubectl cni-drain report` over very many nodes. One process stands in for the API server and
//! for every agent behind its port-forward.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use drain_tests::http::read_head;
use serde_json::{Value, json};
use tungstenite::{WebSocket, handshake::derive_accept_key, protocol::Role};

use crate::stats::{Samples, in_turn, target};

const NODES: [usize; 2] = [100, 1000];
const TERMINATIONS_EACH: usize = 200;
const WORKLOADS: usize = 500;
const PORT: u16 = 9754;

/// What a real port-forward takes to set up.
const LATENCY: Duration = Duration::from_millis(20);

pub fn run() {
    let configs = NODES.map(start_api_server);
    let (mut seconds, mut peaks): ([Samples; 2], [Samples; 2]) = Default::default();
    for size in in_turn::<2>(5) {
        let mut command = Command::new("kubectl-cni_drain");
        command
            .args(["report", "-A", "-o", "json", "--kubeconfig", &configs[size]])
            .env_remove("HTTP_PROXY")
            .env_remove("http_proxy");
        let began = Instant::now();
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        // The report is more than a pipe holds, so the process is still there after its first byte.
        let (mut output, mut text) = (child.stdout.take().unwrap(), vec![0]);
        output.read_exact(&mut text).unwrap();
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        output.read_to_end(&mut text).and_then(|_| child.wait()).unwrap();
        seconds[size].push(began.elapsed().as_secs_f64());
        let peak_kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        peaks[size].push(peak_kib.parse::<f64>().unwrap() / 1024.0);

        let report: Value = serde_json::from_slice(&text).unwrap();
        let counted: u64 = report["workloads"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["terminations"].as_u64().unwrap())
            .sum();
        assert_eq!(counted as usize, NODES[size] * TERMINATIONS_EACH);
    }
    for (size, nodes) in NODES.iter().enumerate() {
        println!("{nodes} nodes: {:.2} s, {:.1} MiB", seconds[size], peaks[size]);
    }
    for (what, samples) in [("time", seconds), ("memory", peaks)] {
        let ratio = samples[1].median() / samples[0].median();
        target(
            format_args!("ten times the nodes take {ratio:.1} times the {what}, at most 11"),
            ratio <= 11.0,
        );
    }
}

/// Gives the path of a kubeconfig for it.
fn start_api_server(nodes: usize) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "bench",
        "clusters": [{"name": "bench", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
        "contexts": [{"name": "bench", "context": {"cluster": "bench"}}],
    });
    let termination = |index: usize| {
        json!({
            "namespace": "shop", "pod": format!("web-{index}"), "kind": "Deployment", "workload": format!("web-{index}"),
            "outcome": "idle", "bytesLost": 0, "bytesSaved": 0, "endedAtMs": 2000, "requestsCut": 1, "connectionsRefused": 0, "doubts": [],
            "timeline": {"deletedAtMs": 1000, "containersEndedAtMs": 1900, "holdEndedAtMs": 2000, "goneAtMs": 2500},
        })
    };
    let history = |first| json!({"terminations": Vec::from_iter((first..first + TERMINATIONS_EACH).map(|index| termination(index % WORKLOADS)))});
    let answers: &[String] =
        Vec::from_iter((0..WORKLOADS).step_by(100).map(|first| response(&history(first)))).leak();
    thread::spawn(move || {
        for (stream, answer) in listener.incoming().flatten().zip(answers.iter().cycle()) {
            thread::spawn(move || serve(stream, nodes, answer));
        }
    });
    let path = format!("/run/{nodes}.conf");
    fs::write(&path, config.to_string()).map(|()| path).unwrap()
}

fn response(body: &Value) -> String {
    let body = body.to_string();
    format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

fn serve(mut stream: TcpStream, nodes: usize, answer: &str) {
    stream.set_nodelay(true).unwrap();
    let head = read_head(&mut stream).unwrap();
    let Some(key) = head.lines().find_map(|line| line.strip_prefix("Sec-Websocket-Key: ")) else {
        let pod = |index| json!({"metadata": {"name": format!("agent-{index}"), "namespace": "kube-system"}, "spec": {"nodeName": format!("node-{index}"), "containers": []}, "status": {"phase": "Running"}});
        let items = Vec::from_iter((0..nodes).filter(|_| head.contains("/pods?")).map(pod));
        let list = json!({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": items});
        return stream.write_all(response(&list).as_bytes()).unwrap();
    };
    thread::sleep(LATENCY);
    let accept = derive_accept_key(key.as_bytes());
    let upgrade = format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: v4.channel.k8s.io\r\nSec-WebSocket-Accept: {accept}\r\n\r\n"
    );
    stream.write_all(upgrade.as_bytes()).unwrap();
    // Each message starts with its channel: 0 for data and 1 for errors. The first of each is the port.
    let mut socket = WebSocket::from_raw_socket(stream, Role::Server, None);
    for channel in [0, 1] {
        socket.send([&[channel][..], &PORT.to_le_bytes()].concat().into()).unwrap();
    }
    socket.read().unwrap();
    socket.send([&[0], answer.as_bytes()].concat().into()).unwrap();
    while socket.read().is_ok() {}
}
