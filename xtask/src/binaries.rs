//! Builds the programs.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::Value;
use xshell::{Cmd, Shell, TempDir, cmd};

use crate::arch::Arch;

pub const PRODUCT: [&str; 2] = ["cni-drain", "drain-agent"];
pub const KUBECTL_PLUGIN: &str = "kubectl-cni_drain";

/// A directory with both binaries of a node, statically linked.
pub fn product(sh: &Shell) -> anyhow::Result<PathBuf> {
    statically(sh, Arch::native()?, &PRODUCT)
}

/// A directory with these programs, statically linked.
pub fn statically(sh: &Shell, arch: Arch, names: &[&str]) -> anyhow::Result<PathBuf> {
    let is_native = arch == Arch::native()?;
    let dir =
        sh.create_dir(Path::new("target/static").join(if is_native { "" } else { arch.name() }))?;
    // An earlier release has no such profile.
    let has_profile = sh.read_file("Cargo.toml")?.contains("[profile.plugin]");
    for &name in names {
        let profile = if name == PRODUCT[0] && has_profile { "plugin" } else { "release" };
        let built = if is_native {
            // Only the last crate needs the flag, so the dependencies of a plain release build serve.
            let build =
                cmd!(sh, "cargo rustc --profile {profile} --locked --package {name} --bin {name}");
            executable(build, &["--", "-Ctarget-feature=+crt-static"], name)?
        } else {
            executable(
                arch.cross_build(sh)?.args(["--profile", profile, "--package", name]),
                &[],
                name,
            )?
        };
        // A test that is running may start the old copy at any moment.
        let copy = dir.join(format!("{name}.{}", std::process::id()));
        sh.copy_file(built, &copy)?;
        std::fs::rename(copy, dir.join(name))?;
    }
    Ok(dir)
}

/// A target directory for building another tree. It starts with our dependencies built, and what
/// happens in it leaves `target/release` alone.
pub fn spare_target(sh: &Shell) -> anyhow::Result<TempDir> {
    // Our static plugin has another profile, whose dependencies would not serve.
    dynamic_plugin(sh)?;
    let spare = sh.create_temp_dir()?;
    let to = spare.path();
    cmd!(sh, "cp --archive --reflink=auto target/release {to}").quiet().run()?;
    Ok(spare)
}

pub fn dynamic_plugin(sh: &Shell) -> anyhow::Result<PathBuf> {
    executable(cmd!(sh, "cargo build --release --locked --package cni-drain"), &[], "cni-drain")
}

pub fn kubectl_plugin(sh: &Shell) -> anyhow::Result<PathBuf> {
    executable(
        cmd!(sh, "cargo build --release --locked --package {KUBECTL_PLUGIN}"),
        &[],
        KUBECTL_PLUGIN,
    )
}

/// The benchmarks, optimised as the product is, with their poller beside them.
pub fn benchmarks(sh: &Shell) -> anyhow::Result<PathBuf> {
    executable(
        cmd!(sh, "cargo build --release --locked --package drain-tests --bin poller --bin bench"),
        &[],
        "bench",
    )
}

/// `kind` is `--bin` or `--test`.
pub fn from_harness(sh: &Shell, kind: &str, name: &str) -> anyhow::Result<PathBuf> {
    executable(cmd!(sh, "cargo build --locked --package drain-tests {kind} {name}"), &[], name)
}

pub fn executable(build: Cmd<'_>, last: &[&str], name: &str) -> anyhow::Result<PathBuf> {
    let messages = build.arg("--message-format=json-render-diagnostics").args(last).read()?;
    let mut artifacts =
        messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let path = artifacts.find_map(|artifact| {
        artifact["executable"]
            .as_str()
            .filter(|_| artifact["target"]["name"] == name)
            .map(PathBuf::from)
    });
    path.with_context(|| format!("cargo built no {name}"))
}

/// Copies a program to `root/bin`, and the libraries that it loads to where it will look for them.
pub fn copy_with_libraries(sh: &Shell, program: &Path, root: &Path) -> anyhow::Result<()> {
    sh.copy_file(program, sh.create_dir(root.join("bin"))?)?;
    // ldd fails for a static program, which needs nothing.
    let listing = cmd!(sh, "ldd {program}").ignore_status().ignore_stderr().read()?;
    for line in listing.lines() {
        let Some(library) = line.split_whitespace().find(|word| word.starts_with('/')) else {
            continue;
        };
        // The loader is named by its path, and searches /lib for the rest.
        let target = if line.contains("=>") {
            Path::new("lib").join(Path::new(library).file_name().unwrap_or_default())
        } else {
            library[1..].into()
        };
        sh.create_dir(root.join(&target).parent().unwrap_or(root))?;
        sh.copy_file(library, root.join(target))?;
    }
    Ok(())
}

pub fn copy_busybox(sh: &Shell, busybox: &Path, root: &Path) -> anyhow::Result<()> {
    copy_with_libraries(sh, busybox, root)?;
    for applet in cmd!(sh, "{busybox} --list")
        .read()?
        .lines()
        .filter(|applet| !root.join("bin").join(applet).exists())
    {
        std::os::unix::fs::symlink("busybox", root.join("bin").join(applet))?;
    }
    Ok(())
}

pub fn sha256(bytes: &[u8]) -> String {
    use sha2::{Digest, Sha256};
    format!("{:x}", Sha256::digest(bytes))
}
