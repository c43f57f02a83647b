//! What a node's daemons are given, and the traps in running them on somebody's own machine.

use std::fs;

use serde_json::json;

use super::{
    api,
    node::{
        ADMIN_CONFIG, API_SERVER_FLAGS, CONF_DIR, CONFLIST, FIRST, NODE_IP, NodeSpec, Runtime,
        SECOND, STATE, STATIC_PODS,
    },
};
use crate::{
    cgroup,
    shell::{provided, sh},
};

const POD_RANGE: &str = "10.244.0.0/21";
const SERVICE_RANGE: &str = "10.96.0.0/16";

/// kubelet writes these, and they belong to the whole machine.
const MACHINE_WIDE_SYSCTLS: &str = "vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys kernel/keys/root_maxbytes";

pub fn arguments(daemon: &str, NodeSpec { name, ip, .. }: NodeSpec) -> String {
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
pub fn prepare_filesystem(NodeSpec { name: node, .. }: NodeSpec, runtime: Runtime) {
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

pub fn write_credentials() {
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

pub fn write_configs(node: NodeSpec, runtime: Runtime) {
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
