//! Puts the image and the chart into an OCI registry.

use std::{
    net::{TcpListener, TcpStream},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::ensure;
use xshell::{Cmd, Shell, cmd};

use crate::{VERSION, arch::Arch, image::LOCAL_NAME, tools};

/// `repository` is a host and a path. The packaged chart is left in `destination`. Gives its address.
pub fn push(
    sh: &Shell,
    image: &Path,
    repository: &str,
    destination: &Path,
) -> anyhow::Result<String> {
    // A registry takes no capitals, and an owner's name may have some.
    let repository =
        repository.trim().trim_start_matches("oci://").trim_end_matches('/').to_lowercase();
    let is_plain = ["localhost:", "127.0.0.1:"].iter().any(|host| repository.starts_with(host));
    let (name, address) =
        (format!("{repository}/cni-drain"), format!("oci://{repository}/charts/cni-drain"));
    let (from, to) =
        (format!("oci-archive:{}", image.display()), format!("docker://{name}:{VERSION}"));
    skopeo(sh)?
        .args(["copy", "--all", &format!("--dest-tls-verify={}", !is_plain), &from, &to])
        .run()?;

    let (helm, scratch) = (tools::helm(sh)?, sh.create_temp_dir()?);
    let chart = scratch.path().join("chart");
    cmd!(sh, "cp -r deploy/chart {chart}").quiet().run()?;
    for file in ["values.yaml", "defaults.yaml"].map(|file| chart.join(file)) {
        sh.write_file(&file, sh.read_file(&file)?.replace(LOCAL_NAME, &name))?;
    }
    let source = format!("annotations:\n  cni-drain/chart: {address} --version {VERSION}\n");
    sh.write_file(chart.join("Chart.yaml"), sh.read_file("deploy/chart/Chart.yaml")? + &source)?;
    cmd!(sh, "{helm} package {chart} --destination {destination}").quiet().ignore_stdout().run()?;
    let (package, plain) =
        (destination.join(format!("cni-drain-{VERSION}.tgz")), is_plain.then_some("--plain-http"));
    cmd!(sh, "{helm} push {plain...} {package} oci://{repository}/charts").run()?;
    Ok(address)
}

/// Pushes to a registry on loopback, and sees that the chart from there names an image with each architecture.
pub fn try_out(sh: &Shell, image: &Path, architectures: &[Arch]) -> anyhow::Result<()> {
    let (root, scratch) =
        (tools::unpack(sh, "registry", &["docker-registry"])?, sh.create_temp_dir()?);
    let (dir, host) = (scratch.path(), TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    let config = format!(
        "version: 0.1\nstorage: {{filesystem: {{rootdirectory: '{}'}}}}\nhttp: {{addr: '{host}'}}\n",
        dir.display()
    );
    sh.write_file(dir.join("config.yaml"), config)?;
    let mut serve = Command::new(root.join("usr/bin/docker-registry"));
    let mut registry = serve
        .arg("serve")
        .arg(dir.join("config.yaml"))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    let mut push_and_pull = || {
        while TcpStream::connect(host).is_err() {
            ensure!(registry.try_wait()?.is_none(), "the registry has ended");
            thread::sleep(Duration::from_millis(20));
        }
        let (helm, chart) = (tools::helm(sh)?, push(sh, image, &format!("{host}/Owner"), dir)?);
        let rendered = cmd!(sh, "{helm} template cni-drain {chart} --plain-http").read()?;
        let name = format!("{host}/owner/cni-drain:{VERSION}");
        ensure!(
            rendered.contains(&name) && rendered.contains(&chart) && !rendered.contains(LOCAL_NAME),
            "the chart does not name {name} and {chart}"
        );
        for arch in architectures.iter().map(|arch| arch.name()) {
            let (from, copy) =
                (format!("docker://{name}"), format!("dir:{}", dir.join(arch).display()));
            // A copy checks every digest.
            skopeo(sh)?
                .args(["--override-arch", arch, "copy", "--src-tls-verify=false", &from, &copy])
                .run()?;
            let found =
                skopeo(sh)?.args(["inspect", "--format={{.Architecture}}", &copy]).read()?;
            ensure!(found == arch, "the image has {found} in place of {arch}");
        }
        Ok(())
    };
    let result = push_and_pull();
    registry.kill().and_then(|()| registry.wait())?;
    result
}

fn skopeo(sh: &Shell) -> anyhow::Result<Cmd<'_>> {
    let root = tools::unpack(sh, "skopeo", &["skopeo"])?;
    let libraries = std::env::join_paths(tools::library_dirs(&root))?;
    Ok(sh
        .cmd(root.join("usr/bin/skopeo"))
        .env("LD_LIBRARY_PATH", libraries)
        .arg("--insecure-policy"))
}
