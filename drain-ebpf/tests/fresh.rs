//! The committed objects must come from the committed sources.

use std::{collections::BTreeSet, fs};

use sha2::{Digest, Sha256};

#[test]
fn the_objects_were_built_from_these_sources() {
    let in_dir = |dir| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let files =
        ["src", "src/programs", "object"].into_iter().flat_map(in_dir).chain(["Cargo.toml".into()]);
    let found: BTreeSet<_> = files
        .filter(|path| path.extension().is_some())
        .map(|path| format!("{:x}  {}", Sha256::digest(fs::read(&path).unwrap()), path.display()))
        .collect();
    let recorded: BTreeSet<_> =
        include_str!("../object/SHA256SUMS").lines().map(str::to_owned).collect();
    let changed: Vec<_> = found.symmetric_difference(&recorded).collect();
    assert!(changed.is_empty(), "run `cargo xtask build-ebpf`; these differ: {changed:#?}");
}
