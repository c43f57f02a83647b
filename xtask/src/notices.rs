//! Gathers the licences of all that is linked into the programs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use cargo_metadata::MetadataCommand;
use xshell::{Shell, cmd};

const PREFACE: &str = "\
These programs are linked statically with the software below.

The Rust standard library is under the MIT licence or the Apache License 2.0.
";

const OF_GLIBC: &str = "
The GNU C Library is under the GNU Lesser General Public License 2.1, whose text
comes last. Its source is at https://www.gnu.org/software/libc/. To link with
another version of it, build cni-drain from its own source.
";

/// Writes our two licences and `THIRD-PARTY-NOTICES` into `dir`.
pub fn write(sh: &Shell, triple: &str, programs: &[&str], dir: &Path) -> anyhow::Result<()> {
    for ours in ["LICENSE-APACHE", "LICENSE-MIT"] {
        sh.copy_file(ours, dir)?;
    }
    let has_glibc = triple.ends_with("linux-gnu");
    // The agent carries the eBPF object, and so the crates of that side.
    let packages = programs.iter().chain(&["drain-ebpf"]).map(|name| format!("--package={name}"));
    let options = [
        "--locked",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
        "--features=drain-ebpf/programs",
    ];
    let tree = cmd!(sh, "cargo tree {options...} --target {triple} {packages...}").read()?;
    let linked: BTreeSet<_> = tree.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    let options = ["--locked", "--all-features", "--filter-platform", triple].map(str::to_owned);
    let metadata =
        MetadataCommand::new().current_dir(sh.current_dir()).other_options(options).exec()?;

    let mut text = format!("{PREFACE}{}\n", if has_glibc { OF_GLIBC } else { "" });
    let mut users = BTreeMap::<String, Vec<String>>::new();
    for package in metadata.packages {
        let name = format!("{} v{}", package.name, package.version);
        // Our own crates are listed with their path, and so do not match.
        if !linked.contains(name.as_str()) {
            continue;
        }
        let [licence, source] =
            [package.license, package.repository].map(Option::unwrap_or_default);
        text += &format!("{name}: {licence}, {source}\n");
        for file in sh.read_dir(package.manifest_path.with_file_name(""))? {
            let base = file.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
            if file.is_file()
                && ["LICEN", "COPYING", "NOTICE"].iter().any(|start| base.starts_with(start))
            {
                users.entry(sh.read_file(&file)?.trim().to_owned()).or_default().push(name.clone());
            }
        }
    }
    let glibc = (
        sh.read_file("/usr/share/common-licenses/LGPL-2.1")?,
        vec!["the GNU C Library".to_owned()],
    );
    for (licence, names) in users.into_iter().chain(has_glibc.then_some(glibc)) {
        text += &format!("\n{}\nFor {}:\n\n{licence}\n", "=".repeat(80), names.join(", "));
    }
    Ok(sh.write_file(dir.join("THIRD-PARTY-NOTICES"), text)?)
}
