//! Builds earlier releases from this repository's history, for the tests of compatibility.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use serde_json::json;
use xshell::{Shell, cmd};

use crate::{
    binaries::{self, PRODUCT},
    image,
    tools::{self, unavailable},
};

pub struct Release {
    version: &'static str,
    commit: &'static str,
}

pub const LATEST: Release = Release { version: "0.3.0", commit: "cf43ee4" };

/// A directory with the release's tree, its `bin/` and its `image.tar`.
pub fn built(sh: &Shell, Release { version, commit }: Release) -> anyhow::Result<PathBuf> {
    let contents = format!("the build of commit {commit}");
    tools::once(sh, &format!("release-{version}"), &[&contents], |root| {
        let spare = binaries::spare_target(sh)?;
        let _target = sh.push_env("CARGO_TARGET_DIR", spare.path());
        build(sh, version, commit, root)
    })
}

fn build(sh: &Shell, version: &str, commit: &str, root: &Path) -> anyhow::Result<()> {
    let revision = format!("{commit}^{{commit}}");
    let commit = cmd!(sh, "git rev-parse --verify --quiet {revision}").read().map_err(|_| {
        unavailable(format!("this clone lacks commit {commit}: run `git fetch --unshallow`"))
    })?;
    sh.create_dir(root)?;
    let tree = cmd!(sh, "git archive {commit}").quiet().output()?.stdout;
    cmd!(sh, "tar --extract --directory {root}").stdin(tree).quiet().run()?;
    // With today's versions of its dependencies, and today's profile, those that are built already serve.
    sh.copy_file("Cargo.lock", root)?;
    let _profile = [("CODEGEN_UNITS", "1"), ("PANIC", "abort")]
        .map(|(key, value)| sh.push_env(format!("CARGO_PROFILE_RELEASE_{key}"), value));

    // Cargo tells crates apart by version and not by place, so these get a version of their own.
    let _inside = sh.push_dir(root);
    let manifest = sh.read_file("Cargo.toml")?;
    let renamed = manifest.replace(
        &format!("\nversion = \"{version}\""),
        &format!("\nversion = \"{version}-released\""),
    );
    ensure!(renamed != manifest, "the release's Cargo.toml has another version");
    let on_all_cores = "\n[profile.release.package.drain-agent]\ncodegen-units = 16\n";
    sh.write_file("Cargo.toml", renamed + on_all_cores)?;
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
}
