//! Boots kernels under QEMU, with pure cgroup v2, and runs tests there.

use std::{
    collections::HashMap,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, ensure};
use xshell::{Shell, TempDir, cmd};

use crate::{arch::Arch, third_party, tools};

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

/// A machine to boot. `root` has its programs in `bin/`, and their libraries.
pub struct Guest {
    pub name: String,
    pub arch: Arch,
    pub kernel: PathBuf,
    /// These run before the modules are loaded, on a kernel that then has no sock_diag for TCP.
    pub without_modules: &'static [&'static str],
    pub scenarios: Vec<String>,
    pub root: TempDir,
}

pub fn qemu(sh: &Shell, guest: Arch) -> anyhow::Result<PathBuf> {
    let system = if guest == Arch::Amd64 { "qemu-system-x86" } else { "qemu-system-arm" };
    tools::unpack(
        sh,
        system,
        &[system, "qemu-system-common", "qemu-system-data", "seabios", "busybox-static"],
    )
}

/// Boots them all at once.
pub fn run(sh: &Shell, guests: &[Guest], tests: &Path) -> anyhow::Result<()> {
    tools::install(sh, &[("xz", "xz-utils")])?;
    let running: Vec<_> =
        guests.iter().map(|guest| boot(sh, guest, tests)).collect::<Result<_, _>>()?;
    let mut failed = Vec::new();
    for (guest, child) in guests.iter().zip(running) {
        let console = String::from_utf8_lossy(&child.wait_with_output()?.stdout).into_owned();
        println!("{console}");
        // A filter that matches nothing would pass too.
        let has_run = |name: &str| console.contains(&format!("test {name}"));
        let have_all_run = guest.scenarios.iter().all(|name| has_run(name))
            && guest.without_modules.iter().all(|name| has_run(name));
        if !console.contains(PASSED) || !have_all_run {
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
    sh.write_file(&initramfs, pack(sh, guest, tests, &third_party::busybox(&qemu)?)?)?;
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

/// The guest's root as an initramfs, with its modules and what it is to run.
fn pack(sh: &Shell, guest: &Guest, tests: &Path, busybox: &Path) -> anyhow::Result<Vec<u8>> {
    let (root, kernel) = (guest.root.path(), &guest.kernel);
    let modules = copy_modules(sh, kernel, &sh.create_dir(root.join("modules"))?)?.join(" ");
    let (tests, scenarios) =
        (tests.file_name().unwrap_or_default().display(), guest.scenarios.join(" "));
    let first = guest.without_modules.join(" ");
    let script = format!(
        "#!/bin/sh
        export PATH=/bin CNI_DRAIN_BINARIES=/bin CNI_DRAIN_CNI_PLUGINS=/bin CNI_DRAIN_RELEASE=/release
        /bin/busybox --install -s /bin
        mkdir -p /dev /proc /run /sys /tmp /var && ln -s ../run /var/run
        mount -t devtmpfs none /dev; mount -t proc none /proc; mount -t sysfs none /sys; mount -t cgroup2 none /sys/fs/cgroup
        for test in {first}; do {tests} --color=never --ignored $test || poweroff -f; done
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
