//! Boots Debian's kernels under QEMU, with pure cgroup v2, and runs the core scenarios there.

use std::{
    collections::HashMap,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};
use xshell::{Shell, cmd};

use crate::{
    binaries::{self, PRODUCT},
    image::go_architecture,
    lab::{self, Lab},
    tools::{self, unavailable},
};

const SERIES: [&str; 2] = ["6.1", "6.12"];

const SCENARIOS: [&str; 16] = [
    "cost::",
    "notes::",
    "rewrite::",
    "stand_in::a_hook_is_a_sleep",
    "count::flows_are_counted",
    "count::reconciling_finds_sockets",
    "half_closed::a_peer_that_only_writes",
    "late::connections_that_are_accepted",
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

const MODULES: [&str; 12] = [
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

const PASSED: &str = "the scenarios passed";

pub fn test(sh: &Shell) -> anyhow::Result<()> {
    let (package, program, machine, console) = match std::env::consts::ARCH {
        "x86_64" => ("qemu-system-x86", "qemu-system-x86_64", "pc", "ttyS0"),
        "aarch64" => ("qemu-system-arm", "qemu-system-aarch64", "virt", "ttyAMA0"),
        other => return Err(unavailable(format!("Debian has no cloud kernel for {other}"))),
    };
    let lab = Lab::namespaces(sh)?;
    tools::install(sh, &[("xz", "xz-utils")])?;
    let qemu = tools::unpack(
        sh,
        "qemu",
        &[package, "qemu-system-common", "qemu-system-data", "seabios", "busybox-static"],
    )?;
    let scratch = sh.create_temp_dir()?;

    let libraries = tools::library_dirs(&qemu);
    let mut guests = Vec::new();
    for series in SERIES {
        let kernel = kernel(sh, series)?;
        let initramfs = scratch.path().join(series).with_added_extension("cpio");
        sh.write_file(&initramfs, root_filesystem(sh, &lab, &lab::busybox(&qemu)?, &kernel)?)?;
        let image = sh
            .read_dir(kernel.join("boot"))?
            .into_iter()
            .find(|path| path.to_string_lossy().contains("vmlinuz"));
        let (emulator, image, append) = (
            qemu.join("usr/bin").join(program),
            image.context("no vmlinuz")?,
            format!("console={console} quiet panic=-1"),
        );
        let firmware = ["qemu", "seabios"]
            .into_iter()
            .flat_map(|dir| ["-L".into(), qemu.join("usr/share").join(dir)]);
        // Emulated, so that it runs where there is no KVM. The guest has no network device.
        let options = [
            "-accel",
            "tcg",
            "-cpu",
            "max",
            "-m",
            "1024",
            "-nodefaults",
            "-display",
            "none",
            "-serial",
            "stdio",
            "-no-reboot",
        ];
        let boot = cmd!(
            sh,
            "timeout 1200 {emulator} -machine {machine} {options...} {firmware...} -kernel {image} -initrd {initramfs} -append {append}"
        );
        let mut boot = Command::from(
            boot.env("LD_LIBRARY_PATH", std::env::join_paths(&libraries)?)
                .env("QEMU_MODULE_DIR", libraries[1].join("qemu")),
        );
        guests.push((series, boot.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?));
    }
    let mut failed = Vec::new();
    for (series, guest) in guests {
        let console = String::from_utf8_lossy(&guest.wait_with_output()?.stdout).into_owned();
        println!("{console}");
        // A filter that matches nothing would pass too.
        if !console.contains(PASSED)
            || !SCENARIOS
                .iter()
                .chain([&WITHOUT_MODULES])
                .all(|name| console.contains(&format!("test {name}")))
        {
            failed.push(series);
        }
    }
    ensure!(failed.is_empty(), "the scenarios failed on Linux {}", failed.join(" and "));
    Ok(())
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
        go_architecture()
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

fn root_filesystem(
    sh: &Shell,
    lab: &Lab,
    busybox: &Path,
    kernel: &Path,
) -> anyhow::Result<Vec<u8>> {
    let root = sh.create_temp_dir()?;
    let root = root.path();
    let tests = binaries::from_harness(sh, "--test", "node")?;
    let mut programs = vec![tests.clone()];
    programs.extend(PRODUCT.map(|name| lab.product.join(name)));
    programs.extend(["host-local", "ptp"].map(|name| lab.cni_plugins.join(name)));
    // busybox's own shell would prefer its applets to these.
    programs.extend(
        ["sh", "ethtool", "ip", "ss", "tc", "nft", "unshare"].into_iter().filter_map(tools::which),
    );
    for program in programs {
        binaries::copy_with_libraries(sh, &program, root)?;
    }
    binaries::copy_busybox(sh, busybox, root)?;

    let modules = copy_modules(sh, kernel, &sh.create_dir(root.join("modules"))?)?.join(" ");
    let (tests, scenarios) = (tests.file_name().unwrap_or_default().display(), SCENARIOS.join(" "));
    let script = format!(
        "#!/bin/sh
        export PATH=/bin CNI_DRAIN_BINARIES=/bin CNI_DRAIN_CNI_PLUGINS=/bin
        mkdir -p /dev /proc /run /sys /tmp /var && ln -s ../run /var/run
        mount -t devtmpfs none /dev; mount -t proc none /proc; mount -t sysfs none /sys; mount -t cgroup2 none /sys/fs/cgroup
        {tests} --color=never --ignored {WITHOUT_MODULES} || poweroff -f
        for module in {modules}; do insmod /modules/$module.ko; done
        uname -sr
        {tests} --test-threads=1 --color=never {scenarios} && echo '{PASSED}'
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
