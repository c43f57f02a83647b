//! Gets what the harness in `tests/` needs, and runs its programs as root.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use serde_json::json;
use xshell::{Shell, cmd};

use crate::{
    arch::Arch,
    binaries::{self, KUBECTL_PLUGIN, PRODUCT},
    image, suite, tools,
};

/// The Debian suite that has containerd 2 and CNI plugins that speak spec 1.1.0.
const NEWEST_SUITE: &str = "forky";

/// The tests mostly wait, so more of them run at once than there may be cores.
const TESTS_AT_ONCE: usize = 4;

pub struct Lab<'a> {
    sh: &'a Shell,
    /// Where `cni-drain` and `drain-agent` are.
    pub product: PathBuf,
    pub cni_plugins: PathBuf,
    /// How this lab falls short of the usual one.
    pub caveat: Option<String>,
    path: Vec<PathBuf>,
    libraries: Vec<PathBuf>,
    variables: Vec<(&'static str, OsString)>,
}

impl<'a> Lab<'a> {
    /// Enough for pods made of namespaces and the reference plugins.
    pub fn namespaces(sh: &'a Shell) -> anyhow::Result<Self> {
        tools::install(
            sh,
            &[
                ("ethtool", "ethtool"),
                ("ip", "iproute2"),
                ("nft", "nftables"),
                ("unshare", "util-linux"),
            ],
        )?;
        let cni_plugins =
            tools::unpack(sh, "cni-plugins", &["containernetworking-plugins"])?.join("usr/lib/cni");
        Ok(Self {
            sh,
            product: binaries::product(sh)?,
            cni_plugins,
            caveat: None,
            path: tools::search_path(),
            libraries: Vec::new(),
            variables: Vec::new(),
        })
    }

    /// Also the programs that some tests use as witnesses and as clients.
    pub fn with_witnesses(mut self) -> anyhow::Result<Self> {
        let sh = self.sh;
        if tools::which("bpftool").is_none() {
            tools::update_package_lists(sh)?;
            // Ubuntu builds it for each kernel.
            let for_kernel = format!("linux-tools-{}", cmd!(sh, "uname -r").read()?);
            tools::install(
                sh,
                &[(
                    "bpftool",
                    if tools::has_package(sh, "bpftool") { "bpftool" } else { &for_kernel },
                )],
            )?;
        }
        tools::install(sh, &[("curl", "curl"), ("openssl", "openssl"), ("strace", "strace")])?;
        let root = tools::unpack(
            sh,
            "witnesses",
            &["libfaketime", "nghttp2-client", "nghttp2-server", "prometheus"],
        )?;
        let programs = [
            "base-files",
            "curl",
            "dash",
            "haproxy",
            "node-ws",
            "nodejs",
            "pgbouncer",
            "postgresql-17",
            "python3",
            "python3-grpcio",
            "python3-grpclib",
        ];
        let debian = suite::unpack_root(sh, "programs", Arch::native()?, &programs)?;
        self.variables.push(("CNI_DRAIN_DEBIAN", debian.into()));
        let grpc_js = tools::npm(sh, "grpc-js", "@grpc/grpc-js@1.14.7")?;
        self.variables.push(("CNI_DRAIN_NODE_MODULES", grpc_js.into()));
        self.variables.push(("CNI_DRAIN_WITNESSES", root.clone().into()));
        self.provide("CNI_DRAIN_DYNAMIC_PLUGIN", binaries::for_tests(sh, "--bin", PRODUCT[0])?);
        self.use_programs_in(&root);
        Ok(self)
    }

    /// Enough for a Kubernetes of one or two nodes.
    pub fn cluster(sh: &'a Shell) -> anyhow::Result<Self> {
        let mut lab = Self::namespaces(sh)?.with_witnesses()?;
        tools::install(sh, &[("iptables", "iptables"), ("conntrack", "conntrack")])?;
        let daemons = tools::unpack(
            sh,
            "daemons",
            &["busybox-static", "containerd", "etcd-server", "nginx", "runc"],
        )?;
        let helm = tools::helm(sh)?.parent().context("helm has no directory")?.to_owned();
        lab.use_programs_in(&daemons);
        lab.path.insert(0, tools::kubernetes(sh)?);
        lab.path.push(helm);
        lab.path.push(tools::conda(sh, "coredns", &["coredns"])?.join("bin"));
        lab.path.push(tools::conda(sh, "kustomize", &["kustomize"])?.join("bin"));
        lab.path
            .extend(binaries::for_tests(sh, "--bin", KUBECTL_PLUGIN)?.parent().map(Path::to_owned));
        lab.variables.push(("CNI_DRAIN_IMAGES", test_images(sh, &daemons)?.into()));
        match newest_runtime(sh) {
            Ok(root) => lab.variables.push(("CNI_DRAIN_NEWEST_RUNTIME", root.into())),
            Err(error) => {
                let caveat = format!(
                    "only on this machine's own containerd, as {NEWEST_SUITE}'s cannot be had: {error:#}"
                );
                eprintln!("xtask: the tests run {caveat}");
                lab.caveat = Some(caveat);
            }
        }
        Ok(lab)
    }

    pub fn provide(&mut self, variable: &'static str, path: PathBuf) {
        self.variables.push((variable, path.into()));
    }

    /// In place of the debug build.
    pub fn use_released_kubectl_plugin(&mut self) -> anyhow::Result<()> {
        self.path.insert(0, binaries::statically(self.sh, Arch::native()?, &[KUBECTL_PLUGIN])?);
        Ok(())
    }

    fn use_programs_in(&mut self, root: &Path) {
        self.path.splice(..0, ["usr/bin", "usr/sbin"].map(|dir| root.join(dir)));
        self.libraries.extend(tools::library_dirs(root));
    }

    pub fn run_tests(&self, name: &str, filter: &[String]) -> anyhow::Result<()> {
        let (sh, tests) = (self.sh, binaries::for_tests(self.sh, "--test", name)?);
        // A filter that matches nothing would pass.
        for wanted in filter.iter().filter(|wanted| !wanted.starts_with('-')) {
            let matches = cmd!(sh, "{tests} --list {wanted}").read()?;
            ensure!(matches.contains(": test"), "the {name} layer has no test named {wanted}");
        }
        self.run(&tests, &[&[format!("--test-threads={TESTS_AT_ONCE}")], filter].concat())
    }

    pub fn run(&self, program: &Path, args: &[String]) -> anyhow::Result<()> {
        let own = [
            ("PATH", std::env::join_paths(&self.path)?),
            ("LD_LIBRARY_PATH", std::env::join_paths(&self.libraries)?),
            ("CNI_DRAIN_BINARIES", self.product.clone().into()),
            ("CNI_DRAIN_CNI_PLUGINS", self.cni_plugins.clone().into()),
        ];
        let passed_on = ["CNI_DRAIN_CONFLISTS", "CNI_DRAIN_SOAK"]
            .into_iter()
            .filter_map(|name| Some((name, std::env::var_os(name)?)));
        let variables = own.into_iter().chain(self.variables.clone()).chain(passed_on);
        let assignments = variables
            .map(|(name, value)| OsString::from_iter([OsString::from(name), "=".into(), value]));
        let command = tools::as_root(self.sh)?.args(assignments).arg(program).args(args).quiet();
        command.run().map_err(|_| anyhow::anyhow!("{} failed", program.display()))
    }
}

fn newest_runtime(sh: &Shell) -> anyhow::Result<PathBuf> {
    let packages = ["containerd", "containernetworking-plugins"];
    let root = suite::unpack(sh, "newest-runtime", NEWEST_SUITE, &packages)?;
    // They may need a newer C library than this machine has.
    for (program, args) in [("usr/bin/containerd", &["--version"][..]), ("usr/lib/cni/ptp", &[])] {
        sh.cmd(root.join(program)).args(args).quiet().output()?;
    }
    Ok(root)
}

pub fn busybox(root: &Path) -> anyhow::Result<PathBuf> {
    ["bin/busybox", "usr/bin/busybox"]
        .into_iter()
        .map(|path| root.join(path))
        .find(|path| path.exists())
        .context("no busybox")
}

/// A directory with the product's image and those of the test pods.
fn test_images(sh: &Shell, daemons: &Path) -> anyhow::Result<PathBuf> {
    let images = sh.create_dir("target/test-images")?;
    sh.copy_file(image::product(sh, &[Arch::native()?])?, &images)?;

    let root = sh.create_temp_dir()?;
    let root = root.path();
    let _libraries =
        sh.push_env("LD_LIBRARY_PATH", std::env::join_paths(tools::library_dirs(daemons))?);
    binaries::copy_busybox(sh, &busybox(daemons)?, root)?;
    binaries::copy_with_libraries(sh, &daemons.join("usr/sbin/nginx"), root)?;
    binaries::copy_with_libraries(sh, &binaries::for_tests(sh, "--bin", "workload")?, root)?;
    sh.copy_file("tests/fixtures/nginx.conf", sh.create_dir(root.join("etc"))?)?;
    let workload = root.join("bin/workload");
    sh.write_file(root.join("www/body"), cmd!(sh, "{workload} body").quiet().output()?.stdout)?;
    sh.write_file(root.join("www/index.html"), "ok\n")?;

    for (name, run) in [
        ("pause", json!({"Entrypoint": ["workload", "pause"]})),
        ("workload", json!({"Cmd": ["workload", "serve"]})),
        (
            "nginx-graceful",
            json!({"Cmd": ["nginx", "-e", "stderr", "-c", "/etc/nginx.conf"], "StopSignal": "SIGQUIT"}),
        ),
        ("nginx-abrupt", json!({"Cmd": ["nginx", "-e", "stderr", "-c", "/etc/nginx.conf"]})),
    ] {
        image::write(
            root,
            &format!("localhost/{name}:test"),
            run,
            &images.join(name).with_extension("tar"),
        )?;
    }
    Ok(images)
}
