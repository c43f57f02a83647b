//! Runs the daemons of a node.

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

use super::{
    NODE, api,
    config::{arguments, prepare_filesystem, write_configs, write_credentials},
};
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

pub const API_SERVER_FLAGS: &str = "/run/cluster/apiserver.flags";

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
    pub(super) fn root(self) -> Option<PathBuf> {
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
        fs::write(API_SERVER_FLAGS, policy_flags("v1beta1")).unwrap();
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
        ctr.env("PATH", self.runtime.search_path()).arg("--namespace=k8s.io");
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

    /// This API server stores policies of either version, but can only enforce them as v1beta1.
    pub fn serve_policies_as(&self, version: &str) {
        let off = " --disable-admission-plugins MutatingAdmissionPolicy";
        let enforcement = if version == "v1beta1" { "" } else { off };
        self.restart_api_server(&(policy_flags(version) + enforcement));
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

fn policy_flags(version: &str) -> String {
    let gate = "--feature-gates MutatingAdmissionPolicy=true";
    format!("{gate} --runtime-config admissionregistration.k8s.io/{version}=true")
}

fn succeeds(command: &mut Command) -> bool {
    command.output().unwrap().status.success()
}
