//! Builds earlier releases from this repository's history, for the tests of compatibility.

use std::path::PathBuf;

use anyhow::ensure;
use serde_json::json;
use xshell::{Shell, cmd};

use crate::{
    binaries::{self, PRODUCT},
    image,
    tools::{self, unavailable},
};

pub struct Release {
    commit: &'static str,
    version: &'static str,
    /// The variable by which the tests find it.
    pub variable: &'static str,
}

pub const RELEASES: [Release; 2] = [
    Release { commit: "61b6587", version: "0.1.0", variable: "CNI_DRAIN_RELEASE" },
    Release { commit: "c1fb04a", version: "0.2.0", variable: "CNI_DRAIN_RELEASE_0_2" },
];

/// A directory with the release's tree, its `bin/` and its `image.tar`.
pub fn build(sh: &Shell, release: &Release) -> anyhow::Result<PathBuf> {
    let Release { commit, version, .. } = release;
    tools::once(
        sh,
        &format!("release-{version}"),
        &[&format!("the build of commit {commit}")],
        |root| {
            let revision = format!("{commit}^{{commit}}");
            let commit =
                cmd!(sh, "git rev-parse --verify --quiet {revision}").read().map_err(|_| {
                    unavailable(format!(
                        "this clone lacks commit {commit}: run `git fetch --unshallow`"
                    ))
                })?;
            sh.create_dir(root)?;
            let tree = cmd!(sh, "git archive {commit}").quiet().output()?.stdout;
            cmd!(sh, "tar --extract --directory {root}").stdin(tree).quiet().run()?;

            // Cargo tells crates apart by version and not by place. With a version of their own, the
            // release's crates share today's dependencies and are never taken for today's crates.
            let spare = binaries::spare_target(sh)?;
            let _target = sh.push_env("CARGO_TARGET_DIR", spare.path());
            let _inside = sh.push_dir(root);
            let manifest = sh.read_file("Cargo.toml")?;
            let renamed = manifest.replace(
                &format!("\nversion = \"{version}\""),
                &format!("\nversion = \"{version}-released\""),
            );
            ensure!(renamed != manifest, "the release's Cargo.toml has another version");
            sh.write_file("Cargo.toml", renamed)?;
            cmd!(sh, "cargo update --quiet --workspace").run()?;
            let built = binaries::product(sh)?;

            let files = sh.create_temp_dir()?;
            for name in PRODUCT {
                sh.copy_file(built.join(name), sh.create_dir("bin")?)?;
                sh.copy_file(built.join(name), sh.create_dir(files.path().join("bin"))?)?;
            }
            image::link_var_run(sh, files.path())?;
            let run = json!({"Entrypoint": ["/bin/drain-agent"]});
            image::write(files.path(), "localhost/cni-drain:released", run, &root.join("image.tar"))
        },
    )
}
