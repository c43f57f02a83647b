//! What is handed to users: the manifest, the tarball and the packaged chart.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::ensure;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{
    VERSION,
    arch::{Arch, Os, Platform},
    binaries::{self, KUBECTL_PLUGIN, PRODUCT},
    image, krew, notices, registry, tools,
};

pub fn manifest(sh: &Shell) -> anyhow::Result<()> {
    let helm = tools::helm(sh)?;
    let values = sh.read_file("deploy/chart/values.yaml")?;
    let defaults =
        values.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#'));
    let header = "# Generated from values.yaml by `cargo xtask manifest`.\n";
    sh.write_file(
        "deploy/chart/defaults.yaml",
        defaults.fold(header.to_owned(), |text, line| text + line + "\n"),
    )?;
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
    let mut plugins = Vec::new();
    for &arch in architectures {
        let built = binaries::statically(sh, arch, &[PRODUCT[0], PRODUCT[1], KUBECTL_PLUGIN])?;
        let documents = ["README.md", "deploy/drain-agent.service"];
        tarball(sh, (Os::Linux, arch), &built, &PRODUCT, &documents)?;
        plugins.push(((Os::Linux, arch), built));
    }
    // The release workflow builds these on machines of their own.
    for os in [Os::Darwin, Os::Windows] {
        let dirs = Arch::value_variants()
            .iter()
            .map(|&arch| ((os, arch), Path::new("target/foreign").join(arch.triple(os))));
        plugins.extend(dirs.filter(|(_, dir)| sh.path_exists(dir)));
    }
    let mut packed = Vec::new();
    for (platform, built) in plugins {
        let documents = ["deploy/helm-plugin/plugin.yaml"];
        packed.push((platform, tarball(sh, platform, &built, &[KUBECTL_PLUGIN], &documents)?));
    }
    sh.write_file(dist.join("cni-drain.krew.yaml"), krew::manifest(sh, &packed)?)?;
    sh.copy_file(
        image::product(sh, architectures)?,
        dist.join(format!("cni-drain-{VERSION}-image.tar")),
    )?;
    cmd!(sh, "{helm} package deploy/chart --destination {dist}").quiet().ignore_stdout().run()?;
    write_checksums(sh, &dist)?;
    Ok(dist)
}

/// Pushes the image and the chart of `target/dist`, whose chart then names that image. Gives the chart's address.
pub fn push(sh: &Shell, repository: &str) -> anyhow::Result<String> {
    let dist = Path::new("target/dist");
    let image = dist.join(format!("cni-drain-{VERSION}-image.tar"));
    ensure!(
        sh.path_exists(&image),
        "there is no {}: run `cargo xtask dist` first",
        image.display()
    );
    let chart = registry::push(sh, &image, repository, dist)?;
    sh.remove_path(dist.join("SHA256SUMS"))?;
    write_checksums(sh, dist).map(|()| chart)
}

/// Pushes `target/dist`, and makes a GitHub release of it.
pub fn publish(sh: &Shell, tag: &str, repository: &str) -> anyhow::Result<()> {
    ensure!(tag == format!("v{VERSION}"), "the tag is {tag}, but the version is {VERSION}");
    let chart = push(sh, repository)?;
    let notes = format!("```sh\nCHART={chart}\n```\n\n{}", sh.read_file("docs/upgrading.md")?);
    let files = sh.read_dir("target/dist")?;
    Ok(cmd!(sh, "gh release create {tag} --verify-tag --notes-file - {files...}")
        .stdin(notes)
        .run()?)
}

pub fn tarball_name(program: &str, (os, arch): Platform) -> String {
    format!("{program}-{VERSION}-{}-{}", os.name(), arch.name())
}

/// Gives its path.
fn tarball(
    sh: &Shell,
    platform: Platform,
    built: &Path,
    programs: &[&str],
    documents: &[&str],
) -> anyhow::Result<PathBuf> {
    let ((os, arch), contents) = (platform, sh.create_temp_dir()?);
    for name in programs.iter().map(|name| os.file_name(name)) {
        sh.copy_file(built.join(&name), contents.path())?;
        // A workflow's artifact loses its mode.
        fs::set_permissions(contents.path().join(name), Permissions::from_mode(0o755))?;
    }
    documents.iter().try_for_each(|file| sh.copy_file(file, contents.path()))?;
    notices::write(sh, &arch.triple(os), programs, contents.path())?;
    write_checksums(sh, contents.path())?;
    let name = tarball_name(programs[0], platform);
    let tar = image::tar_of(contents.path(), Path::new(&name))?;
    let compressed = cmd!(sh, "gzip --no-name").stdin(tar).quiet().output()?;
    let path = PathBuf::from(format!("target/dist/{name}.tar.gz"));
    Ok(sh.write_file(&path, compressed.stdout).map(|()| path)?)
}

fn write_checksums(sh: &Shell, dir: &Path) -> anyhow::Result<()> {
    let _inside = sh.push_dir(dir);
    let files = sh.read_dir(".")?;
    let names = files.iter().filter_map(|path| path.file_name());
    Ok(sh.write_file("SHA256SUMS", cmd!(sh, "sha256sum {names...}").read()? + "\n")?)
}
