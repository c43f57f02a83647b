//! What is handed to users: the manifest, the tarball and the packaged chart.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use xshell::{Shell, cmd};

use crate::{
    VERSION,
    arch::Arch,
    binaries::{self, KUBECTL_PLUGIN, PRODUCT},
    image, notices, tools,
};

pub fn manifest(sh: &Shell) -> anyhow::Result<()> {
    let helm = tools::helm(sh)?;
    let rendered =
        cmd!(sh, "{helm} template cni-drain deploy/chart --namespace kube-system").read()?;
    let header = "# Generated from deploy/chart by `cargo xtask manifest`.";
    Ok(sh.write_file("deploy/cni-drain.yaml", format!("{header}\n{rendered}\n"))?)
}

/// Gives the directory.
pub fn dist(sh: &Shell, architectures: &[Arch]) -> anyhow::Result<PathBuf> {
    let helm = tools::helm(sh)?;
    sh.remove_path("target/dist")?;
    let dist = sh.create_dir("target/dist")?;
    for &arch in architectures {
        tarball(sh, arch, &PRODUCT, &["README.md", "deploy/drain-agent.service"], &dist)?;
        tarball(sh, arch, &[KUBECTL_PLUGIN], &[], &dist)?;
    }
    sh.copy_file(
        image::product(sh, architectures)?,
        dist.join(format!("cni-drain-{VERSION}-image.tar")),
    )?;
    cmd!(sh, "{helm} package deploy/chart --destination {dist}").quiet().ignore_stdout().run()?;
    write_checksums(sh, &dist)?;
    Ok(dist)
}

/// Makes a GitHub release of `target/dist`, with the notes of this version.
pub fn publish(sh: &Shell, tag: &str) -> anyhow::Result<()> {
    ensure!(tag == format!("v{VERSION}"), "the tag is {tag}, but the version is {VERSION}");
    let files = sh.read_dir("target/dist").context("run `cargo xtask dist` first")?;
    Ok(cmd!(sh, "gh release create {tag} --verify-tag --notes-file docs/upgrading.md {files...}")
        .run()?)
}

pub fn tarball_name(program: &str, arch: Arch) -> String {
    format!("{program}-{VERSION}-linux-{}", arch.name())
}

fn tarball(
    sh: &Shell,
    arch: Arch,
    programs: &[&str],
    documents: &[&str],
    dist: &Path,
) -> anyhow::Result<()> {
    let (built, contents) = (binaries::statically(sh, arch, programs)?, sh.create_temp_dir()?);
    for file in
        programs.iter().map(|name| built.join(name)).chain(documents.iter().map(PathBuf::from))
    {
        sh.copy_file(file, contents.path())?;
    }
    notices::write(sh, arch, programs, contents.path())?;
    write_checksums(sh, contents.path())?;
    let name = tarball_name(programs[0], arch);
    let tar = image::tar_of(contents.path(), Path::new(&name))?;
    let compressed = cmd!(sh, "gzip --no-name").stdin(tar).quiet().output()?;
    Ok(sh.write_file(dist.join(format!("{name}.tar.gz")), compressed.stdout)?)
}

fn write_checksums(sh: &Shell, dir: &Path) -> anyhow::Result<()> {
    let _inside = sh.push_dir(dir);
    let files = sh.read_dir(".")?;
    let names = files.iter().filter_map(|path| path.file_name());
    Ok(sh.write_file("SHA256SUMS", cmd!(sh, "sha256sum {names...}").read()? + "\n")?)
}
