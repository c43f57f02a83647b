//! What is handed to users: the manifest, the tarball and the packaged chart.

use std::path::{Path, PathBuf};

use xshell::{Shell, cmd};

use crate::{
    VERSION,
    binaries::{self, PRODUCT},
    image, tools,
};

pub fn manifest(sh: &Shell) -> anyhow::Result<()> {
    let helm = tools::helm(sh)?;
    let rendered =
        cmd!(sh, "{helm} template cni-drain deploy/chart --namespace kube-system").read()?;
    let header = "# Generated from deploy/chart by `cargo xtask manifest`.";
    Ok(sh.write_file("deploy/cni-drain.yaml", format!("{header}\n{rendered}\n"))?)
}

/// Gives the tarball's path.
pub fn dist(sh: &Shell) -> anyhow::Result<PathBuf> {
    let (built, helm) = (binaries::product(sh)?, tools::helm(sh)?);
    sh.remove_path("target/dist")?;
    let dist = sh.create_dir("target/dist")?;

    let name = format!("cni-drain-{VERSION}-linux-{}", image::go_architecture());
    let contents = sh.create_temp_dir()?;
    let documents = ["deploy/drain-agent.service", "README.md", "LICENSE-APACHE", "LICENSE-MIT"]
        .map(PathBuf::from);
    for file in PRODUCT.map(|binary| built.join(binary)).into_iter().chain(documents) {
        sh.copy_file(file, contents.path())?;
    }
    write_checksums(sh, contents.path())?;
    let tarball = dist.join(format!("{name}.tar.gz"));
    let compressed = cmd!(sh, "gzip --no-name")
        .stdin(image::tar_of(contents.path(), Path::new(&name))?)
        .quiet()
        .output()?;
    sh.write_file(&tarball, compressed.stdout)?;

    cmd!(sh, "{helm} package deploy/chart --destination {dist}").quiet().ignore_stdout().run()?;
    write_checksums(sh, &dist)?;
    Ok(tarball)
}

fn write_checksums(sh: &Shell, dir: &Path) -> anyhow::Result<()> {
    let _inside = sh.push_dir(dir);
    let files = sh.read_dir(".")?;
    let names = files.iter().filter_map(|path| path.file_name());
    Ok(sh.write_file("SHA256SUMS", cmd!(sh, "sha256sum {names...}").read()? + "\n")?)
}
