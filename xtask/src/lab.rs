//! Runs the programs of the harness in `tests/` as root, and tells them where everything is.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{anyhow, ensure};
use serde_json::json;
use xshell::{Cmd, Shell, cmd};

use crate::{
    arch::Arch,
    binaries::{self, KUBECTL_PLUGIN, PRODUCT},
    image,
    third_party::{self, Cluster, NEWEST_SUITE, Witnesses},
    tools,
};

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
        let cni_plugins = third_party::cni_plugins(sh)?;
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
        let Witnesses { root, debian, node_modules, go_peer } = third_party::witnesses(sh)?;
        self.provide("CNI_DRAIN_DEBIAN", debian);
        self.provide("CNI_DRAIN_NODE_MODULES", node_modules);
        self.provide("CNI_DRAIN_GO_PEER", go_peer);
        self.provide("CNI_DRAIN_WITNESSES", root.clone());
        self.provide("CNI_DRAIN_DYNAMIC_PLUGIN", binaries::for_tests(sh, "--bin", PRODUCT[0])?);
        self.use_programs_in(&root);
        Ok(self)
    }

    /// Enough for a Kubernetes of one or two nodes.
    pub fn cluster(sh: &'a Shell) -> anyhow::Result<Self> {
        let mut lab = Self::namespaces(sh)?.with_witnesses()?;
        let Cluster { daemons, kubernetes, others } = third_party::cluster(sh)?;
        lab.use_programs_in(&daemons);
        lab.path.insert(0, kubernetes);
        lab.path.extend(others);
        lab.path
            .extend(binaries::for_tests(sh, "--bin", KUBECTL_PLUGIN)?.parent().map(Path::to_owned));
        lab.provide("CNI_DRAIN_IMAGES", test_images(sh, &daemons)?);
        match third_party::newest_runtime(sh) {
            Ok(root) => lab.provide("CNI_DRAIN_NEWEST_RUNTIME", root),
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
        self.tests(name, filter)?.run().map_err(|_| anyhow!("a {name} test failed"))
    }

    pub fn run(&self, program: &Path, args: &[String]) -> anyhow::Result<()> {
        self.command(program, args)?.run().map_err(|_| anyhow!("{} failed", program.display()))
    }

    pub fn tests(&self, name: &str, filter: &[String]) -> anyhow::Result<Cmd<'a>> {
        let (sh, tests) = (self.sh, binaries::for_tests(self.sh, "--test", name)?);
        // A filter that matches nothing would pass.
        for wanted in filter.iter().filter(|wanted| !wanted.starts_with('-')) {
            let matches = cmd!(sh, "{tests} --list {wanted}").read()?;
            ensure!(matches.contains(": test"), "the {name} layer has no test named {wanted}");
        }
        self.command(&tests, &[&[format!("--test-threads={TESTS_AT_ONCE}")], filter].concat())
    }

    fn command(&self, program: &Path, args: &[String]) -> anyhow::Result<Cmd<'a>> {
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
        Ok(tools::as_root(self.sh)?.args(assignments).arg(program).args(args).quiet())
    }
}

/// A directory with the product's image and those of the test pods.
fn test_images(sh: &Shell, daemons: &Path) -> anyhow::Result<PathBuf> {
    let images = sh.create_dir("target/test-images")?;
    sh.copy_file(image::product(sh, &[Arch::native()?])?, &images)?;

    let root = sh.create_temp_dir()?;
    let root = root.path();
    let _libraries =
        sh.push_env("LD_LIBRARY_PATH", std::env::join_paths(tools::library_dirs(daemons))?);
    binaries::copy_busybox(sh, &third_party::busybox(daemons)?, root)?;
    binaries::copy_with_libraries(sh, &daemons.join("usr/sbin/nginx"), root)?;
    binaries::copy_with_libraries(sh, &binaries::for_tests(sh, "--bin", "workload")?, root)?;
    sh.copy_file("tests/fixtures/nginx.conf", sh.create_dir(root.join("etc"))?)?;
    let workload = root.join("bin/workload");
    sh.write_file(root.join("www/body"), cmd!(sh, "{workload} body").quiet().output()?.stdout)?;
    sh.write_file(root.join("www/index.html"), "ok\n")?;

    let nginx = ["nginx", "-e", "stderr", "-c", "/etc/nginx.conf"];
    for (name, run) in [
        ("pause", json!({"Entrypoint": ["workload", "pause"]})),
        ("workload", json!({"Cmd": ["workload", "serve"]})),
        ("nginx-graceful", json!({"Cmd": nginx, "StopSignal": "SIGQUIT"})),
        ("nginx-abrupt", json!({"Cmd": nginx})),
    ] {
        let archive = images.join(name).with_extension("tar");
        image::write(root, &format!("localhost/{name}:test"), run, &archive)?;
    }
    Ok(images)
}
