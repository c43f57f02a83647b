//! Writes container images with no daemon. Each archive is both an OCI layout and what
//! `docker load` reads, and the same files always give the same bytes.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use xshell::Shell;

use crate::{
    VERSION,
    arch::{Arch, Os},
    binaries::{self, PRODUCT, sha256},
    notices,
};

/// The chart in `deploy/` names the image so.
pub const LOCAL_NAME: &str = "localhost/cni-drain";

/// With several architectures it is one image index.
pub fn product(sh: &Shell, architectures: &[Arch]) -> anyhow::Result<PathBuf> {
    let scratch = sh.create_temp_dir()?;
    let roots =
        Vec::from_iter(architectures.iter().map(|&arch| (arch, scratch.path().join(arch.name()))));
    for (arch, root) in &roots {
        let built = binaries::statically(sh, *arch, &PRODUCT)?;
        for name in PRODUCT {
            sh.copy_file(built.join(name), sh.create_dir(root.join("bin"))?)?;
        }
        let licenses = sh.create_dir(root.join("licenses"))?;
        notices::write(sh, &arch.triple(Os::Linux), &PRODUCT, &licenses)?;
        link_var_run(sh, root)?;
    }
    let archive = sh.create_dir("target/image")?.join("cni-drain.tar");
    let run = json!({"Entrypoint": ["/bin/drain-agent"], "Cmd": ["run"]});
    write_all(&roots, &format!("{LOCAL_NAME}:{VERSION}"), run, &archive)?;
    Ok(archive)
}

/// Runtimes name a netns by either path.
pub fn link_var_run(sh: &Shell, root: &Path) -> anyhow::Result<()> {
    sh.create_dir(root.join("run"))?;
    Ok(symlink("../run", sh.create_dir(root.join("var"))?.join("run"))?)
}

/// An image of one layer, with the files under `root`.
pub fn write(root: &Path, name: &str, run: Value, archive: &Path) -> anyhow::Result<()> {
    write_all(&[(Arch::native()?, root.to_owned())], name, run, archive)
}

/// `docker load` knows no index, and gets the first architecture.
fn write_all(
    roots: &[(Arch, PathBuf)],
    name: &str,
    mut run: Value,
    archive: &Path,
) -> anyhow::Result<()> {
    let dir = &archive.with_extension("layout");
    let _ = fs::remove_dir_all(dir);
    fs::create_dir_all(dir.join("blobs/sha256"))?;
    let blob = |kind: &str, bytes: &[u8]| {
        let (digest, size) = (sha256(bytes), bytes.len());
        let path = format!("blobs/sha256/{digest}");
        fs::write(dir.join(&path), bytes)?;
        let descriptor = json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{digest}"), "size": size});
        anyhow::Ok((descriptor, path))
    };

    run["Env"] = json!(["PATH=/bin"]);
    let (mut manifests, mut for_docker) = (Vec::new(), None);
    for (arch, root) in roots {
        let (layer, layer_path) = blob("layer.v1.tar", &tar_of(root, Path::new(""))?)?;
        let rootfs = json!({"type": "layers", "diff_ids": [layer["digest"]]});
        let config =
            json!({"architecture": arch.name(), "os": "linux", "config": run, "rootfs": rootfs});
        let (config, config_path) = blob("config.v1+json", config.to_string().as_bytes())?;
        let manifest = json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json", "config": config, "layers": [layer]});
        let (mut manifest, _) = blob("manifest.v1+json", manifest.to_string().as_bytes())?;
        manifest["platform"] = json!({"architecture": arch.name(), "os": "linux"});
        manifests.push(manifest);
        for_docker.get_or_insert(
            json!([{"Config": config_path, "RepoTags": [name], "Layers": [layer_path]}]),
        );
    }
    let mut top = match &manifests[..] {
        [only] => only.clone(),
        _ => {
            let index = json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": manifests});
            blob("index.v1+json", index.to_string().as_bytes())?.0
        }
    };
    top["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    for (file, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": [top]})),
        ("manifest.json", for_docker.into()),
    ] {
        fs::write(dir.join(file), content.to_string())?;
    }
    fs::write(archive, tar_of(dir, Path::new(""))?)?;
    Ok(fs::remove_dir_all(dir)?)
}

/// The files under `root`, as root's and in sort order, with `prefix` before their names.
pub fn tar_of(root: &Path, prefix: &Path) -> anyhow::Result<Vec<u8>> {
    fn add(archive: &mut tar::Builder<Vec<u8>>, dir: &Path, prefix: &Path) -> anyhow::Result<()> {
        let mut entries = fs::read_dir(dir)?.collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let name = prefix.join(entry.file_name());
            archive.append_path_with_name(entry.path(), &name)?;
            if entry.file_type()?.is_dir() {
                add(archive, &entry.path(), &name)?;
            }
        }
        Ok(())
    }

    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    add(&mut archive, root, prefix)?;
    Ok(archive.into_inner()?)
}
