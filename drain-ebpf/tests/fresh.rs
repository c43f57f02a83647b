//! The committed objects must come from the committed sources.

use std::{collections::BTreeSet, fs, path::PathBuf};

use sha2::{Digest, Sha256};

fn files_under(path: PathBuf) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(&path) else { return vec![path] };
    entries.flat_map(|entry| files_under(entry.unwrap().path())).collect()
}

#[test]
fn the_objects_were_built_from_these_sources() {
    let roots = ["Cargo.toml", "src", "object", "../drain-wire/src"];
    let files = roots.map(PathBuf::from).into_iter().flat_map(files_under);
    let found: BTreeSet<_> = files
        .filter(|path| path.extension().is_some())
        .map(|path| format!("{:x}  {}", Sha256::digest(fs::read(&path).unwrap()), path.display()))
        .collect();
    let recorded: BTreeSet<_> =
        include_str!("../object/SHA256SUMS").lines().map(str::to_owned).collect();
    let changed: Vec<_> = found.symmetric_difference(&recorded).collect();
    assert!(changed.is_empty(), "run `cargo xtask build-ebpf`; these differ: {changed:#?}");
}
