//! The manifest by which krew installs the kubectl plugin.

use std::{env, path::PathBuf};

use anyhow::Context;
use serde_json::json;
use xshell::Shell;

use crate::{
    VERSION,
    arch::Platform,
    binaries::{KUBECTL_PLUGIN, sha256},
};

/// It is JSON, which krew reads as YAML.
pub fn manifest(sh: &Shell, tarballs: &[(Platform, PathBuf)]) -> anyhow::Result<String> {
    let home = env::var("GITHUB_SERVER_URL").ok().zip(env::var("GITHUB_REPOSITORY").ok());
    let home = home.map(|(server, repository)| format!("{server}/{repository}"));
    // With no release to point at, `krew install --archive` takes the file itself.
    let base = home.as_ref().map(|home| format!("{home}/releases/download/v{VERSION}/"));
    let entry = |((os, arch), path): &(Platform, PathBuf)| {
        let name = path.file_name().context("a tarball has no name")?.display();
        anyhow::Ok(json!({
            "selector": {"matchLabels": {"os": os.name(), "arch": arch.name()}},
            "uri": format!("{}{name}", base.as_deref().unwrap_or_default()),
            "sha256": sha256(&sh.read_binary_file(path)?),
            "files": [{"from": "*/*", "to": "."}],
            "bin": os.file_name(KUBECTL_PLUGIN),
        }))
    };
    let spec = json!({
        "version": format!("v{VERSION}"),
        "homepage": home.clone().unwrap_or_default(),
        "shortDescription": "See and stop the failures of deleted pods",
        "description": "Reports what pod termination costs each workload, and gives manifests cni-drain's preStop gate.",
        "platforms": tarballs.iter().map(entry).collect::<Result<Vec<_>, _>>()?,
    });
    let manifest = json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2", "kind": "Plugin",
        "metadata": {"name": "cni-drain"}, "spec": spec,
    });
    Ok(format!("{manifest:#}\n"))
}
