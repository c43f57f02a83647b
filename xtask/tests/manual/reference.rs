//! The pages of `docs/reference` that come from doc comments and from the chart. `cargo xtask reference` writes them.

use std::{collections::BTreeMap, fs};

use expect_test::expect_file;
use heck::ToLowerCamelCase;

use crate::{
    project,
    source::{Member, Type, constants, types},
};

fn check(page: &str, text: &str) {
    expect_file![project(&format!("docs/reference/{page}"))].assert_eq(text);
}

fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let start = format!("| {} |\n{}|\n", headings.join(" | "), "|---".repeat(headings.len()));
    rows.into_iter().fold(start, |text, cells| text + &format!("| {} |\n", cells.join(" | ")))
}

fn members(file: &str, name: &str) -> Vec<Member> {
    types(file).into_iter().find(|it| it.name == name).unwrap().members
}

fn row(name: &str, doc: &str) -> Vec<String> {
    assert!(!doc.is_empty(), "{name} needs a comment");
    vec![format!("`{name}`"), doc.to_owned()]
}

#[test]
fn the_reference_has_each_setting() {
    let keys = |file, name| {
        let rows =
            members(file, name).into_iter().map(|it| row(&it.name.to_lower_camel_case(), &it.doc));
        table(&["Key", "Meaning"], rows)
    };
    let files = [
        "drain-pod/src/label/mode.rs",
        "drain-pod/src/label/settings.rs",
        "drain-api/src/settings.rs",
        "drain-agent/src/kube/taints.rs",
        "drain-pod/src/label/original.rs",
        "kubectl-plugin/src/inject.rs",
        "drain-api/src/termination.rs",
    ];
    let ours =
        files.into_iter().flat_map(constants).filter(|(name, _)| name.starts_with("cni-drain/"));
    let page = format!(
        "# Settings

A duration is read as Go writes it, such as `1m30s` or `500ms`, and a bare number is seconds. Letter case and surrounding spaces do not matter.
A value that cannot be read gives the default, and a warning that names it.

## Hook parameters

These go in the query of a hook's path, or in the annotation `cni-drain/gate-parameters`. The chart's `gate` values set their defaults.

{}
## Labels and annotations

{}
## Plugin keys

The chart sets these under `plugin`. With no chart, they go in the last entry of the node's conflist:

```json
{{\"type\": \"cni-drain\", \"capabilities\": {{\"io.kubernetes.cri.pod-annotations\": true}}}}
```

{}",
        keys("drain-pod/src/parameters.rs", "Key"),
        table(&["Name", "Meaning"], ours.map(|(name, doc)| row(&name, &doc))),
        keys("drain-api/src/settings.rs", "Settings"),
    );
    check("settings.md", &page);
}

#[test]
fn the_reference_has_each_event() {
    let reasons = members("drain-agent/src/kube/wording.rs", "Reason");
    let page = format!(
        "# Events

Events outlive their pod. List them with `kubectl get events --field-selector source=cni-drain`.

An agent sends a burst of 50 Warnings, 50 `Terminated` and 50 other Events, and then one of each every 2 s. It drops the rest, but its history still has what they were about.

{}",
        table(&["Reason", "When"], reasons.iter().map(|it| row(&it.name, &it.doc)))
    );
    check("events.md", &page);
}

#[test]
fn the_reference_has_each_chart_value() {
    let values = fs::read_to_string(project("deploy/chart/values.yaml")).unwrap();
    let lines = Vec::from_iter(values.lines().skip(1).filter(|line| !line.trim().is_empty()));
    let (mut rows, mut path, mut doc) = (Vec::new(), Vec::new(), String::new());
    let depth = |line: &str| (line.len() - line.trim_start().len()) / 2;
    let mut rest = &lines[..];
    while let [line, after @ ..] = rest {
        rest = after;
        if let Some(comment) = line.trim().strip_prefix('#') {
            doc += comment;
            continue;
        }
        let (key, value) = line.trim().split_once(':').unwrap();
        path.truncate(depth(line));
        path.push(key);
        // A key with no comment only groups others.
        if !doc.is_empty() || !value.is_empty() {
            let inner = after.iter().take_while(|next| depth(next) > depth(line)).count();
            let default =
                Vec::from_iter([value].iter().chain(&after[..inner]).map(|it| it.trim())).join(" ");
            let mut cells = row(&path.join("."), std::mem::take(&mut doc).trim());
            cells.insert(1, format!("`{}`", default.trim()));
            rows.push(cells);
            rest = &after[inner..];
        }
    }
    let rows = table(&["Value", "Default", "Meaning"], rows);
    check(
        "values.md",
        &format!(
            "# Chart values\n\nA value that is left blank means its default, except that blank `resources` are none.\n\n{rows}"
        ),
    );
}

#[test]
fn the_reference_has_each_json_field() {
    let api = fs::read_dir(project("drain-api/src")).unwrap().map(|entry| entry.unwrap().path());
    let others = [
        "drain-core/src/protocol.rs",
        "kubectl-plugin/src/health.rs",
        "kubectl-plugin/src/agents.rs",
    ];
    let mut all = BTreeMap::new();
    let files = api.map(|path| format!("drain-api/src/{}", path.file_name().unwrap().display()));
    all.extend(
        files
            .chain(others.map(str::to_owned))
            .flat_map(|file| types(&file))
            .map(|it| (it.name.clone(), it)),
    );
    for (file, name) in [
        ("drain-pod/src/report.rs", "ReportRow"),
        ("kubectl-plugin/src/preview/row.rs", "PreviewRow"),
    ] {
        all.extend(
            types(file)
                .into_iter()
                .map(|it| (if it.name == "Row" { name.to_owned() } else { it.name.clone() }, it)),
        );
    }
    let mut page = include_str!("json_preface.md").to_owned();
    let mut done = Vec::new();
    // Each type that the page links to gets a section, and may link to more.
    while let Some(name) = page
        .split('[')
        .filter_map(|rest| Some(rest.split_once("](#")?.0.to_owned()))
        .find(|it| !done.contains(it))
    {
        page += &section(&name, &all);
        done.push(name);
    }
    check("json.md", &page);
}

fn section(name: &str, all: &BTreeMap<String, Type>) -> String {
    let Type { doc, is_enum, tag, members, .. } = &all[name];
    // A comment that links to code is for those who read that.
    let doc =
        if doc.is_empty() || doc.contains("[`") { String::new() } else { format!("{doc}\n\n") };
    let body = if *is_enum {
        let heading = tag.as_ref().map_or("Value".to_owned(), |tag| format!("`{tag}`"));
        table(
            &[&heading, "Meaning"],
            members.iter().map(|it| vec![format!("`{}`", it.name), it.doc.clone()]),
        )
    } else {
        table(&["Field", "Type", "Meaning"], fields(members, all))
    };
    format!("\n## {name}\n\n{doc}{body}")
}

fn fields(members: &[Member], all: &BTreeMap<String, Type>) -> Vec<Vec<String>> {
    let rows = |Member { name, doc, kind, is_flattened }: &Member| {
        let inner = kind.last().unwrap();
        if *is_flattened {
            return fields(&all[inner].members, all);
        }
        let single = match inner.as_str() {
            "bool" => "boolean".to_owned(),
            "String" | "PathBuf" | "SocketAddr" => "text".to_owned(),
            _ if all.contains_key(inner) => format!("[{inner}](#{})", inner.to_lowercase()),
            _ => "number".to_owned(),
        };
        let has = |wrapper: &str| kind.iter().any(|name| name == wrapper);
        let (list, null) =
            (if has("Vec") { "list of " } else { "" }, if has("Option") { " or null" } else { "" });
        vec![vec![format!("`{name}`"), format!("{list}{single}{null}"), doc.clone()]]
    };
    members.iter().flat_map(rows).collect()
}
