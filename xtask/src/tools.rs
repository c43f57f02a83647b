//! Gets the programs that the commands need, and says what it gets.
//!
//! Small command-line tools are installed with apt. Daemons, kernels and QEMU are only unpacked
//! into the cache, because installing them would start services or remove other packages.

use std::{
    env, fmt,
    path::{Path, PathBuf},
    sync::Once,
};

use xshell::{Cmd, Shell, cmd};

/// Something that this machine cannot provide. A test layer that meets it is skipped.
#[derive(Debug)]
pub struct Unavailable(pub String);

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn unavailable(reason: impl Into<String>) -> anyhow::Error {
    anyhow::Error::msg(Unavailable(reason.into()))
}

pub fn cache(name: &str) -> PathBuf {
    let home = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("cni-drain").join(name)
}

/// `PATH`, with the directories that only root usually has.
pub fn search_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .collect()
}

pub fn which(program: &str) -> Option<PathBuf> {
    search_path().into_iter().map(|dir| dir.join(program)).find(|path| path.is_file())
}

/// A command line that runs as root. `env` takes variables first, which sudo would drop.
pub fn as_root(sh: &Shell) -> anyhow::Result<Cmd<'_>> {
    if nix::unistd::geteuid().is_root() {
        return Ok(cmd!(sh, "env"));
    }
    static ANNOUNCED: Once = Once::new();
    ANNOUNCED.call_once(|| {
        eprintln!("xtask: using sudo, to install packages, make namespaces and load eBPF")
    });
    let sudo = which("sudo").ok_or_else(|| unavailable("this needs root, and there is no sudo"))?;
    cmd!(sh, "{sudo} true")
        .quiet()
        .run()
        .map_err(|_| unavailable("this needs root, and sudo refused"))?;
    Ok(cmd!(sh, "{sudo} env"))
}

/// Installs the package of each program that is missing.
pub fn install(sh: &Shell, programs: &[(&str, &str)]) -> anyhow::Result<()> {
    let missing: Vec<_> = programs
        .iter()
        .filter(|(program, _)| which(program).is_none())
        .map(|&(_, package)| package)
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("xtask: installing {}", missing.join(", "));
    require_packages(sh, &missing)?;
    let apt = [
        "DEBIAN_FRONTEND=noninteractive",
        "apt-get",
        "install",
        "-qq",
        "--yes",
        "--no-install-recommends",
        "--no-remove",
    ];
    Ok(as_root(sh)?.args(apt).args(missing).quiet().ignore_stdout().run()?)
}

/// Unpacks the packages, and the libraries of theirs that this machine lacks, under one root.
pub fn unpack(sh: &Shell, name: &str, packages: &[&str]) -> anyhow::Result<PathBuf> {
    once(sh, name, packages, |root| {
        require_packages(sh, packages)?;
        let plan =
            cmd!(sh, "apt-get install --simulate --no-install-recommends {packages...}").read()?;
        let planned = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        let libraries =
            planned.filter(|package| package.starts_with("lib") && !packages.contains(package));
        let downloads = sh.create_temp_dir()?;
        let _inside = sh.push_dir(downloads.path());
        cmd!(sh, "apt-get download -qq -o APT::Sandbox::User=root {packages...} {libraries...}")
            .quiet()
            .run()?;
        extract_all(sh, root)
    })
}

/// Unpacks each `.deb` in the shell's directory.
pub fn extract_all(sh: &Shell, root: &Path) -> anyhow::Result<()> {
    sh.create_dir(root)?;
    for deb in sh.read_dir(".")?.iter().filter(|path| path.extension() == Some("deb".as_ref())) {
        cmd!(sh, "dpkg-deb --extract {deb} {root}").quiet().run()?;
    }
    Ok(())
}

/// Makes a conda-forge environment, for what Debian does not package.
pub fn conda(sh: &Shell, name: &str, specs: &[&str]) -> anyhow::Result<PathBuf> {
    once(sh, name, specs, |root| {
        install(sh, &[("micromamba", "micromamba")]).map_err(|_| {
            unavailable(format!("{name} comes from conda-forge: put micromamba on PATH"))
        })?;
        let options =
            ["--quiet", "--yes", "--no-deps", "--override-channels", "--channel", "conda-forge"];
        Ok(cmd!(sh, "micromamba create {options...} --prefix {root} {specs...}").quiet().run()?)
    })
}

/// The `node_modules` with packages from npm. None of their scripts is run.
pub fn npm(sh: &Shell, name: &str, specs: &[&str]) -> anyhow::Result<PathBuf> {
    let root = once(sh, name, specs, |root| {
        install(sh, &[("npm", "npm")])?;
        let options = ["--silent", "--ignore-scripts", "--no-audit", "--no-fund", "--no-save"];
        Ok(cmd!(sh, "npm install {options...} --prefix {root} {specs...}").quiet().run()?)
    })?;
    Ok(root.join("node_modules"))
}

pub fn kubernetes(sh: &Shell) -> anyhow::Result<PathBuf> {
    let specs = ["kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34"];
    Ok(conda(sh, "kubernetes", &specs)?.join("bin"))
}

pub fn helm(sh: &Shell) -> anyhow::Result<PathBuf> {
    which("helm").map_or_else(|| Ok(conda(sh, "helm", &["kubernetes-helm"])?.join("bin/helm")), Ok)
}

/// Fills a directory of the cache, unless it was filled to the end for the same `contents`.
pub fn once(
    sh: &Shell,
    name: &str,
    contents: &[&str],
    fill: impl FnOnce(&Path) -> anyhow::Result<()>,
) -> anyhow::Result<PathBuf> {
    let (root, wanted) = (cache(name), contents.join(", "));
    let receipt = root.join(".complete");
    if sh.read_file(&receipt).ok().as_ref() != Some(&wanted) {
        eprintln!("xtask: putting {wanted} in {}", root.display());
        sh.remove_path(&root)?;
        fill(&root)?;
        sh.write_file(receipt, wanted)?;
    }
    Ok(root)
}

pub fn update_package_lists(sh: &Shell) -> anyhow::Result<()> {
    static UPDATED: Once = Once::new();
    which("apt-get").ok_or_else(|| unavailable("this needs Debian or Ubuntu, for apt-get"))?;
    let update = as_root(sh)?.args(["apt-get", "update", "-qq"]).quiet();
    // One broken source of the user's own should not stop us. A list that is missing shows later.
    UPDATED.call_once(|| drop(update.run()));
    Ok(())
}

pub fn has_package(sh: &Shell, package: &str) -> bool {
    cmd!(sh, "apt-cache show {package}").ignore_stderr().read().is_ok_and(|entry| !entry.is_empty())
}

fn require_packages(sh: &Shell, packages: &[&str]) -> anyhow::Result<()> {
    update_package_lists(sh)?;
    packages
        .iter()
        .find(|package| !has_package(sh, package))
        .map_or(Ok(()), |package| Err(unavailable(format!("apt has no package {package}"))))
}

/// The directories under an unpacked root that hold libraries, for `LD_LIBRARY_PATH`.
pub fn library_dirs(root: &Path) -> [PathBuf; 2] {
    ["lib", "usr/lib"].map(|dir| root.join(dir).join(format!("{}-linux-gnu", env::consts::ARCH)))
}

/// A cargo subcommand from its crate. It is built without optimisation, because it only runs others.
pub fn cargo_tool(sh: &Shell, name: &str, version: &str) -> anyhow::Result<PathBuf> {
    let root = once(sh, name, &[&format!("{name} {version}")], |root| {
        Ok(cmd!(sh, "cargo install {name}@{version} --locked --debug --root {root}").run()?)
    })?;
    Ok(root.join("bin").join(name))
}
