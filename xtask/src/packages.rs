//! Uses the tarballs and `cargo install` outside the checkout.

use anyhow::ensure;
use xshell::{Shell, cmd};

use crate::{
    VERSION,
    arch::{Arch, Os},
    binaries::{self, KUBECTL_PLUGIN, PRODUCT},
    dist,
    lab::Lab,
    registry, tools,
};

/// The tests that show a build doing the product's main job.
const MAIN_JOB: [&str; 4] = [
    "count::flows_are_counted",
    "hold::a_download_survives_del",
    "install::every_sample",
    "shield::small_writes",
];

pub fn test(sh: &Shell) -> anyhow::Result<()> {
    let mut lab = Lab::namespaces(sh)?;
    let outside = sh.create_temp_dir()?;
    let outside = outside.path();
    let main_job = MAIN_JOB.map(str::to_owned);

    let (arch, dist) = (Arch::native()?, dist::dist(sh, &[Arch::native()?])?);
    registry::try_out(sh, &dist.join(format!("cni-drain-{VERSION}-image.tar")), &[arch])?;
    let unpacked = sh.create_dir(outside.join("tarball"))?;
    for name in
        [KUBECTL_PLUGIN, PRODUCT[0]].map(|program| dist::tarball_name(program, (Os::Linux, arch)))
    {
        cmd!(
            sh,
            "tar --extract --strip-components=1 --file {dist}/{name}.tar.gz --directory {unpacked}"
        )
        .run()?;
    }
    cmd!(sh, "{unpacked}/{KUBECTL_PLUGIN} --version").run()?;
    let packed = format!("{}.tar.gz", dist::tarball_name(KUBECTL_PLUGIN, (Os::Linux, arch)));
    let krew = sh.read_file(dist.join("cni-drain.krew.yaml"))?;
    let sum = binaries::sha256(&sh.read_binary_file(dist.join(&packed))?);
    ensure!(
        krew.contains(&packed) && krew.contains(&sum),
        "krew's manifest does not name {packed}"
    );
    let notices = sh.read_file(unpacked.join("THIRD-PARTY-NOTICES"))?;
    ensure!(
        ["\naya v", "\naya-ebpf v", "\nring v"].iter().all(|name| notices.contains(name)),
        "a notice is missing"
    );
    for dir in [&dist, &unpacked] {
        let _inside = sh.push_dir(dir);
        cmd!(sh, "sha256sum --check --quiet SHA256SUMS").run()?;
    }
    for binary in PRODUCT.map(|name| unpacked.join(name)) {
        ensure!(
            !cmd!(sh, "ldd {binary}").ignore_status().ignore_stderr().read()?.contains("=>"),
            "{} is not static",
            binary.display()
        );
    }
    lab.product = unpacked;
    lab.run_tests("node", &main_job)?;

    let spare = binaries::spare_target(sh)?;
    let (clone, root, target) = (outside.join("clone"), outside.join("installed"), spare.path());
    // Debian's git compares `safe.directory` with this path as it is spelt, so `.` would not do.
    let repository = cmd!(sh, "git rev-parse --absolute-git-dir").read()?;
    cmd!(sh, "git clone --quiet {repository} {clone}").run()?;
    // With no bpf-linker to be found, nothing can build the eBPF side anew.
    let path = std::env::join_paths(
        tools::search_path().into_iter().filter(|dir| !dir.join("bpf-linker").exists()),
    )?;
    let (cargo, url) = (std::env::var("CARGO")?, format!("file://{}", clone.display()));
    let elsewhere = sh.push_dir(outside);
    cmd!(
        sh,
        "{cargo} install --locked --git {url} --root {root} --target-dir {target} {PRODUCT...}"
    )
    .env("PATH", path)
    .run()?;
    drop(elsewhere);
    for name in PRODUCT {
        ensure!(sh.path_exists(format!("target/release/{name}")), "{name} has left target/release");
    }
    lab.product = root.join("bin");
    lab.run_tests("node", &main_job)
}
