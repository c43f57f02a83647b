//! Multus passes each call on to another config. This finds that config.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::json::{Object, Span};

pub const TYPES: [&str; 2] = ["multus", "multus-shim"];

/// Where Multus's own manifests mount the host's config directory, less their `/host`.
const USUAL_DIR: &str = "etc/cni/net.d";

/// The config of a pod's main interface.
pub enum Delegate {
    /// Inside Multus's own file.
    Inline(Span),
    /// The value of `clusterNetwork`: a path as Multus sees it, or the name of a network.
    Named(String),
}

/// `None` if the config is not Multus's.
pub fn delegate(config: &str) -> Option<anyhow::Result<Delegate>> {
    let multus = plugin(config)?;
    let first_inlined = || multus.items("delegates")?.into_iter().next().map(Delegate::Inline);
    let found = multus.plugin_key("clusterNetwork").map(Delegate::Named).or_else(first_inlined);
    Some(found.context("it has neither `clusterNetwork` nor `delegates`"))
}

/// Every config that is inlined in this one.
pub fn inlined(config: &str) -> Vec<Span> {
    plugin(config).and_then(|multus| multus.items("delegates")).unwrap_or_default()
}

/// The file in `conf_dir` that `clusterNetwork` names.
pub fn file_named(network: &str, conf_dir: &Path) -> anyhow::Result<PathBuf> {
    ensure!(
        network.contains('/'),
        "Multus delegates to the network {network:?}, which is not a file: add our entry to that \
         network by hand, or set `clusterNetwork` to a file's path"
    );
    let path = Path::new(network);
    let is_conf_dir = |dir: &Path| {
        dir.ends_with(USUAL_DIR) || dir.ends_with(conf_dir.strip_prefix("/").unwrap_or(conf_dir))
    };
    let name = path.file_name().filter(|_| path.parent().is_some_and(is_conf_dir));
    name.map(|name| conf_dir.join(name)).with_context(|| {
        format!(
            "Multus delegates to {network}, which is not a file in {}: set cni.confDir \
             (--cni-conf-dir) to the host's directory that has it",
            conf_dir.display()
        )
    })
}

fn plugin(config: &str) -> Option<Object<'_>> {
    let top = Object::parse(config).ok()?;
    let main = match top.items("plugins") {
        Some(plugins) => Object::parse_at(config, plugins.first()?).ok()?,
        None => top,
    };
    main.plugin_key("type").is_some_and(|kind| TYPES.contains(&kind.as_str())).then_some(main)
}
