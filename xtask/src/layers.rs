//! The layers of `cargo xtask test`, and the lints.

use std::time::Instant;

use anyhow::ensure;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{
    VERSION,
    arch::{Arch, Os},
    binaries::{self, KUBECTL_PLUGIN, PRODUCT},
    dist, ebpf, fuzz, image,
    lab::Lab,
    release,
    tools::{self, Unavailable},
    vm,
};

/// The tests that show a build doing the product's main job.
const MAIN_JOB: [&str; 4] = [
    "count::flows_are_counted",
    "hold::a_download_survives_del",
    "install::every_sample",
    "shield::small_writes",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Layer {
    /// Pure code and parsers.
    Unit,
    /// The real binaries, on namespaces with the reference plugins.
    Node,
    /// A real Kubernetes.
    Cluster,
    /// Earlier releases beside today's build: mixed versions, their stored data, and an upgrade.
    Release,
    /// The core scenarios on Debian's kernels, under QEMU.
    Kernels,
    /// The tarball and `cargo install`, used outside the checkout.
    Packages,
    /// The image for both architectures, and the core scenarios on arm64 under QEMU. It runs only
    /// when it is asked for.
    Arm64,
}

pub fn test(sh: &Shell, chosen: &[Layer], filter: &[String]) -> anyhow::Result<()> {
    let is_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    let (mut summary, mut failed) = (Vec::new(), 0);
    let is_wanted = |layer: &&Layer| {
        if chosen.is_empty() { **layer != Layer::Arm64 } else { chosen.contains(layer) }
    };
    for &layer in Layer::value_variants().iter().filter(is_wanted) {
        eprintln!("\n=== {layer:?} ===");
        let began = Instant::now();
        let verdict = match run(sh, layer, filter) {
            Ok(None) => "passed".to_owned(),
            Ok(Some(caveat)) => format!("passed, but {caveat}"),
            Err(error) if error.is::<Unavailable>() && !is_ci => {
                format!("SKIPPED, NOT TESTED: {error:#}")
            }
            Err(error) => {
                failed += 1;
                format!("FAILED: {error:#}")
            }
        };
        summary.push(format!(
            "{:<9}{:>4} s  {verdict}",
            format!("{layer:?}"),
            began.elapsed().as_secs()
        ));
    }
    eprintln!("\n{}", summary.join("\n"));
    ensure!(failed == 0, "{failed} of {} layers failed", summary.len());
    Ok(())
}

pub fn lint(sh: &Shell) -> anyhow::Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if cmd!(sh, "cargo {subcommand} --version").ignore_stderr().read().is_err() {
            cmd!(sh, "rustup component add {component}").run()?;
        }
    }
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo check --locked --workspace").run()?;
    fuzz::install_compiler(sh)?;
    let all_code = ["--workspace", "--all-targets", "--features=drain-wire-fuzz/targets"];
    cmd!(sh, "cargo clippy --locked {all_code...} -- --deny warnings").run()?;
    let options = ["--package=kubectl-cni_drain", "--all-features", "--target-dir=target/portable"];
    let targets = ["--target=aarch64-apple-darwin", "--target=x86_64-pc-windows-msvc"];
    let portable = cmd!(sh, "cargo check --locked -Z build-std=std {options...} {targets...}");
    ebpf::with_standard_library(sh, portable)?.run()?;
    ebpf::cargo(sh, "clippy")?.args(["--", "--deny", "warnings"]).run()?;
    let linters = tools::conda(sh, "linters", &["actionlint", "cargo-deny"])?.join("bin");
    cmd!(sh, "{linters}/cargo-deny --locked check --hide-inclusion-graph licenses sources")
        .run()?;
    let workflows = sh.read_dir(".github/workflows")?;
    Ok(cmd!(sh, "{linters}/actionlint {workflows...}").run()?)
}

/// Gives a caveat, if the layer could test less than it should.
fn run(sh: &Shell, layer: Layer, filter: &[String]) -> anyhow::Result<Option<String>> {
    match layer {
        Layer::Unit => cmd!(sh, "cargo test --locked --quiet").run()?,
        Layer::Node => Lab::namespaces(sh)?.with_witnesses()?.run_tests("node", filter)?,
        Layer::Cluster => {
            let lab = Lab::cluster(sh)?;
            lab.run_tests("cluster", filter)?;
            return Ok(lab.caveat);
        }
        Layer::Release => {
            let mut lab = Lab::cluster(sh)?;
            for release in &release::RELEASES {
                lab.provide(release.variable, release::build(sh, release)?);
            }
            lab.run_tests("release", filter)?;
        }
        Layer::Kernels => vm::test(sh, filter)?,
        Layer::Packages => packages(sh)?,
        Layer::Arm64 => {
            let both = Arch::value_variants();
            image::check(sh, &image::product(sh, both)?, both)?;
            vm::test_arm64(sh)?;
        }
    }
    Ok(None)
}

fn packages(sh: &Shell) -> anyhow::Result<()> {
    let mut lab = Lab::namespaces(sh)?;
    let outside = sh.create_temp_dir()?;
    let outside = outside.path();
    let main_job = MAIN_JOB.map(str::to_owned);

    let (arch, dist) = (Arch::native()?, dist::dist(sh, &[Arch::native()?])?);
    image::check(sh, &dist.join(format!("cni-drain-{VERSION}-image.tar")), &[arch])?;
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
    let (krew, sum) = (
        sh.read_file(dist.join("cni-drain.krew.yaml"))?,
        binaries::sha256(&sh.read_binary_file(dist.join(&packed))?),
    );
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
    cmd!(sh, "git clone --quiet . {clone}").run()?;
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
