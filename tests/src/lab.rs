//! A node with no Kubernetes: pods wired by the reference plugins, and a client outside.
//!
//! ```text
//! client 192.0.2.2 ---- 192.0.2.1 node 10.244.0.1 ---- pods
//! ```

use std::{
    io::Write,
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::Child,
    sync::atomic::{AtomicU16, Ordering},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use nix::sys::socket::{setsockopt, sockopt};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::{
    agent::RUN_DIR,
    cni::{Call, DelLog},
    datapath::{self, Datapath},
    netns::{self, Netns},
    shell::{PATIENCE, eventually, sh},
    traffic::{BODY, Download, Unplugged},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

/// The netns from which clients connect, joined to the node by a veth.
pub fn outside() -> Netns {
    netns::skip_duplicate_address_detection();
    netns::sysctl("ipv4/ip_forward", "1");
    netns::sysctl("ipv6/conf/all/forwarding", "1");
    let client = Netns::create("client");
    sh("ip link add uplink type veth peer name eth0 netns client
        ip address add 192.0.2.1/24 dev uplink; ip address add fd00:c::1/64 dev uplink; ip link set uplink up");
    client.sh("ip link set lo up; ip address add 192.0.2.2/24 dev eth0; ip address add fd00:c::2/64 dev eth0; ip link set eth0 up
               ip route add 10.0.0.0/8 via 192.0.2.1; ip route add fd00::/16 via fd00:c::1");
    client
}

/// Connects with a small receive buffer, so that what the client has not read stays in the pod.
pub fn dial(from: &Netns, to: SocketAddr) -> TcpStream {
    dial_with_buffer(from, to, 32 << 10)
}

pub fn dial_with_buffer(from: &Netns, to: SocketAddr, bytes: usize) -> TcpStream {
    let socket = from.enter(|| Socket::new(Domain::for_address(to), Type::STREAM, None)).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &bytes).unwrap();
    socket.connect_timeout(&to.into(), PATIENCE).unwrap();
    socket.into()
}

/// From now on the node drops the packets that it forwards and that match, such as
/// `numgen random mod 100 < 10`.
pub fn drop_forwarded(matching: &str) {
    sh(format!(
        "nft 'table inet loss {{ chain forward {{ type filter hook forward priority 10; {matching} counter drop; }}; }}'"
    ));
}

/// Gives the number of packets that were dropped.
pub fn stop_dropping() -> usize {
    let table = sh("nft list table inet loss; nft delete table inet loss");
    table.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

pub struct Lab {
    pub client: Netns,
    datapath: Datapath,
    has_mesh: bool,
}

/// How a pod is made.
#[derive(Clone)]
pub struct Spec {
    pub version: &'static str,
    pub namespace: &'static str,
    /// cni-drain's keys.
    pub keys: Value,
    pub annotations: Value,
    /// False for a pod that is older than the install.
    pub gets_add: bool,
}

impl Default for Spec {
    /// The deadline is long, so that a slow machine cannot reach it.
    fn default() -> Self {
        let keys = json!({"deadline": "45s"});
        Self {
            version: "1.0.0",
            namespace: "default",
            keys,
            annotations: json!({}),
            gets_add: true,
        }
    }
}

impl Lab {
    pub fn start() -> Self {
        Self::beside(outside())
    }

    /// On a machine that has its client already.
    pub fn beside(client: Netns) -> Self {
        Self { client, datapath: Datapath::default(), has_mesh: false }
    }

    /// The same node, whose pods are wired in another way.
    pub fn on(&self, datapath: Datapath) -> Self {
        datapath.prepare_node();
        Self { client: self.client.clone(), datapath, ..*self }
    }

    /// The same node, whose pods send what comes in to another port, as a sidecar's REDIRECT does.
    pub fn with_mesh(&self) -> Self {
        Self { client: self.client.clone(), has_mesh: true, ..*self }
    }

    pub fn pod(&self, name: &str) -> Pod {
        self.pod_from(name, Spec::default())
    }

    /// A pod with these keys in place of the default ones.
    pub fn pod_with(&self, name: &str, keys: Value) -> Pod {
        self.pod_from(name, Spec { keys, ..Spec::default() })
    }

    pub fn pod_from(&self, name: &str, spec: Spec) -> Pod {
        let mut pod = Pod {
            name: name.to_owned(),
            netns: Netns::create(name),
            client: self.client.clone(),
            spec,
            result: Value::Null,
            is_behind_nat: false,
            datapath: self.datapath,
            has_mesh: self.has_mesh,
            unplugged: Unplugged::default(),
        };
        pod.result = self.datapath.add(&pod.netns, &|verb, config| pod.any_call(verb, config));
        if pod.spec.gets_add {
            assert_eq!(pod.call("ADD").result(), pod.result);
        }
        pod
    }
}

#[derive(Clone)]
pub struct Pod {
    pub name: String,
    pub netns: Netns,
    pub spec: Spec,
    client: Netns,
    result: Value,
    is_behind_nat: bool,
    datapath: Datapath,
    has_mesh: bool,
    unplugged: Unplugged,
}

impl Pod {
    pub fn client(&self) -> &Netns {
        &self.client
    }

    pub fn id(&self) -> String {
        format!("id-{}", self.name)
    }

    pub fn ip(&self, family: Family) -> IpAddr {
        datapath::addresses(&self.result)[family as usize]
    }

    /// The node's end of the pod's veth.
    pub fn host_interface(&self) -> &str {
        datapath::host_interface(&self.result)
    }

    /// From now on clients come through DNAT and SNAT that drop invalid packets, as with a NodePort.
    pub fn put_behind_nat(&mut self) {
        self.is_behind_nat = true;
        sh(format!(
            "nft -f - <<END
            table inet lab {{
                chain pre {{ type nat hook prerouting priority dstnat; }}
                chain post {{ type nat hook postrouting priority srcnat; ct status dnat masquerade; }}
                chain filter {{ type filter hook forward priority 0; ct state invalid drop; }}
            }}
            flush chain inet lab pre
            add rule inet lab pre ip daddr 192.0.2.1 meta l4proto tcp dnat ip to {}
            add rule inet lab pre ip6 daddr fd00:c::1 meta l4proto tcp dnat ip6 to {}\nEND",
            self.ip(Family::V4),
            self.ip(Family::V6),
        ));
    }

    /// A dual-stack listener on a port of its own, and the address at which clients reach it.
    pub fn listen(&self, family: Family) -> (TcpListener, SocketAddr) {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(0);

        let port = 1024 + NEXT_PORT.fetch_add(1, Ordering::Relaxed) % 8000;
        let socket = self.netns.enter(|| Socket::new(Domain::IPV6, Type::STREAM, None)).unwrap();
        socket.bind(&SocketAddr::from(([0u16; 8], port)).into()).unwrap();
        socket.listen(4096).unwrap();
        // Room for the whole body, so that a server's `write` returns at once.
        setsockopt(&socket, sockopt::SndBufForce, &(8 << 20)).unwrap();
        let ip = match (self.is_behind_nat, family) {
            (false, _) => self.ip(family),
            (true, Family::V4) => "192.0.2.1".parse().unwrap(),
            (true, Family::V6) => "fd00:c::1".parse().unwrap(),
        };
        let outer_port = if self.has_mesh { port + 20_000 } else { port };
        if self.has_mesh {
            self.netns.sh(format!(
                "nft 'table inet mesh {{ chain inbound {{ type nat hook prerouting priority dstnat; tcp dport {outer_port} redirect to :{port}; }}; }}'"
            ));
        }
        (socket.into(), SocketAddr::new(ip, outer_port))
    }

    /// The pod's end of a new connection, and the client's.
    pub fn connect(&self, family: Family) -> (TcpStream, Download) {
        self.connect_many(family, 1).remove(0)
    }

    pub fn connect_many(&self, family: Family, count: usize) -> Vec<(TcpStream, Download)> {
        let (listener, address) = self.listen(family);
        let connect = |_| {
            let download = self.download_on(dial(&self.client, address));
            (listener.accept().unwrap().0, download)
        };
        (0..count).map(connect).collect()
    }

    pub fn download_on(&self, stream: TcpStream) -> Download {
        Download { stream, unplugged: self.unplugged.clone() }
    }

    /// A connection on which the pod has written the body and closed, as a server that exits does.
    pub fn download(&self, family: Family) -> Download {
        let (mut server, download) = self.connect(family);
        server.write_all(&BODY).unwrap();
        drop(server);
        download
    }

    /// As [`Self::download`], with only the first 200 kB of the body, so that many fit in memory.
    pub fn stalled_downloads(&self, count: usize) -> Vec<Download> {
        let write = |(mut server, download): (TcpStream, _)| {
            server.write_all(&BODY[..200_000]).map(|()| download).unwrap()
        };
        self.connect_many(Family::V4, count).into_iter().map(write).collect()
    }

    /// Waits until the client's window is shut and nothing is in flight, so that losses are exact.
    pub fn await_zero_window(&self) {
        eventually("a zero window", || self.netns.sh("ss -tnoH").contains("persist"));
    }

    /// The live flows that `ss` sees.
    pub fn flows_by_ss(&self) -> usize {
        let states = "state syn-sent state established state close-wait state fin-wait-1 state closing state last-ack";
        self.netns.sh(format!("ss -tnH {states}")).lines().count()
    }

    /// A call of cni-drain for this pod.
    pub fn call(&self, verb: &str) -> Call {
        let mut config = self.spec.keys.clone();
        config["type"] = "cni-drain".into();
        config["runtimeConfig"] =
            json!({"io.kubernetes.cri.pod-annotations": self.spec.annotations});
        self.chained_call(verb, config)
    }

    /// A call of any plugin that is chained after the main one.
    pub fn chained_call(&self, verb: &str, mut config: Value) -> Call {
        if verb == "ADD" || self.spec.version >= "0.4.0" {
            config["prevResult"] = self.result.clone();
        }
        self.any_call(verb, config)
    }

    /// cni-drain's DEL alone. The pod keeps its network.
    pub fn del_only(&self) -> DelLog {
        DelLog::of(&self.call("DEL").output())
    }

    /// Starts the teardown: cni-drain's DEL, then the main plugin's, then the netns.
    pub fn del(&self) -> Del {
        self.finish_after(self.call("DEL").spawn())
    }

    /// As [`Self::del`], and returns once the DEL has begun to wait.
    pub fn del_and_hold(&self) -> Del {
        // An earlier pod of this name may have left its clock.
        let _ = std::fs::remove_file(self.clock_file());
        let del = self.del();
        self.await_hold();
        del
    }

    pub fn finish_after(&self, running: Child) -> Del {
        let (pod, began) = (self.clone(), Instant::now());
        Del(thread::spawn(move || {
            let output = running.wait_with_output().unwrap();
            let took = began.elapsed();
            pod.del_stock();
            (DelLog::of(&output), took)
        }))
    }

    /// Teardown with no cni-drain in the chain.
    pub fn del_stock(&self) {
        self.datapath.del(&self.netns, &self.result, &|verb, config| self.any_call(verb, config));
        self.netns.remove();
        self.unplugged.set();
    }

    pub fn clock_file(&self) -> PathBuf {
        Path::new(RUN_DIR).join(format!("clocks/{}@eth0.json", self.id()))
    }

    pub fn await_hold(&self) {
        eventually("the hold", || self.clock_file().exists());
    }

    fn any_call(&self, verb: &str, mut config: Value) -> Call {
        (config["cniVersion"], config["name"]) = (self.spec.version.into(), "lab".into());
        let args = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={}",
            self.spec.namespace, self.name
        );
        let call =
            Call::new(verb, &config).set("CNI_CONTAINERID", &self.id()).set("CNI_IFNAME", "eth0");
        call.set("CNI_ARGS", &args).set_path("CNI_NETNS", self.netns.path())
    }
}

pub struct Del(JoinHandle<(DelLog, Duration)>);

impl Del {
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    pub fn finish(self) -> DelLog {
        self.finish_timed().0
    }

    /// Also how long cni-drain's DEL took.
    pub fn finish_timed(self) -> (DelLog, Duration) {
        self.0.join().unwrap()
    }
}
