//! Runs the fuzz targets of `drain-wire`, with cargo-fuzz on the stable toolchain.

use anyhow::{Context, ensure};
use xshell::{Shell, cmd};

use crate::tools;

const CARGO_FUZZ_VERSION: &str = "0.13.2";
const DIR: &str = "drain-wire/fuzz";

/// `wanted` is empty for all targets.
pub fn run(sh: &Shell, wanted: &[String], seconds: u32) -> anyhow::Result<()> {
    install_compiler(sh)?;
    let program = tools::cargo_tool(sh, "cargo-fuzz", CARGO_FUZZ_VERSION)?;
    let listed = cmd!(sh, "{program} list --fuzz-dir {DIR}").read()?;
    let known = Vec::from_iter(listed.lines());
    for name in wanted {
        ensure!(known.contains(&name.as_str()), "the targets are {}", known.join(", "));
    }
    for target in
        known.into_iter().filter(|known| wanted.is_empty() || wanted.iter().any(|one| one == known))
    {
        let corpus = sh.create_dir(format!("target/fuzz/corpus/{target}"))?;
        // The code is safe Rust but for its cells, so a sanitizer would only slow it down.
        let build = [
            "--sanitizer=none",
            "--debug-assertions",
            "-O",
            "--features=targets",
            "--target-dir=target/fuzz",
        ];
        let limits = [format!("-max_total_time={seconds}"), "-max_len=400".to_owned()];
        cmd!(sh, "{program} run --fuzz-dir {DIR} {build...} {target} {corpus} {DIR}/seeds/{target} -- {limits...}")
            .env("CARGO_PROFILE_RELEASE_STRIP", "false")
            .run()
            .with_context(|| format!("mend the fault, and move its input to {DIR}/seeds/{target}"))?;
    }
    Ok(())
}

/// libFuzzer is built from its source.
pub fn install_compiler(sh: &Shell) -> anyhow::Result<()> {
    tools::install(sh, &[("c++", "g++")])
}
