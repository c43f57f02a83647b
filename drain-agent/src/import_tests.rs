//! Imports point one way, and each part keeps clear of what it should know nothing of.

use std::{fs, path::Path};

/// The source of a module, less its unit tests and comments.
fn source_of(path: &Path) -> String {
    if path.is_dir() {
        let files = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
        return files
            .filter(|file| !file.ends_with("tests.rs") && !file.ends_with("tests"))
            .map(|file| source_of(&file))
            .collect();
    }
    let text = fs::read_to_string(path.with_extension("rs")).unwrap();
    let code = text.split("#[cfg(test)]").next().unwrap().lines();
    code.filter(|line| !line.trim().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// The modules that `source` names after `crate::`, alone or in braces.
fn imports(source: &str) -> Vec<String> {
    let word = |text: &str| text.trim().chars().take_while(char::is_ascii_lowercase).collect();
    let mut found = Vec::new();
    for rest in source.split("crate::").skip(1) {
        let mut depth = 0;
        found.push(word(rest.trim_start_matches('{')));
        for (at, c) in rest.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) => break,
                (1, ',') => found.push(word(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    found.retain(|name: &String| !name.is_empty());
    found
}

#[test]
fn each_module_imports_only_from_the_groups_below_its_own() {
    assert_eq!(imports("use crate::{a::{x, y}, b};\nuse crate::c::z;"), ["a", "b", "c"]);
    let main = source_of(Path::new("src/main"));
    let modules = |group: &str| -> Vec<String> {
        group.lines().filter_map(|line| Some(line.strip_prefix("mod ")?.replace(';', ""))).collect()
    };
    let groups: Vec<_> =
        main.split("\n\n").map(modules).filter(|group| !group.is_empty()).collect();
    assert!(groups.len() >= 7);
    for (level, group) in groups.iter().enumerate() {
        let below = groups[level + 1..].concat();
        for module in group {
            for import in imports(&source_of(&Path::new("src").join(module))) {
                assert!(import == *module || below.contains(&import), "{module} imports {import}");
            }
        }
    }
}

#[test]
fn each_part_keeps_to_its_own_libraries() {
    for (modules, foreign) in [
        ("model", "tokio aya fs:: ::now( elapsed( remaining( unix_millis metrics tracing"),
        ("model node gate journal serve install ebpf", "k8s_openapi kube::"),
        ("model node gate journal serve install ebpf kube app", "clap"),
    ] {
        for module in modules.split(' ') {
            let source = source_of(&Path::new("src").join(module));
            for name in foreign.split(' ') {
                assert!(!source.contains(name), "{module} uses {name}");
            }
        }
    }
}
