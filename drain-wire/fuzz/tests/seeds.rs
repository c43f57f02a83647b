//! Each seed passes its target's checks. What the fuzzer finds is added to them.

use std::fs;

use drain_wire_fuzz::{http1, http2, shift, tables};

#[test]
fn each_seed_passes() {
    for (target, check) in [
        ("http1", http1::check as fn(&[u8])),
        ("http2", http2::check),
        ("shift", shift::check),
        ("tables", tables::check),
    ] {
        let seeds = Vec::from_iter(fs::read_dir(format!("seeds/{target}")).unwrap());
        assert!(!seeds.is_empty());
        for path in seeds.into_iter().map(|entry| entry.unwrap().path()) {
            println!("{}", path.display());
            check(&fs::read(path).unwrap());
        }
    }
}
