//! Builds the programs.

use std::path::{Path, PathBuf};

use anyhow::Context;
use cargo_metadata::{Artifact, Message};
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
    for &name in names {
        let built = if is_native {
            // Only the last crate needs the flag, so the dependencies of a plain release build serve.
            let build = cmd!(sh, "cargo rustc --release --locked --package {name} --bin {name}");
            executable(build, &["--", "-Ctarget-feature=+crt-static"], name)?
        } else {
            executable(arch.cross_build(sh)?.args(["--release", "--package", name]), &[], name)?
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
    product(sh)?;
    let spare = sh.create_temp_dir()?;
    let to = spare.path();
    cmd!(sh, "cp --archive --reflink=auto target/release {to}").quiet().run()?;
    Ok(spare)
}

/// The benchmarks, optimised as the product is, with their poller beside them.
pub fn benchmarks(sh: &Shell) -> anyhow::Result<PathBuf> {
    executable(
        cmd!(sh, "cargo build --release --locked --package drain-tests --bin poller --bin bench"),
        &[],
        "bench",
    )
}

/// Cargo picks each dependency's features by what is being built, and builds it anew for each
/// choice. These make every choice of targets the same one: `--examples` brings the dev-dependencies in.
pub const WHOLE_WORKSPACE: [&str; 4] = ["--locked", "--workspace", "--exclude=xtask", "--examples"];

/// A debug build. `kind` is `--bin` or `--test`.
pub fn for_tests(sh: &Shell, kind: &str, name: &str) -> anyhow::Result<PathBuf> {
    executable(cmd!(sh, "cargo build {WHOLE_WORKSPACE...} {kind} {name}"), &[], name)
}

pub fn executable(build: Cmd<'_>, last: &[&str], name: &str) -> anyhow::Result<PathBuf> {
    let named = artifacts(build, last)?.into_iter().filter(|built| built.target.name == name);
    let path = named.filter_map(|built| built.executable).next();
    path.map(PathBuf::from).with_context(|| format!("cargo built no {name}"))
}

pub fn artifacts(build: Cmd<'_>, last: &[&str]) -> anyhow::Result<Vec<Artifact>> {
    let messages = build.arg("--message-format=json-render-diagnostics").args(last).read()?;
    let artifact = |message| match message {
        Message::CompilerArtifact(artifact) => Some(artifact),
        _ => None,
    };
    Ok(Message::parse_stream(messages.as_bytes()).flatten().filter_map(artifact).collect())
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
