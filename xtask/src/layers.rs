//! The layers of `cargo xtask test`.

use std::{process::Command, thread, time::Instant};

use anyhow::ensure;
use cargo_metadata::Artifact;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{
    arch::Arch,
    binaries::{self, KUBECTL_PLUGIN, WHOLE_WORKSPACE},
    image, kernels,
    lab::Lab,
    packages, registry, release, third_party,
    tools::{self, Unavailable},
};

/// The cluster tests that show each of the product's main jobs.
const CORE_OF_CLUSTER: [&str; 4] = [
    "gate::it_waits_for_clients",
    "grpc::no_call_to_grpcio_fails",
    "keep_alive::no_post_to_nginx_fails",
    "tutorial::",
];

/// These wait out long sleeps and use next to no CPU, so they run beside the others.
const IDLE_NODE_TESTS: &str = "against_sleep::";

/// These load the filters of earlier releases, which this machine's kernel may refuse.
const RELEASE_TESTS_IN_GUEST: [&str; 3] = ["maps::", "mixed::", "stored::"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Layer {
    /// Pure code and parsers.
    Unit,
    /// The real binaries, on namespaces with the reference plugins.
    Node,
    /// The main jobs, on a real Kubernetes.
    Core,
    /// All tests that take a real Kubernetes, those of `core` too.
    Cluster,
    /// The last release beside today's build: mixed versions, each release's stored data, and an upgrade.
    Release,
    /// The core scenarios on Debian's kernels, under QEMU.
    Kernels,
    /// The tarball and `cargo install`, used outside the checkout.
    Packages,
    /// The image for both architectures, and the core scenarios on arm64 under QEMU. It runs only
    /// when it is named.
    Arm64,
}

impl Layer {
    pub const QUICK: [Self; 3] = [Self::Unit, Self::Node, Self::Core];
    pub const ALL: [Self; 6] =
        [Self::Unit, Self::Node, Self::Cluster, Self::Release, Self::Kernels, Self::Packages];
}

pub fn test(sh: &Shell, chosen: &[Layer], filter: &[String]) -> anyhow::Result<()> {
    let is_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    let has_cluster = chosen.contains(&Layer::Core) || chosen.contains(&Layer::Cluster);
    let (mut summary, mut failed) = (Vec::new(), 0);
    for &layer in Layer::value_variants().iter().filter(|layer| chosen.contains(layer)) {
        eprintln!("\n=== {layer:?} ===");
        let began = Instant::now();
        let outcome = thread::scope(|scope| {
            if layer == Layer::Unit && has_cluster {
                prepare_cluster(scope, sh);
            }
            run(sh, layer, filter)
        });
        let verdict = match outcome {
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

/// Builds and fetches for the later layers. In their turn that would leave cores idle: the agent's
/// last crate takes one for minutes, and a download none. They report what fails, when they try again.
fn prepare_cluster<'scope>(scope: &'scope thread::Scope<'scope, '_>, sh: &Shell) {
    // Here, so that sudo asks for its password before cargo fills the screen.
    if tools::as_root(sh).is_ok() {
        let (builder, fetcher) = (sh.clone(), sh.clone());
        scope.spawn(move || binaries::product(&builder));
        scope.spawn(move || third_party::fetch_all(&fetcher));
    }
}

/// Gives a caveat, if the layer could test less than it should.
fn run(sh: &Shell, layer: Layer, filter: &[String]) -> anyhow::Result<Option<String>> {
    match layer {
        Layer::Unit => unit(sh)?,
        Layer::Node => node(sh, filter)?,
        Layer::Core | Layer::Cluster => {
            let (lab, core) = (Lab::cluster(sh)?, CORE_OF_CLUSTER.map(str::to_owned));
            let is_core = layer == Layer::Core && filter.is_empty();
            lab.run_tests("cluster", if is_core { &core } else { filter })?;
            return Ok(lab.caveat);
        }
        Layer::Release => release(sh, filter)?,
        Layer::Kernels => kernels::test(sh, filter)?,
        Layer::Packages => packages::test(sh)?,
        Layer::Arm64 => {
            let both = Arch::value_variants();
            registry::try_out(sh, &image::product(sh, both)?, both)?;
            kernels::test_arm64(sh)?;
        }
    }
    Ok(None)
}

fn node(sh: &Shell, filter: &[String]) -> anyhow::Result<()> {
    let lab = Lab::namespaces(sh)?.with_witnesses()?;
    if !filter.is_empty() {
        return lab.run_tests("node", filter);
    }
    let mut idle = Command::from(lab.tests("node", &[IDLE_NODE_TESTS.to_owned()])?).spawn()?;
    let others = lab.run_tests("node", &[format!("--skip={IDLE_NODE_TESTS}")]);
    ensure!(idle.wait()?.success(), "a test in {IDLE_NODE_TESTS} failed");
    others
}

fn release(sh: &Shell, filter: &[String]) -> anyhow::Result<()> {
    let (mut lab, released) = (Lab::cluster(sh)?, release::built(sh, release::LATEST)?);
    lab.provide("CNI_DRAIN_RELEASE", released.clone());
    let (in_guest, here): (Vec<_>, Vec<_>) = if filter.is_empty() {
        RELEASE_TESTS_IN_GUEST.iter().map(|&name| (name.into(), format!("--skip={name}"))).unzip()
    } else {
        let is_in_guest =
            |name: &String| RELEASE_TESTS_IN_GUEST.iter().any(|module| name.starts_with(module));
        filter.iter().cloned().partition(is_in_guest)
    };
    if !here.is_empty() {
        lab.run_tests("release", &here)?;
    }
    if !in_guest.is_empty() {
        kernels::test_release(sh, &lab, &released, in_guest)?;
    }
    Ok(())
}

/// What a plain `cargo test` runs, from the build that the other layers use, and the manual's tests.
fn unit(sh: &Shell) -> anyhow::Result<()> {
    // It yields to the product's build, and so has work left for the core that the agent's last crate leaves idle.
    let build = cmd!(sh, "nice cargo build {WHOLE_WORKSPACE...} --tests --bin {KUBECTL_PLUGIN}");
    let built = binaries::artifacts(build, &[])?;
    let is_unit_test = |built: &&Artifact| {
        built.profile.test && !built.manifest_path.ends_with("tests/Cargo.toml")
    };
    let tests = Vec::from_iter(built.iter().filter(is_unit_test));
    ensure!(!tests.is_empty(), "cargo built no unit test");
    for Artifact { executable, manifest_path, .. } in tests {
        let _inside = sh.push_dir(manifest_path.with_file_name(""));
        executable.iter().try_for_each(|tests| cmd!(sh, "{tests} --quiet").run())?;
    }
    Ok(cmd!(sh, "cargo test --locked --quiet --package=xtask --test=manual").run()?)
}
