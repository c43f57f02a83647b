//! Builds the eBPF objects with one pinned, stable toolchain. They are committed, so that building the
//! product needs no LLVM.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{binaries::sha256, tools};

const TARGET: &str = "bpfel-unknown-none";
/// Another compiler makes other instructions, and `--check` would fail.
const TOOLCHAIN: &str = "1.95.0";
const LINKER_VERSION: &str = "0.13.0";
const OBJECTS: [&str; 3] = ["drain", "shifter", "instruments"];

/// `drain-ebpf/tests/fresh.rs` checks the files against this.
const CHECKSUMS: &str = "drain-ebpf/object/SHA256SUMS";

pub fn build(sh: &Shell, check: bool) -> anyhow::Result<()> {
    let mut _pinned = None;
    if rustc_says(sh, "release: ")? != TOOLCHAIN {
        // With that version installed, this downloads nothing.
        cmd!(sh, "rustup run --install {TOOLCHAIN} rustc --version")
            .run()
            .with_context(|| format!("the objects are built with Rust {TOOLCHAIN}"))?;
        _pinned = Some(sh.push_env("RUSTUP_TOOLCHAIN", TOOLCHAIN));
    }
    let linker = linker(sh)?;
    let cargo_home = std::env::var("CARGO_HOME")
        .map(PathBuf::from)
        .ok()
        .or_else(|| Some(std::env::home_dir()?.join(".cargo")));
    let mut remapped = vec![(sh.current_dir(), "cni-drain"), (standard_library(sh)?, "library")];
    // The directory under `src` is named after the registry.
    let registries =
        cargo_home.and_then(|home| sh.read_dir(home.join("registry/src")).ok()).unwrap_or_default();
    remapped.extend(registries.into_iter().map(|registry| (registry, "crates")));
    let mut flags = vec![
        format!("-Clinker={}", linker.display()),
        "-Clink-arg=--btf".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
    ];
    flags.extend(
        remapped.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())),
    );
    cargo(sh, "build")?
        .args(["--profile", "ebpf"])
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .run()?;

    let objcopy = format!("llvm-objcopy-{}", llvm_major(sh)?);
    for name in OBJECTS {
        let (built, committed) =
            (format!("target/bpf/{TARGET}/ebpf/{name}"), format!("drain-ebpf/object/{name}.o"));
        // DWARF has done its job once BTF is made from it.
        let stripped = if check { format!("{built}.o") } else { committed.clone() };
        cmd!(sh, "{objcopy} --strip-debug {built} {stripped}").quiet().run()?;
        let fresh = code(sh, &stripped)?;
        ensure!(
            !fresh.is_empty() && fresh == code(sh, &committed)?,
            "{committed} is stale: run `cargo xtask build-ebpf`"
        );
    }
    if !check {
        sh.write_file(CHECKSUMS, checksums(sh)?)?;
    }
    Ok(())
}

/// A cargo command for the kernel side.
pub fn cargo<'a>(sh: &'a Shell, subcommand: &str) -> anyhow::Result<Cmd<'a>> {
    let options = [
        "--package",
        "drain-ebpf",
        "--features",
        "programs",
        "--bins",
        "--target",
        TARGET,
        "--target-dir",
        "target/bpf",
    ];
    with_standard_library(
        sh,
        cmd!(sh, "cargo {subcommand} --locked -Z build-std=core {options...}"),
    )
}

/// Lets `-Z build-std` work on the stable toolchain, for a target that is not installed.
pub fn with_standard_library<'a>(sh: &Shell, command: Cmd<'a>) -> anyhow::Result<Cmd<'a>> {
    Ok(command
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", standard_library(sh)?))
}

/// The programs' instructions. Symbol names hold hashes that differ from machine to machine.
fn code(sh: &Shell, object: &str) -> anyhow::Result<Vec<String>> {
    let objdump = format!("llvm-objdump-{}", llvm_major(sh)?);
    let listing = cmd!(sh, "{objdump} --disassemble {object}").read()?;
    Ok(listing
        .lines()
        .filter(|line| line.starts_with(' '))
        .filter_map(|line| Some(line.split('\t').nth(1)?.to_owned()))
        .collect())
}

fn checksums(sh: &Shell) -> anyhow::Result<String> {
    let _inside = sh.push_dir("drain-ebpf");
    let roots = ["Cargo.toml", "src", "object", "../drain-wire/src"];
    let found = cmd!(sh, "find {roots...} -type f -name *.*").read()?;
    let line = |path| anyhow::Ok(format!("{}  {path}\n", sha256(&sh.read_binary_file(path)?)));
    BTreeSet::from_iter(found.lines()).into_iter().map(line).collect()
}

fn standard_library(sh: &Shell) -> anyhow::Result<PathBuf> {
    const INSIDE: &str = "lib/rustlib/src/rust/library";

    let installed = Path::new(&cmd!(sh, "rustc --print sysroot").read()?).join(INSIDE);
    let cached = tools::cache("rust-src").exists();
    if installed.exists()
        || (!cached && cmd!(sh, "rustup component add rust-src").ignore_stderr().run().is_ok())
    {
        return Ok(installed);
    }
    let spec = format!("rust-src={}", rustc_says(sh, "release: ")?);
    Ok(tools::conda(sh, "rust-src", &[&spec])?.join(INSIDE))
}

/// bpf-linker must use the LLVM major of rustc, whose bitcode it reads.
fn linker(sh: &Shell) -> anyhow::Result<PathBuf> {
    let major = llvm_major(sh)?;
    let (prefix, feature) = (format!("/usr/lib/llvm-{major}"), format!("llvm-{major}"));
    tools::install(sh, &[(&format!("llvm-objcopy-{major}"), &feature)])?;
    let contents = format!("bpf-linker {LINKER_VERSION} for {feature}");
    let root = tools::once(sh, "bpf-linker", &[&contents], |root| {
        tools::install(sh, &[(&format!("{prefix}/lib/libLLVM.so"), &format!("{feature}-dev"))])?;
        let options = [
            "--version",
            LINKER_VERSION,
            "--locked",
            "--debug",
            "--no-default-features",
            "--features",
            &feature,
        ];
        let install = cmd!(sh, "cargo install bpf-linker {options...} --root {root}");
        Ok(install.env("LLVM_PREFIX", &prefix).run()?)
    })?;
    Ok(root.join("bin/bpf-linker"))
}

fn llvm_major(sh: &Shell) -> anyhow::Result<String> {
    Ok(rustc_says(sh, "LLVM version: ")?.chars().take_while(char::is_ascii_digit).collect())
}

fn rustc_says(sh: &Shell, prefix: &str) -> anyhow::Result<String> {
    let version = cmd!(sh, "rustc --version --verbose").read()?;
    version
        .lines()
        .find_map(|line| line.strip_prefix(prefix))
        .map(str::to_owned)
        .with_context(|| format!("rustc gives no {prefix}"))
}
