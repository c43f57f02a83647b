//! Boots Debian's kernels under QEMU, with pure cgroup v2, and runs the core scenarios there.

use std::{
    collections::HashMap,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, ensure};
use xshell::{Shell, TempDir, cmd};

use crate::{
    arch::Arch,
    binaries::{self, PRODUCT},
    lab::{self, Lab},
    suite,
    tools::{self, unavailable},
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
        ],
    ),
    ("6.12", &["datapaths::netkit::", "datapaths::ipvlan::"]),
];

const SCENARIOS: [&str; 23] = [
    "verifier::",
    "goaway::",
    "insertions::",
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

/// It runs before the modules are loaded, on a kernel that then has no sock_diag for TCP.
const WITHOUT_MODULES: &str = "doctor::a_kernel_without_tcp_diag";

const MODULES: [&str; 15] = [
    "sch_htb",
    "ipvlan",
    "nft_numgen",
    "crc32c_generic",
    "tcp_diag",
    "veth",
    "sch_ingress",
    "cls_bpf",
    "nft_chain_nat",
    "nft_ct",
    "nft_masq",
    "nft_nat",
    "nft_redir",
    "nf_conntrack_netlink",
    "mptcp_diag",
];

/// QEMU translates a program anew for each address that it is loaded at, and is slow at the
/// indirect jumps of the mitigations.
const FOR_EMULATION: &str = "norandmaps mitigations=off";

const PASSED: &str = "the scenarios passed";

/// The programs that the scenarios call. busybox's own shell would prefer its applets to them.
const TOOLS: [&str; 7] = ["sh", "ethtool", "ip", "ss", "tc", "nft", "unshare"];
const CNI_PLUGINS: [&str; 3] = ["host-local", "ipvlan", "ptp"];

/// A machine to boot. `root` has its programs in `bin/`, and their libraries.
struct Guest {
    name: String,
    arch: Arch,
    kernel: PathBuf,
    scenarios: Vec<String>,
    root: TempDir,
}

/// A `filter` takes the place of the usual scenarios.
pub fn test(sh: &Shell, filter: &[String]) -> anyhow::Result<()> {
    let (lab, arch) = (Lab::namespaces(sh)?, Arch::native()?);
    let tests = binaries::from_harness(sh, "--test", "node")?;
    let mut guests = Vec::new();
    for (series, own) in SERIES {
        let root = sh.create_temp_dir()?;
        let ours = PRODUCT.map(|name| lab.product.join(name)).into_iter().chain([tests.clone()]);
        let plugins = CNI_PLUGINS.map(|name| lab.cni_plugins.join(name));
        for program in ours.chain(plugins).chain(TOOLS.into_iter().filter_map(tools::which)) {
            binaries::copy_with_libraries(sh, &program, root.path())?;
        }
        binaries::copy_with_libraries(sh, &lab::busybox(&qemu(sh, arch)?)?, root.path())?;
        let usual = SCENARIOS.iter().chain(own).map(|&name| name.to_owned());
        guests.push(Guest {
            name: format!("Linux {series}"),
            arch,
            kernel: kernel(sh, series)?,
            scenarios: if filter.is_empty() { usual.collect() } else { filter.into() },
            root,
        });
    }
    run(sh, &guests, &tests)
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
        sh.copy_file(
            found.with_context(|| format!("Debian's packages have no {name}"))?,
            bin.join(name),
        )?;
    }
    cmd!(sh, "cp --archive {debian}/usr/lib/aarch64-linux-gnu {lib}").quiet().run()?;
    run(
        sh,
        &[Guest {
            name: "arm64".to_owned(),
            arch,
            kernel: debian,
            scenarios: SCENARIOS.map(str::to_owned).into(),
            root,
        }],
        &tests,
    )
}

fn qemu(sh: &Shell, guest: Arch) -> anyhow::Result<PathBuf> {
    let system = if guest == Arch::Amd64 { "qemu-system-x86" } else { "qemu-system-arm" };
    tools::unpack(
        sh,
        system,
        &[system, "qemu-system-common", "qemu-system-data", "seabios", "busybox-static"],
    )
}

/// Boots them all at once.
fn run(sh: &Shell, guests: &[Guest], tests: &Path) -> anyhow::Result<()> {
    tools::install(sh, &[("xz", "xz-utils")])?;
    let running: Vec<_> =
        guests.iter().map(|guest| boot(sh, guest, tests)).collect::<Result<_, _>>()?;
    let mut failed = Vec::new();
    for (guest, child) in guests.iter().zip(running) {
        let console = String::from_utf8_lossy(&child.wait_with_output()?.stdout).into_owned();
        println!("{console}");
        // A filter that matches nothing would pass too.
        let has_run = |name: &str| console.contains(&format!("test {name}"));
        if !console.contains(PASSED)
            || !guest.scenarios.iter().map(String::as_str).chain([WITHOUT_MODULES]).all(has_run)
        {
            failed.push(guest.name.as_str());
        }
    }
    ensure!(failed.is_empty(), "the scenarios failed on {}", failed.join(" and "));
    Ok(())
}

/// Emulated, so that it runs where there is no KVM. The guest has no network device.
fn boot(sh: &Shell, guest: &Guest, tests: &Path) -> anyhow::Result<Child> {
    let (machine, cpu, console) = match guest.arch {
        Arch::Amd64 => ("pc", "Nehalem", "ttyS0"),
        Arch::Arm64 => ("virt", "neoverse-n1", "ttyAMA0"),
    };
    let (qemu, initramfs) = (qemu(sh, guest.arch)?, guest.root.path().join("initramfs"));
    sh.write_file(&initramfs, pack(sh, guest, tests, &lab::busybox(&qemu)?)?)?;
    let images = sh.read_dir(guest.kernel.join("boot"))?;
    let image = images
        .iter()
        .find(|path| path.to_string_lossy().contains("vmlinuz"))
        .context("no vmlinuz")?;
    let emulator = qemu.join(format!("usr/bin/qemu-system-{}", guest.arch.machine()));
    let firmware = ["qemu", "seabios"]
        .into_iter()
        .flat_map(|dir| ["-L".into(), qemu.join("usr/share").join(dir)]);
    let options =
        "-accel tcg -m 1536 -nodefaults -display none -serial stdio -no-reboot".split(' ');
    let (append, libraries) =
        (format!("console={console} quiet panic=-1 {FOR_EMULATION}"), tools::library_dirs(&qemu));
    let boot = cmd!(
        sh,
        "timeout 1200 {emulator} -machine {machine} -cpu {cpu} {options...} {firmware...} -kernel {image} -initrd {initramfs} -append {append}"
    );
    let boot = boot
        .env("LD_LIBRARY_PATH", std::env::join_paths(&libraries)?)
        .env("QEMU_MODULE_DIR", libraries[1].join("qemu"));
    Ok(Command::from(boot).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?)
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
    tools::unpack(
        sh,
        &name,
        &[newest.ok_or_else(|| {
            unavailable(format!("apt has no Linux {series} cloud kernel; Debian 12 has"))
        })?],
    )
}

/// The guest's root as an initramfs, with its modules and what it is to run.
fn pack(sh: &Shell, guest: &Guest, tests: &Path, busybox: &Path) -> anyhow::Result<Vec<u8>> {
    let (root, kernel) = (guest.root.path(), &guest.kernel);
    let modules = copy_modules(sh, kernel, &sh.create_dir(root.join("modules"))?)?.join(" ");
    let (tests, scenarios) =
        (tests.file_name().unwrap_or_default().display(), guest.scenarios.join(" "));
    let script = format!(
        "#!/bin/sh
        export PATH=/bin CNI_DRAIN_BINARIES=/bin CNI_DRAIN_CNI_PLUGINS=/bin
        /bin/busybox --install -s /bin
        mkdir -p /dev /proc /run /sys /tmp /var && ln -s ../run /var/run
        mount -t devtmpfs none /dev; mount -t proc none /proc; mount -t sysfs none /sys; mount -t cgroup2 none /sys/fs/cgroup
        {tests} --color=never --ignored {WITHOUT_MODULES} || poweroff -f
        for module in {modules}; do insmod /modules/$module.ko; done
        uname -sr
        {tests} --test-threads=1 --color=never --include-ignored {scenarios} && echo '{PASSED}'
        poweroff -f
        "
    );
    sh.write_file(root.join("init"), script)?;
    std::fs::set_permissions(root.join("init"), std::fs::Permissions::from_mode(0o755))?;

    let _inside = sh.push_dir(root);
    let files = cmd!(sh, "find .").read()?;
    Ok(cmd!(sh, "{busybox} cpio -o -H newc").stdin(files).quiet().output()?.stdout)
}

/// Copies `MODULES` and what they depend on, and gives their names in the order to load them.
fn copy_modules(sh: &Shell, kernel: &Path, to: &Path) -> anyhow::Result<Vec<String>> {
    fn visit(
        sh: &Shell,
        name: &str,
        all: &mut HashMap<String, &str>,
        to: &Path,
        order: &mut Vec<String>,
    ) -> anyhow::Result<()> {
        // It is built in, or copied already.
        let Some(path) = all.remove(&name.replace('-', "_")) else { return Ok(()) };
        let module = cmd!(sh, "xz --decompress --force --stdout {path}").quiet().output()?.stdout;
        let depends = module
            .split(|&byte| byte == 0)
            .find_map(|field| field.strip_prefix(b"depends="))
            .unwrap_or_default();
        String::from_utf8_lossy(depends)
            .split(',')
            .try_for_each(|dependency| visit(sh, dependency, all, to, order))?;
        order.push(name.to_owned());
        Ok(sh.write_file(to.join(name).with_extension("ko"), module)?)
    }

    let paths = cmd!(sh, "find {kernel} -name '*.ko*'").read()?;
    let name = |path: &str| Some(path.rsplit('/').next()?.split('.').next()?.replace('-', "_"));
    let mut all = paths.lines().filter_map(|path| Some((name(path)?, path))).collect();
    let mut order = Vec::new();
    MODULES.iter().try_for_each(|module| visit(sh, module, &mut all, to, &mut order))?;
    Ok(order)
}
