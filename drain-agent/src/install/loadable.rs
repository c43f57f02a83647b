//! Whether a runtime would load a config and run our plugin from it. The rules are libcni's.

use anyhow::{Context, ensure};
use drain_core::SPEC_VERSIONS;
use serde_json::Value;

use super::json::{BOM, Object};

const SWITCHES: [&str; 3] = ["disableCheck", "disableGC", "loadOnlyInlinedPlugins"];

pub fn check_list(text: &str) -> anyhow::Result<()> {
    let top = parse(text)?;
    let plugins = top.items("plugins").context("it has no `plugins` list")?;
    check_name(top.get("name"))?;
    for key in SWITCHES.into_iter().filter(|key| top.has(key)) {
        let is_switch = switch(&top, key).is_some();
        ensure!(is_switch, "its `{key}` is not true or false, so the runtime refuses it");
    }
    for (index, span) in plugins.iter().enumerate() {
        let plugin = Object::parse_at(text, span).and_then(|plugin| check_plugin(&plugin));
        plugin.with_context(|| format!("the runtime refuses its plugin number {}", index + 1))?;
    }
    Ok(())
}

pub fn check_single(text: &str) -> anyhow::Result<()> {
    let top = parse(text)?;
    ensure!(
        top.plugin_key("type").is_some() || !top.has("plugins"),
        "it has no `type`, and only a .conflist may hold a list"
    );
    check_plugin(&top)?;
    check_name(top.plugin_key("name"))
}

/// The name of the directory in which libcni looks for more of a checked list's plugins.
pub fn drop_in_dir(list: &str) -> Option<String> {
    let top = Object::parse(list).ok()?;
    top.get("name").filter(|_| switch(&top, "loadOnlyInlinedPlugins") != Some(true))
}

/// libcni takes a boolean, or its word in any letter case.
fn switch(top: &Object<'_>, key: &str) -> Option<bool> {
    top.get(key).or_else(|| top.get::<String>(key)?.to_lowercase().parse().ok())
}

/// The list's version is forced on every plugin, and libcni picks the newest that is offered.
pub fn check_version(list: &str) -> anyhow::Result<()> {
    let top = Object::parse(list)?;
    let mut offered: Vec<String> = Vec::new();
    if top.has("cniVersions") {
        offered = top.get("cniVersions").context("its `cniVersions` is not a list of strings")?;
    }
    if top.has("cniVersion") {
        offered.push(top.get("cniVersion").context("its `cniVersion` is not a string")?);
    }
    let numbers = |version: &&String| {
        version.split('.').map(|part| part.parse().unwrap_or(u32::MAX)).collect::<Vec<_>>()
    };
    let spoken = SPEC_VERSIONS.join(", ");
    let newest = offered
        .iter()
        .max_by_key(numbers)
        .with_context(|| format!("it has no `cniVersion`, and we speak {spoken}"))?;
    ensure!(
        SPEC_VERSIONS.contains(&newest.as_str()),
        "its spec version is {newest:?}, and we speak {spoken}"
    );
    Ok(())
}

fn parse(text: &str) -> anyhow::Result<Object<'_>> {
    ensure!(
        !text.starts_with(BOM),
        "it starts with a byte-order mark, so the runtime refuses it: save it as plain UTF-8"
    );
    Object::parse(text)
}

fn check_name(name: Option<String>) -> anyhow::Result<()> {
    let name = name.context("it has no `name` string, so the runtime refuses it")?;
    let is_valid = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    ensure!(
        is_valid,
        "the runtime refuses its `name`, {name:?}: use letters, digits, `_`, `.` and `-`"
    );
    Ok(())
}

fn check_plugin(plugin: &Object<'_>) -> anyhow::Result<()> {
    let kind = plugin.plugin_key("type").context("it has no `type` string")?;
    ensure!(!kind.contains('/'), "its `type`, {kind:?}, is a path and not a name");
    for key in ["capabilities", "ipam", "dns"] {
        let is_object = |value: Value| value.is_object() || value.is_null();
        ensure!(plugin.get(key).is_none_or(is_object), "its `{key}` is not an object");
    }
    let capabilities = plugin.get::<serde_json::Map<_, _>>("capabilities").unwrap_or_default();
    ensure!(
        capabilities.values().all(|value| value.is_boolean() || value.is_null()),
        "one of its `capabilities` is not true or false"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIST: &str = r#"{"cniVersion": "1.0.0", "name": "net", "plugins": [{"type": "ptp"}]}"#;

    fn check(from: &str, to: &str) -> Result<(), String> {
        let text = LIST.replacen(from, to, 1);
        check_list(&text).and_then(|()| check_version(&text)).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn what_libcni_refuses_is_refused_with_the_cause() {
        for (from, to, cause) in [
            ("{", "\u{feff}{", "byte-order mark"),
            ("name", "Name", "no `name`"),
            (r#""net""#, "7", "no `name`"),
            ("net", "my net", "\"my net\""),
            ("net", "", "refuses its `name`"),
            ("{", r#"{"disableCheck": "yes", "#, "`disableCheck`"),
            ("{", r#"{"cniVersions": "1.0.0", "#, "`cniVersions`"),
            ("{", r#"{"cniVersions": ["1.10.0"], "#, "\"1.10.0\""),
            (r#""1.0.0""#, "1.0", "`cniVersion` is not a string"),
            ("}]", "}, {}]", "number 2: it has no `type`"),
            ("}]", "}, 5]", "number 2: it is not a JSON object"),
            ("ptp", "/opt/ptp", "is a path"),
            ("}]", r#", "ipam": "host-local"}]"#, "`ipam`"),
            ("}]", r#", "capabilities": {"portMappings": "true"}}]"#, "`capabilities`"),
        ] {
            let problem = check(from, to).unwrap_err();
            assert!(problem.contains(cause), "{to}: {problem}");
        }
    }

    #[test]
    fn what_libcni_takes_is_taken() {
        for (from, to) in [
            ("type", "Type"),
            ("{", r#"{"disableCheck": "TRUE", "disableGC": false, "#),
            (r#""1.0.0""#, r#""0.2.0", "cniVersions": ["1.0.0"]"#),
        ] {
            assert_eq!(check(from, to), Ok(()));
        }
    }
}
