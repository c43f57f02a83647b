//! Checks of the source that run none of it.

use xshell::{Shell, cmd};

use crate::{ebpf, fuzz, tools};

pub fn run(sh: &Shell) -> anyhow::Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if cmd!(sh, "cargo {subcommand} --version").ignore_stderr().read().is_err() {
            cmd!(sh, "rustup component add {component}").run()?;
        }
    }
    cmd!(sh, "cargo fmt --all --check").run()?;
    fuzz::install_compiler(sh)?;
    let all_code = ["--workspace", "--all-targets", "--features=drain-wire-fuzz/targets"];
    cmd!(sh, "cargo check --locked {all_code...}").run()?;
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
