//! Which scenarios run on which of Debian's kernels.

use std::path::{Path, PathBuf};

use anyhow::Context;
use xshell::{Shell, TempDir, cmd};

use crate::{
    arch::Arch,
    binaries::{self, PRODUCT},
    lab::Lab,
    suite, third_party,
    tools::{self, unavailable},
    vm::{Guest, qemu, run},
};

/// Each with the scenarios that only it runs: the first has no tcx, and the second has devices that
/// the build machine may lack.
const SERIES: [(&str, &[&str]); 2] = [
    (
        "6.1",
        &[
            "filters::a_pod_or_its_runtime",
            "filters::beside_an_ingress",
            "stranded::behind_a_firewall",
            "gate_port::",
            "old_kernels::with_no_bpf_loop",
        ],
    ),
    ("6.12", &["datapaths::netkit::", "datapaths::ipvlan::"]),
];

/// Each with its suite, its package and its one scenario. The second's verifier, like that of later
/// 6.18 kernels, prunes far fewer paths than the others'. It comes without modules.
const FROM_OTHER_SUITES: [(&str, &str, &str, &str); 2] = [
    ("5.10", "bullseye", "linux-image-5.10.0-32", "old_kernels::linux_5_10"),
    ("7.0", "trixie-backports", "linux-binary-7.0.13+deb13", "verifier::the_filters"),
];

const WITHOUT_MODULES: &[&str] = &["doctor::a_kernel_without_tcp_diag"];

const SCENARIOS: [&str; 24] = [
    "verifier::",
    "goaway::",
    "insertions::",
    "proxy_header::",
    "shifter::",
    "streams::",
    "cost::",
    "connections::",
    "filters::while_they_are_bypassed",
    "monitoring::",
    "rewrite::",
    "fallback_sleep::a_hook_is_a_sleep",
    "count::flows_are_counted",
    "count::reconciling_finds_sockets",
    "half_closed::a_peer_that_only_writes",
    "late::",
    "mptcp::what_is_delivered",
    "reset::the_same_behind_a_redirect",
    "shield::writes_that_a_sidecar",
    "hold::a_download_survives_del",
    "reset::a_reader_with_a_zero_window",
    "reset::a_half_closed_client",
    "shield::small_writes",
    "shield::a_half_closed_server",
];

/// The programs that the scenarios call. busybox's own shell would prefer its applets to them.
const TOOLS: [&str; 7] = ["sh", "ethtool", "ip", "ss", "tc", "nft", "unshare"];
const CNI_PLUGINS: [&str; 3] = ["host-local", "ipvlan", "ptp"];

/// A `filter` takes the place of the usual scenarios.
pub fn test(sh: &Shell, filter: &[String]) -> anyhow::Result<()> {
    let (lab, arch) = (Lab::namespaces(sh)?, Arch::native()?);
    let tests = binaries::for_tests(sh, "--test", "node")?;
    let mut guests = Vec::new();
    let mut add = |series: &str, kernel: PathBuf, without_modules, scenarios: Vec<String>| {
        let root = guest_root(sh, &lab, &tests)?;
        let name = format!("Linux {series}");
        guests.push(Guest { name, arch, kernel, without_modules, scenarios, root });
        anyhow::Ok(())
    };
    for (series, own) in SERIES {
        let usual = SCENARIOS.iter().chain(own).map(|&name| name.to_owned());
        let scenarios = if filter.is_empty() { usual.collect() } else { filter.into() };
        add(series, kernel(sh, series)?, WITHOUT_MODULES, scenarios)?;
    }
    if filter.is_empty() {
        for (series, suite, package, scenario) in FROM_OTHER_SUITES {
            let package = format!("{package}-cloud-{}", arch.name());
            let kernel = suite::unpack(sh, &format!("linux-{series}"), suite, &[&package])?;
            add(series, kernel, &[], vec![scenario.to_owned()])?;
        }
    }
    run(sh, &guests, &tests)
}

/// Runs tests of the release layer on a kernel that accepts the earlier releases' filters.
pub fn test_release(
    sh: &Shell,
    lab: &Lab,
    released: &Path,
    scenarios: Vec<String>,
) -> anyhow::Result<()> {
    let tests = binaries::for_tests(sh, "--test", "release")?;
    let root = guest_root(sh, lab, &tests)?;
    let (to, stored) = (root.path(), sh.current_dir().join("tests/release/stored"));
    binaries::copy_with_libraries(sh, &tools::which("bpftool").context("no bpftool")?, to)?;
    let programs = sh.create_dir(to.join("release"))?;
    cmd!(sh, "cp --recursive {released}/bin {programs}").quiet().run()?;
    cmd!(sh, "cp --recursive --parents {stored} {to}").quiet().run()?;
    let (name, arch, kernel) = ("Linux 6.12".to_owned(), Arch::native()?, kernel(sh, "6.12")?);
    run(sh, &[Guest { name, arch, kernel, without_modules: &[], scenarios, root }], &tests)
}

/// The product, the tests and the programs that they call, from this machine.
fn guest_root(sh: &Shell, lab: &Lab, tests: &Path) -> anyhow::Result<TempDir> {
    let root = sh.create_temp_dir()?;
    let ours = PRODUCT.map(|name| lab.product.join(name)).into_iter().chain([tests.to_owned()]);
    let plugins = CNI_PLUGINS.map(|name| lab.cni_plugins.join(name));
    let busybox = third_party::busybox(&qemu(sh, Arch::native()?)?)?;
    let others = TOOLS.into_iter().filter_map(tools::which).chain([busybox]);
    for program in ours.chain(plugins).chain(others) {
        binaries::copy_with_libraries(sh, &program, root.path())?;
    }
    Ok(root)
}

/// With Debian 13's kernel and programs, whatever this machine is.
pub fn test_arm64(sh: &Shell) -> anyhow::Result<()> {
    let arch = Arch::Arm64;
    let packages = [
        "busybox-static",
        "containernetworking-plugins",
        "dash",
        "ethtool",
        "iproute2",
        "linux-image-cloud-arm64",
        "nftables",
        "util-linux",
    ];
    let debian = suite::unpack_root(sh, "arm64", arch, &packages)?;
    let built = binaries::statically(sh, arch, &PRODUCT)?;
    let build = arch.cross_build(sh)?.args(["--release", "--package=drain-tests", "--test=node"]);
    let tests = binaries::executable(build, &[], "node")?;

    let root = sh.create_temp_dir()?;
    let (bin, lib) = (sh.create_dir(root.path().join("bin"))?, root.path().join("lib"));
    for program in PRODUCT.map(|name| built.join(name)).iter().chain([&tests]) {
        sh.copy_file(program, &bin)?;
    }
    for name in TOOLS.into_iter().chain(CNI_PLUGINS).chain(["busybox"]) {
        let places = ["usr/bin", "usr/sbin", "usr/lib/cni"].map(|dir| debian.join(dir).join(name));
        let found = places.iter().find(|path| path.exists());
        let found = found.with_context(|| format!("Debian's packages have no {name}"))?;
        sh.copy_file(found, bin.join(name))?;
    }
    cmd!(sh, "cp --archive {debian}/usr/lib/aarch64-linux-gnu {lib}").quiet().run()?;
    let guest = Guest {
        name: "arm64".to_owned(),
        arch,
        kernel: debian,
        without_modules: WITHOUT_MODULES,
        scenarios: SCENARIOS.map(str::to_owned).into(),
        root,
    };
    run(sh, &[guest], &tests)
}

/// The newest cloud kernel of a series, unpacked.
fn kernel(sh: &Shell, series: &str) -> anyhow::Result<PathBuf> {
    let name = format!("linux-{series}");
    if tools::cache(&name).join(".complete").exists() {
        return Ok(tools::cache(&name));
    }
    tools::update_package_lists(sh)?;
    let pattern = format!(
        r"^linux-image-{}\.[0-9].*-cloud-{}$",
        series.replace('.', r"\."),
        Arch::native()?.name()
    );
    let found = cmd!(sh, "apt-cache search --names-only {pattern}").read()?;
    let numbers = |package: &&str| {
        package
            .split(|c: char| !c.is_ascii_digit())
            .filter_map(|part| part.parse().ok())
            .collect::<Vec<u32>>()
    };
    let newest = found.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
    let missing = || unavailable(format!("apt has no Linux {series} cloud kernel; Debian 12 has"));
    tools::unpack(sh, &name, &[newest.ok_or_else(missing)?])
}
