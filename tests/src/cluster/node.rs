//! The daemons of a node, and the traps in running them on somebody's own machine.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs::{self, File},
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::{Mutex, OnceLock},
};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{NODE, api};
use crate::{
    cgroup,
    shell::{self, eventually, provided, sh, succeed},
};

pub const STATE: &str = "/run/cluster";
pub const ADMIN_CONFIG: &str = "/run/cluster/admin.conf";
pub const STATIC_PODS: &str = "/run/cluster/static-pods";
pub const NODE_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const CONF_DIR: &str = "/etc/cni/net.d";
pub const CONFLIST: &str = "/etc/cni/net.d/10-lab.conflist";

/// Has Go's programs collect their garbage less often, at the cost of memory.
pub const LESS_GC: (&str, &str) = ("GOGC", "400");

const API_SERVER_FLAGS: &str = "/run/cluster/apiserver.flags";
const POLICY_FLAGS: &str = "--feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true";

const POD_RANGE: &str = "10.244.0.0/21";
const SERVICE_RANGE: &str = "10.96.0.0/16";

/// kubelet writes these, and they belong to the whole machine.
const MACHINE_WIDE_SYSCTLS: &str = "vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys kernel/keys/root_maxbytes";

pub const FIRST: NodeSpec =
    NodeSpec { name: NODE, ip: NODE_IP, pods: Ipv4Addr::new(10, 244, 0, 0) };
pub const SECOND: NodeSpec = NodeSpec {
    name: "node2",
    ip: Ipv4Addr::new(198, 51, 100, 2),
    pods: Ipv4Addr::new(10, 244, 4, 0),
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct NodeSpec {
    pub name: &'static str,
    pub ip: Ipv4Addr,
    /// The start of its pods' /22.
    pub pods: Ipv4Addr,
}

/// Which containerd and CNI plugins the nodes have.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Runtime {
    /// containerd 2 and spec 1.1.0. The same as `Distribution` on a machine that cannot get them.
    #[default]
    Newest,
    /// This machine's own packages: containerd 1.6 and spec 1.0.0 on Debian 12.
    Distribution,
}

impl Runtime {
    fn root(self) -> Option<PathBuf> {
        env::var_os("CNI_DRAIN_NEWEST_RUNTIME").filter(|_| self == Self::Newest).map(PathBuf::from)
    }

    fn search_path(self) -> OsString {
        let own = self.root().map(|root| root.join("usr/bin"));
        env::join_paths(own.into_iter().chain(env::split_paths(&provided("PATH")))).unwrap()
    }
}

pub struct Daemons {
    node: NodeSpec,
    runtime: Runtime,
    has_local_import: OnceLock<bool>,
    running: Mutex<BTreeMap<&'static str, Child>>,
}

impl Daemons {
    /// The control plane, and the first node.
    pub fn start(runtime: Runtime) -> Self {
        let daemons = Self::prepare(FIRST, runtime);
        write_credentials();
        fs::write(API_SERVER_FLAGS, POLICY_FLAGS).unwrap();
        ["etcd", "kube-apiserver", "kubectl"].into_iter().for_each(|name| daemons.run(name));
        daemons.start_containerd();
        eventually("the API server", api::is_serving);
        ["kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy"]
            .into_iter()
            .for_each(|name| daemons.run(name));
        daemons
    }

    /// The second node, from inside its namespaces. `credentials` are files of the first.
    pub fn join(runtime: Runtime, credentials: &[(PathBuf, Vec<u8>)]) -> Self {
        let daemons = Self::prepare(SECOND, runtime);
        credentials.iter().for_each(|(path, content)| fs::write(path, content).unwrap());
        daemons.start_containerd();
        ["kubectl", "kubelet", "kube-proxy"].into_iter().for_each(|name| daemons.run(name));
        eventually("the API server", api::is_serving);
        daemons
    }

    fn prepare(node: NodeSpec, runtime: Runtime) -> Self {
        prepare_filesystem(node, runtime);
        write_configs(node, runtime);
        Self { node, runtime, has_local_import: OnceLock::new(), running: Mutex::default() }
    }

    fn start_containerd(&self) {
        self.run("containerd");
        eventually("containerd", || succeeds(self.ctr().arg("version")));
        for image in fs::read_dir(provided("CNI_DRAIN_IMAGES")).unwrap() {
            self.import(&image.unwrap().path());
        }
    }

    pub fn import(&self, image: &Path) {
        // From 2.0 an import otherwise goes through a service that would unpack for no platform.
        let has_local = *self.has_local_import.get_or_init(|| {
            succeed(self.ctr().args(["images", "import", "--help"])).contains("--local")
        });
        succeed(
            self.ctr().args(["images", "import"]).args(has_local.then_some("--local")).arg(image),
        );
    }

    fn ctr(&self) -> Command {
        let mut ctr = Command::new("ctr");
        ctr.env("PATH", self.runtime.search_path()).envs([LESS_GC]).arg("--namespace=k8s.io");
        ctr
    }

    pub fn run(&self, name: &'static str) {
        // As on a real node, kubelet has a cgroup of its own: that is how a gate knows its probes.
        let kubelets = format!("kubelet-{}.service", self.node.name);
        let own_cgroup = cgroup().join(if name == "kubelet" { &kubelets } else { "daemons" });
        fs::create_dir_all(&own_cgroup).unwrap();
        let script = format!(
            "echo $$ >{}/cgroup.procs; exec {name} {}",
            own_cgroup.display(),
            arguments(name, self.node).replace('\n', " ")
        );
        let log =
            File::options().create(true).append(true).open(format!("{STATE}/{name}.log")).unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-ec", &script])
            .current_dir(STATE)
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        // The caller's HTTP proxy, for one, must play no part.
        command
            .env_clear()
            .envs([LESS_GC])
            .env("PATH", self.runtime.search_path())
            .env("LD_LIBRARY_PATH", provided("LD_LIBRARY_PATH"));
        self.running.lock().unwrap().insert(name, command.spawn().unwrap());
    }

    /// With these flags in place of those that have it serve admission policies.
    pub fn restart_api_server(&self, flags: &str) {
        self.kill("kube-apiserver");
        fs::write(API_SERVER_FLAGS, flags).unwrap();
        self.run("kube-apiserver");
        eventually("the API server", api::is_serving);
    }

    /// kube-proxy removes the rules of the mode that it had.
    pub fn switch_to_nftables(&self) {
        self.kill("kube-proxy");
        sh(format!("sed -i 's/\"iptables\"/\"nftables\"/' {STATE}/proxy.json"));
        self.run("kube-proxy");
        eventually("kube-proxy on nftables", || {
            sh("nft list tables").contains("kube-proxy")
                && !sh("iptables-save -t nat").contains("KUBE-SERVICES")
        });
    }

    pub fn kill(&self, name: &str) {
        let mut child = self.running.lock().unwrap().remove(name).unwrap();
        shell::signal(&child, Signal::SIGKILL);
        child.wait().unwrap();
    }

    pub fn print_logs(&self) {
        // A crash's cause is far from the end of its log.
        let crashes = "grep -m 1 -A 12 -E '^(fatal error|panic):' *.log";
        let ends = "tail -n 8 kubelet.log containerd.log";
        eprintln!("{}", sh(format!("cd {STATE}; ({crashes} || true; {ends}) | cut -c -300")));
    }
}

fn succeeds(command: &mut Command) -> bool {
    command.output().unwrap().status.success()
}

fn arguments(daemon: &str, NodeSpec { name, ip, .. }: NodeSpec) -> String {
    let controller = "--kubeconfig admin.conf --leader-elect=false --secure-port 0";
    match daemon {
        "etcd" => "--data-dir etcd".to_owned(),
        "kubectl" => format!("proxy --kubeconfig admin.conf --unix-socket {}", api::SOCKET),
        "containerd" => "--config containerd.toml".to_owned(),
        "kube-apiserver" => format!(
            "--etcd-servers http://127.0.0.1:2379 --advertise-address {NODE_IP} --service-cluster-ip-range {SERVICE_RANGE}
             --allow-privileged --authorization-mode Node,RBAC --token-auth-file tokens.csv
             --client-ca-file ca.crt $(cat {API_SERVER_FLAGS})
             --tls-cert-file node.crt --tls-private-key-file node.key --service-account-issuer https://kubernetes.default.svc
             --service-account-key-file node.crt --service-account-signing-key-file node.key
             --kubelet-client-certificate node.crt --kubelet-client-key node.key --kubelet-preferred-address-types InternalIP"
        ),
        // The long grace periods leave a Node object that has no kubelet as a test has made it.
        "kube-controller-manager" => format!(
            "{controller} --root-ca-file ca.crt --service-account-private-key-file node.key --flex-volume-plugin-dir flex
             --node-monitor-grace-period 1h --node-startup-grace-period 1h --node-monitor-period 1s"
        ),
        "kube-scheduler" => controller.to_owned(),
        "kubelet" => format!("--config kubelet.json --kubeconfig {name}.conf --node-ip {ip}"),
        _ => "--config proxy.json".to_owned(),
    }
}

/// Whatever the daemons write lands in this machine's own memory.
fn prepare_filesystem(NodeSpec { name: node, .. }: NodeSpec, runtime: Runtime) {
    let newest = runtime.root().map(|root| root.join("usr/lib/cni"));
    let plugins = newest.unwrap_or_else(|| provided("CNI_DRAIN_CNI_PLUGINS"));
    sh(format!(
        "mkdir {STATE}; cd {STATE}; hostname {node}
        for dir in etc opt var/lib var/log; do
            mkdir -p upper/$dir work/$dir
            mount -t overlay -o lowerdir=/$dir,upperdir={STATE}/upper/$dir,workdir={STATE}/work/$dir overlay /$dir
        done
        for dir in /etc/cni /opt/cni /var/lib/cni /var/lib/containerd /var/lib/kubelet; do mkdir -p $dir; mount -t tmpfs tmpfs $dir; done
        for name in {MACHINE_WIDE_SYSCTLS}; do
            mkdir -p sysctl/${{name%/*}}; cat /proc/sys/$name >sysctl/$name; mount --bind sysctl/$name /proc/sys/$name
        done
        mount --make-rshared /
        rm -f /etc/hosts /etc/resolv.conf; echo '127.0.0.1 localhost' >/etc/hosts; touch /etc/resolv.conf
        mkdir {STATIC_PODS} {CONF_DIR} /opt/cni/bin; cd {}; cp host-local loopback ptp /opt/cni/bin
        ip route add {SERVICE_RANGE} dev uplink",
        plugins.display()
    ));
    if cgroup().join("cgroup.subtree_control").exists() && !cgroup().ends_with("unified") {
        // Under pure v2, only a cgroup with no processes can hand its controllers down to the pods.
        sh(
            "cd /sys/fs/cgroup; mkdir daemons; for pid in $(cat cgroup.procs); do echo $pid >daemons/cgroup.procs || true; done",
        );
    }
    // Each kubelet keeps its pods in a subtree of its own. A new cpuset starts with no CPU.
    sh(format!(
        "cd /sys/fs/cgroup
        if [ -e cgroup.procs ]; then
            for name in $(cat cgroup.controllers); do echo +$name >cgroup.subtree_control; done
            mkdir {node}
        else
            for hierarchy in *; do mkdir $hierarchy/{node}; done
            for file in cpuset.cpus cpuset.mems; do cat cpuset/$file >cpuset/{node}/$file; done
        fi"
    ));
}

fn write_credentials() {
    sh(format!(
        "cd {STATE}; key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl req -x509 $key -keyout ca.key -subj /CN=ca -out ca.crt
        echo subjectAltName=IP:{NODE_IP},IP:10.96.0.1 >names
        openssl req $key -keyout node.key -subj /CN=node | openssl x509 -req -CA ca.crt -CAkey ca.key -extfile names -out node.crt"
    ));
    let mut tokens = String::new();
    let kubelet =
        |node: NodeSpec| (node.name, format!("system:node:{}", node.name), "system:nodes");
    for (file, user, group) in
        [("admin", "admin".to_owned(), "system:masters"), kubelet(FIRST), kubelet(SECOND)]
    {
        let token = format!("{:x}", fastrand::u128(..));
        tokens += &format!("{token},{user},{user},{group}\n");
        let cluster = json!({"server": format!("https://{NODE_IP}:6443"), "certificate-authority": format!("{STATE}/ca.crt")});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        });
        fs::write(format!("{STATE}/{file}.conf"), config.to_string()).unwrap();
    }
    fs::write(format!("{STATE}/tokens.csv"), tokens).unwrap();
}

fn write_configs(node: NodeSpec, runtime: Runtime) {
    let version = if runtime.root().is_some() { "1.1.0" } else { "1.0.0" };
    let ipam = json!({"type": "host-local", "ranges": [[{"subnet": format!("{}/22", node.pods)}]], "routes": [{"dst": "0.0.0.0/0"}]});
    fs::write(
        CONFLIST,
        json!({"cniVersion": version, "name": "lab", "plugins": [{"type": "ptp", "ipam": ipam}]})
            .to_string(),
    )
    .unwrap();

    // The OOM scores and the file limit are what a machine without CAP_SYS_RESOURCE allows.
    let containerd = "version = 2
        [plugins.'io.containerd.grpc.v1.cri']
        sandbox_image = 'localhost/pause:test'
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = { bin_dir = '/opt/cni/bin', conf_dir = '/etc/cni/net.d' }";
    // With local storage isolation, a starting kubelet writes a map that its status loop reads
    // unlocked, and now and then dies of that (kubernetes/kubernetes#119637).
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "staticPodPath": STATIC_PODS, "cgroupRoot": format!("/{}", node.name),
        "cgroupDriver": "cgroupfs", "oomScoreAdj": 0, "maxOpenFiles": 4096, "failSwapOn": false, "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins", "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"}, "localStorageCapacityIsolation": false,
        "authentication": {"anonymous": {"enabled": false}, "x509": {"clientCAFile": format!("{STATE}/ca.crt")}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
    });
    // The zeros keep kube-proxy off the machine's conntrack sysctls.
    let proxy = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": ADMIN_CONFIG}, "mode": "iptables", "clusterCIDR": POD_RANGE, "oomScoreAdj": 0,
        "conntrack": {"maxPerCore": 0, "min": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    });
    for (file, text) in [
        ("containerd.toml", containerd.to_owned()),
        ("kubelet.json", kubelet.to_string()),
        ("proxy.json", proxy.to_string()),
    ] {
        fs::write(format!("{STATE}/{file}"), text).unwrap();
    }
}
