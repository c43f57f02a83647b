//! `cargo xtask`: everything that is more than `cargo build`.

mod binaries;
mod dist;
mod ebpf;
mod image;
mod lab;
mod layers;
mod release;
mod suite;
mod tools;
mod vm;

use std::{path::Path, process::ExitCode};

use clap::Parser;
use xshell::Shell;

use crate::{lab::Lab, layers::Layer};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Show one download with stock teardown and one with cni-drain. Needs root.
    Demo,
    /// Run the tests. All but the unit layer need root.
    Test {
        /// Run only these layers.
        #[arg(long, value_delimiter = ',')]
        layer: Vec<Layer>,
        /// Passed to the test binaries of the node, cluster and release layers, as a name filter.
        filter: Vec<String>,
    },
    /// Run rustfmt, clippy and `cargo check` on all code, with warnings as errors.
    Lint,
    /// Measure cni-drain beside the alternatives. Needs root.
    Bench {
        /// Run only these benchmarks.
        names: Vec<String>,
    },
    /// Rebuild the committed eBPF objects.
    BuildEbpf {
        /// Write nothing, and fail if the result differs from what is committed.
        #[arg(long)]
        check: bool,
    },
    /// Write target/image/cni-drain.tar.
    Image,
    /// Generate deploy/cni-drain.yaml from the chart.
    Manifest,
    /// Write the tarball, the packaged chart and their checksums to target/dist.
    Dist,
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
            Lab::namespaces(sh)?.run(&binaries::from_harness(sh, "--bin", "demo")?, &[])
        }
        Command::Test { layer, filter } => layers::test(sh, &layer, &filter),
        Command::Lint => layers::lint(sh),
        Command::Bench { names } => {
            let needs_cluster = names.is_empty()
                || names.iter().any(|name| {
                    ["filters", "gated", "report", "rollout", "stall"].contains(&name.as_str())
                });
            let lab = if needs_cluster {
                Lab::cluster(sh)?
            } else {
                Lab::namespaces(sh)?.with_witnesses()?
            };
            lab.run(&binaries::benchmarks(sh)?, &names)
        }
        Command::BuildEbpf { check } => ebpf::build(sh, check),
        Command::Image => image::product(sh).map(|path| println!("{}", path.display())),
        Command::Manifest => dist::manifest(sh),
        Command::Dist => dist::dist(sh).map(|tarball| println!("{}", tarball.display())),
    }
}
