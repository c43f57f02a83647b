//! `cargo xtask`: everything that is more than `cargo build`.

mod arch;
mod binaries;
mod dist;
mod ebpf;
mod fuzz;
mod image;
mod kernels;
mod krew;
mod lab;
mod layers;
mod lint;
mod mutants;
mod notices;
mod packages;
mod registry;
mod release;
mod suite;
mod third_party;
mod tools;
mod vm;

use std::{path::Path, process::ExitCode};

use clap::{Args, Parser, ValueEnum};
use xshell::{Shell, cmd};

use crate::{arch::Arch, lab::Lab, layers::Layer};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Show a download and a rolling update, each without and with cni-drain. Needs root.
    Demo,
    /// Run the unit, node and core layers. All but the first need root.
    Test {
        /// Run every test for this machine's architecture.
        #[arg(long, conflicts_with = "layer")]
        all: bool,
        /// Run only these layers.
        #[arg(long, value_delimiter = ',')]
        layer: Vec<Layer>,
        /// Passed to the test binaries of the node, cluster and release layers, as a name filter.
        filter: Vec<String>,
    },
    /// Run rustfmt, clippy and `cargo check` on all code, and check licences and workflows.
    Lint,
    /// Measure cni-drain beside the alternatives. Needs root.
    Bench {
        /// Run only these benchmarks.
        names: Vec<String>,
    },
    /// Run the fuzz targets of drain-wire, one after another.
    Fuzz {
        /// Run only these.
        targets: Vec<String>,
        /// How long to run each.
        #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// Break drain-gate, drain-pod and drain-wire on purpose, and count what their tests catch.
    Mutants {
        /// Try only every Nth mutant, from the Kth on.
        #[arg(long, value_name = "K/N", default_value = "0/1")]
        sample: String,
        /// Passed to cargo-mutants.
        #[arg(last = true)]
        more: Vec<String>,
    },
    /// Rebuild the committed eBPF objects.
    BuildEbpf {
        /// Write nothing, and fail if the result differs from what is committed.
        #[arg(long)]
        check: bool,
    },
    /// Write target/image/cni-drain.tar.
    Image(Architectures),
    /// Generate deploy/cni-drain.yaml from the chart.
    Manifest,
    /// Write the tarballs, the image, the packaged chart and their checksums to target/dist.
    Dist(Architectures),
    /// Push the image of target/dist, and a chart that names it, to REGISTRY/PATH.
    Push { repository: String },
    /// Do the same, and make a GitHub release of target/dist.
    Publish { tag: String, repository: String },
    /// Generate docs/reference from the code.
    Reference,
}

#[derive(Args)]
struct Architectures {
    /// Build for these [default: this machine's]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    arch: Vec<Arch>,
}

impl Architectures {
    fn chosen(&self) -> anyhow::Result<Vec<Arch>> {
        let chosen = Vec::from_iter(
            Arch::value_variants().iter().copied().filter(|arch| self.arch.contains(arch)),
        );
        Ok(if chosen.is_empty() { vec![Arch::native()?] } else { chosen })
    }
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    let sh = &Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize()?);
    match command {
        Command::Demo => {
            binaries::for_tests(sh, "--bin", "workload")?;
            Lab::namespaces(sh)?.run(&binaries::for_tests(sh, "--bin", "demo")?, &[])
        }
        Command::Test { all: true, filter, .. } => layers::test(sh, &Layer::ALL, &filter),
        Command::Test { layer, filter, .. } => {
            layers::test(sh, if layer.is_empty() { &Layer::QUICK } else { &layer }, &filter)
        }
        Command::Lint => lint::run(sh),
        Command::Bench { names } => bench(sh, &names),
        Command::Fuzz { targets, seconds } => fuzz::run(sh, &targets, seconds),
        Command::Mutants { sample, more } => mutants::run(sh, &sample, &more),
        Command::BuildEbpf { check } => ebpf::build(sh, check),
        Command::Image(wanted) => {
            image::product(sh, &wanted.chosen()?).map(|path| println!("{}", path.display()))
        }
        Command::Manifest => dist::manifest(sh),
        Command::Dist(wanted) => {
            dist::dist(sh, &wanted.chosen()?).map(|dir| println!("{}", dir.display()))
        }
        Command::Push { repository } => {
            dist::push(sh, &repository).map(|chart| println!("{chart}"))
        }
        Command::Publish { tag, repository } => dist::publish(sh, &tag, &repository),
        Command::Reference => {
            let packages = ["drain-agent", binaries::KUBECTL_PLUGIN, "xtask"]
                .map(|name| format!("--package={name}"));
            Ok(cmd!(sh, "cargo test {packages...} the_reference_")
                .env("UPDATE_EXPECT", "1")
                .run()?)
        }
    }
}

fn bench(sh: &Shell, names: &[String]) -> anyhow::Result<()> {
    let wants_any = |those: &[&str]| {
        names.is_empty() || names.iter().any(|name| those.contains(&name.as_str()))
    };
    let mut lab = if wants_any(&[
        "commands",
        "filters",
        "fleet",
        "gated",
        "inject",
        "report",
        "rollout",
        "rollout-grpc",
        "rollout-servers",
        "stall",
    ]) {
        Lab::cluster(sh)?
    } else {
        Lab::namespaces(sh)?.with_witnesses()?
    };
    if wants_any(&["commands", "inject", "report"]) {
        lab.use_released_kubectl_plugin()?;
    }
    if wants_any(&["ebpf", "filters", "traffic"]) {
        lab.provide("CNI_DRAIN_RELEASE", release::built(sh, release::LATEST)?);
    }
    lab.run(&binaries::benchmarks(sh)?, names)
}
