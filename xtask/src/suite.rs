//! Unpacks packages from another Debian suite than the machine's own. Nothing is installed.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use xshell::{Shell, cmd};

use crate::{arch::Arch, tools};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Debian 13, from which whole roots are made.
pub const ROOT_SUITE: &str = "trixie";

/// The packages alone.
pub fn unpack(sh: &Shell, name: &str, suite: &str, packages: &[&str]) -> anyhow::Result<PathBuf> {
    fetch(sh, name, suite, &["download"], packages)
}

/// With all that they depend on, which makes a root that they can run in.
pub fn unpack_root(
    sh: &Shell,
    name: &str,
    arch: Arch,
    packages: &[&str],
) -> anyhow::Result<PathBuf> {
    let [one, all] =
        ["Architecture", "Architectures"].map(|key| format!("--option=APT::{key}={}", arch.name()));
    fetch(
        sh,
        name,
        ROOT_SUITE,
        &["install", "--download-only", "--no-install-recommends", &one, &all],
        packages,
    )
}

/// It uses the machine's own Debian mirror. apt checks the suite's signature against `KEYRING`,
/// and each package against the signed index.
fn fetch(
    sh: &Shell,
    name: &str,
    suite: &str,
    command: &[&str],
    packages: &[&str],
) -> anyhow::Result<PathBuf> {
    let contents: Vec<_> = packages.iter().map(|package| format!("{package}/{suite}")).collect();
    let contents: Vec<_> = contents.iter().map(String::as_str).collect();
    tools::once(sh, name, &contents, |root| {
        ensure!(Path::new(KEYRING).exists(), "there is no {KEYRING} to check signatures with");
        let scratch = sh.create_temp_dir()?;
        let dir = scratch.path().display();
        let _inside = sh.push_dir(scratch.path());
        sh.create_dir("lists/partial")?;
        sh.write_file("status", "")?;
        sh.write_file(
            "sources.list",
            format!("deb [signed-by={KEYRING}] {} {suite} main\n", mirror(sh)?),
        )?;
        let options = [
            format!("Dir::Etc::SourceList={dir}/sources.list"),
            "Dir::Etc::SourceParts=-".to_owned(),
            format!("Dir::State::Lists={dir}/lists"),
            // As if nothing were installed. apt puts its lock beside this file.
            format!("Dir::State::Status={dir}/status"),
            format!("Dir::Cache={dir}"),
            format!("Dir::Cache::Archives={dir}"),
            "APT::Sandbox::User=root".to_owned(),
            // Whatever the machine's own configuration allows.
            "Acquire::AllowInsecureRepositories=false".to_owned(),
            "APT::Get::AllowUnauthenticated=false".to_owned(),
        ]
        .map(|option| format!("--option={option}"));
        let (options, own_options) =
            (&options, command.iter().filter(|word| word.starts_with("--option")));
        cmd!(sh, "apt-get -qq {options...} {own_options...} update --error-on=any")
            .quiet()
            .run()?;
        cmd!(sh, "apt-get -qq {options...} {command...} {packages...}").quiet().run()?;
        tools::extract_all(sh, root)
    })
}

fn mirror(sh: &Shell) -> anyhow::Result<String> {
    tools::update_package_lists(sh)?;
    let format = "$(REPO_URI)";
    let mirrors = cmd!(sh, "apt-get indextargets --format {format} 'Label: Debian'").read()?;
    mirrors.lines().next().map(str::to_owned).context("apt has no Debian mirror")
}
