//! The manual: its generated pages, its links and its length.

mod reference;
mod source;

use std::{
    fs,
    path::{Path, PathBuf},
};

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

fn pages_in(dir: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(project(dir)).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|it| it == "md")).collect()
}

/// As GitHub makes it of a heading.
fn anchor(heading: &str) -> String {
    let kept = heading
        .trim_start_matches('#')
        .trim()
        .chars()
        .filter(|&c| c.is_alphanumeric() || " -_".contains(c));
    String::from_iter(kept).to_lowercase().replace(' ', "-")
}

#[test]
fn the_pages_for_users_can_be_read_in_an_hour() {
    let pages = pages_in("docs").into_iter().chain([project("README.md")]);
    let words: usize =
        pages.map(|page| fs::read_to_string(page).unwrap().split_whitespace().count()).sum();
    assert!(words <= 12_000, "{words}");
}

#[test]
fn each_link_leads_somewhere() {
    let (mut links, mut broken) = (0, Vec::new());
    for page in ["", "docs", "docs/internals", "docs/reference"].into_iter().flat_map(pages_in) {
        for rest in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let link = rest.split(')').next().unwrap();
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = |text: String| {
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            if !target.exists()
                || !(wanted.is_empty() || fs::read_to_string(target).is_ok_and(has_heading))
            {
                broken.push(format!("{}: {link}", page.display()));
            }
            links += 1;
        }
    }
    assert!(links > 100 && broken.is_empty(), "{broken:#?}");
}
