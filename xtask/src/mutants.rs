//! Breaks the pure crates on purpose with cargo-mutants, to see whether their tests notice.

use anyhow::ensure;
use xshell::{Shell, cmd};

use crate::tools;

const VERSION: &str = "27.1.0";
const CRATES: [&str; 3] = ["drain-gate", "drain-pod", "drain-wire"];
const RESULTS: &str = "target/mutants.out";

/// The exit codes of cargo-mutants for a run that has ended, with or without survivors and timeouts.
const FINISHED: [i32; 3] = [0, 2, 3];

/// `sample` is `K/N`, for every Nth mutant from the Kth on. `more` goes to cargo-mutants.
pub fn run(sh: &Shell, sample: &str, more: &[String]) -> anyhow::Result<()> {
    let program = tools::cargo_tool(sh, "cargo-mutants", VERSION)?;
    let mutated = CRATES.map(|name| format!("--package={name}"));
    let tested = CRATES.join(",") + ",drain-wire-fuzz";
    sh.create_dir("target")?;
    let options =
        ["--profile=mutants", "--output=target", "--sharding=round-robin", "--shard", sample];
    let command =
        cmd!(sh, "{program} mutants {mutated...} --test-package {tested} {options...} {more...}");
    let status = std::process::Command::from(command).status()?;
    ensure!(status.code().is_some_and(|code| FINISHED.contains(&code)), "cargo-mutants failed");

    let count = |name| {
        Ok::<_, xshell::Error>(sh.read_file(format!("{RESULTS}/{name}.txt"))?.lines().count())
    };
    let (caught, missed) = (count("caught")? + count("timeout")?, count("missed")?);
    let viable = caught + missed;
    ensure!(viable > 0, "no mutant was viable");
    println!(
        "The tests caught {caught} of {viable} viable mutants. {RESULTS}/missed.txt lists the others."
    );
    Ok(())
}
