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
    binaries::{self, PRODUCT, sha256},
};

pub fn product(sh: &Shell) -> anyhow::Result<PathBuf> {
    let built = binaries::product(sh)?;
    let root = sh.create_temp_dir()?;
    let root = root.path();
    for name in PRODUCT {
        sh.copy_file(built.join(name), sh.create_dir(root.join("bin"))?)?;
    }
    link_var_run(sh, root)?;
    let archive = sh.create_dir("target/image")?.join("cni-drain.tar");
    write(
        root,
        &format!("localhost/cni-drain:{VERSION}"),
        json!({"Entrypoint": ["/bin/drain-agent"], "Cmd": ["run"]}),
        &archive,
    )?;
    Ok(archive)
}

/// Runtimes name a netns by either path.
pub fn link_var_run(sh: &Shell, root: &Path) -> anyhow::Result<()> {
    sh.create_dir(root.join("run"))?;
    Ok(symlink("../run", sh.create_dir(root.join("var"))?.join("run"))?)
}

/// An image of one layer, with the files under `root`.
pub fn write(root: &Path, name: &str, mut run: Value, archive: &Path) -> anyhow::Result<()> {
    let layer = tar_of(root, Path::new(""))?;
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
    let (layer, layer_path) = blob("layer.v1.tar", &layer)?;
    let rootfs = json!({"type": "layers", "diff_ids": [layer["digest"]]});
    let config =
        json!({"architecture": go_architecture(), "os": "linux", "config": run, "rootfs": rootfs});
    let (config, config_path) = blob("config.v1+json", config.to_string().as_bytes())?;
    let manifest = json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json", "config": config, "layers": [layer]});
    let (mut manifest, _) = blob("manifest.v1+json", manifest.to_string().as_bytes())?;
    manifest["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    for (file, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
        (
            "manifest.json",
            json!([{"Config": config_path, "RepoTags": [name], "Layers": [layer_path]}]),
        ),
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

/// The name that images and Debian give this machine's architecture.
pub fn go_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}
