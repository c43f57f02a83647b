//! Edits a conflist as text. Every byte that is not our entry stays as its owner wrote it, so
//! taking the entry out gives the file back.

use std::{collections::BTreeMap, ops::Range};

use anyhow::{Context, bail, ensure};
use drain_core::{PLUGIN_NAME, SPEC_VERSIONS};
use serde::de::DeserializeOwned;
use serde_json::{Value, json, value::RawValue};

/// Names the single config from which we made a list. libcni ignores keys that it does not know.
const CONVERTED_FROM: &str = "cniDrainConvertedFrom";
const BOM: char = '\u{feff}';

struct Object<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Object<'a> {
    fn parse(text: &'a str) -> anyhow::Result<Self> {
        match serde_json::from_str(text.trim_start_matches(BOM)) {
            Ok(fields) => Ok(Self(fields)),
            Err(error) if error.is_eof() => bail!("it is empty or half-written ({error})"),
            Err(error) => bail!("it is not a JSON object ({error})"),
        }
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.0.get(key)?.get()).ok()
    }

    /// The list's version is forced on every plugin, and libcni picks the newest that is offered.
    fn check_version(&self) -> anyhow::Result<()> {
        let mut offered: Vec<String> = self.get("cniVersions").unwrap_or_default();
        offered.extend(self.get("cniVersion"));
        let numbers = |version: &&String| {
            version.split('.').map(|part| part.parse().unwrap_or(u32::MAX)).collect::<Vec<_>>()
        };
        let spoken = SPEC_VERSIONS.join(", ");
        let newest = offered
            .iter()
            .max_by_key(numbers)
            .with_context(|| format!("it has no cniVersion string, and we speak {spoken}"))?;
        ensure!(
            SPEC_VERSIONS.contains(&newest.as_str()),
            "its spec version is {newest:?}, and we speak {spoken}"
        );
        Ok(())
    }
}

pub struct Conflist<'a> {
    text: &'a str,
    top: Object<'a>,
    /// The `plugins` array, and each of its items.
    array: Range<usize>,
    plugins: Vec<Range<usize>>,
}

impl<'a> Conflist<'a> {
    pub fn parse(text: &'a str) -> anyhow::Result<Self> {
        let top = Object::parse(text)?;
        let array = *top.0.get("plugins").context("it has no `plugins`")?;
        let items: Vec<&RawValue> =
            serde_json::from_str(array.get()).context("its `plugins` is not a list")?;
        let span = |raw: &RawValue| {
            let start = raw.get().as_ptr().addr() - text.as_ptr().addr();
            start..start + raw.get().len()
        };
        Ok(Self { text, top, array: span(array), plugins: items.into_iter().map(span).collect() })
    }

    /// The text with exactly one entry of ours. An entry that is there keeps its place, because
    /// insisting on the last one would start a fight with other installers.
    pub fn with_entry(&self, entry: &Value, overwrite: bool) -> anyhow::Result<String> {
        self.top.check_version()?;
        let ours = self.ours();
        ensure!(ours.len() < self.plugins.len(), "it has no main plugin to chain after");
        match ours[..] {
            [only] if only > 0 => {
                let span = self.plugins[only].clone();
                let is_right = !overwrite
                    || serde_json::from_str::<Value>(&self.text[span.clone()])
                        .is_ok_and(|found| found == *entry);
                Ok(if is_right {
                    self.text.to_owned()
                } else {
                    self.splice(span, &entry.to_string())
                })
            }
            [] => {
                let last = &self.plugins[self.plugins.len() - 1];
                let before = &self.text[..last.start];
                let indent = &before[before.trim_end().len()..];
                Ok(self.splice(last.end..last.end, &format!(",{indent}{entry}")))
            }
            // At the head of the chain it cannot work, and two would hold twice.
            [.., newest] => {
                let kept = serde_json::from_str(&self.text[self.plugins[newest].clone()])
                    .ok()
                    .filter(|_| !overwrite);
                Conflist::parse(&self.without_entry())?
                    .with_entry(kept.as_ref().unwrap_or(entry), overwrite)
            }
        }
    }

    pub fn without_entry(&self) -> String {
        let Some(&index) = self.ours().last() else { return self.text.to_owned() };
        let entry = &self.plugins[index];
        let text = match index.checked_sub(1) {
            Some(previous) => self.splice(self.plugins[previous].end..entry.end, ""),
            None => self
                .splice(entry.start..self.plugins.get(1).map_or(entry.end, |next| next.start), ""),
        };
        Conflist::parse(&text).map_or_else(|_| text.clone(), |list| list.without_entry())
    }

    pub fn converted_from(&self) -> Option<String> {
        self.top.get(CONVERTED_FROM)
    }

    /// The name and text of the single config that we wrapped, unless others have joined the list.
    pub fn unwrap_single(&self) -> Option<(String, String)> {
        let name = self.converted_from().filter(|_| self.plugins.len() == 1)?;
        Some((
            name,
            [bom_of(self.text), &self.text[self.array.start + 1..self.array.end - 1]].concat(),
        ))
    }

    fn ours(&self) -> Vec<usize> {
        let is_ours = |span: &Range<usize>| {
            Object::parse(&self.text[span.clone()])
                .is_ok_and(|plugin| plugin.get::<String>("type").as_deref() == Some(PLUGIN_NAME))
        };
        (0..self.plugins.len()).filter(|&index| is_ours(&self.plugins[index])).collect()
    }

    fn splice(&self, span: Range<usize>, with: &str) -> String {
        [&self.text[..span.start], with, &self.text[span.end..]].concat()
    }
}

/// A single config as a list. The name keys libcni's cache and the IPAM's store, so it stays.
pub fn wrap(single: &str, file_name: &str) -> anyhow::Result<String> {
    let top = Object::parse(single)?;
    ensure!(top.0.contains_key("type"), "it has no `type`, and only a .conflist may hold a list");
    top.check_version()?;
    let name: String = top.get("name").context("it has no `name`")?;
    let version: String = top.get("cniVersion").context("it has no `cniVersion`")?;
    let (bom, body) = (bom_of(single), single.trim_start_matches(BOM));
    let (version, name, file_name) = (json!(version), json!(name), json!(file_name));
    Ok(format!(
        "{bom}{{\"cniVersion\": {version}, \"name\": {name}, \"{CONVERTED_FROM}\": {file_name}, \"plugins\": [{body}]}}\n"
    ))
}

fn bom_of(text: &str) -> &str {
    &text[..text.len() - text.trim_start_matches(BOM).len()]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn entry() -> Value {
        json!({"type": "cni-drain", "deadline": "5s"})
    }

    fn types(text: &str) -> Vec<String> {
        let json: Value = serde_json::from_str(text.trim_start_matches(BOM)).unwrap();
        json["plugins"]
            .as_array()
            .unwrap()
            .iter()
            .map(|plugin| plugin["type"].as_str().unwrap().to_owned())
            .collect()
    }

    fn install(text: &str) -> anyhow::Result<String> {
        Conflist::parse(text)?.with_entry(&entry(), true)
    }

    #[test]
    fn an_entry_keeps_its_place_and_doubles_go() {
        let list = |types: &[&str]| {
            json!({"cniVersion": "1.0.0", "plugins": types.iter().map(|name| json!({"type": name})).collect::<Vec<_>>()}).to_string()
        };
        let after = |before: &[&str]| types(&install(&list(before)).unwrap());
        assert_eq!(after(&["ptp", "cni-drain", "istio-cni"]), ["ptp", "cni-drain", "istio-cni"]);
        assert_eq!(
            after(&["ptp", "cni-drain", "portmap", "cni-drain"]),
            ["ptp", "portmap", "cni-drain"]
        );
        assert_eq!(after(&["cni-drain", "ptp"]), ["ptp", "cni-drain"]);
        assert!(install(&list(&["cni-drain"])).is_err());
    }

    #[test]
    fn the_newest_offered_version_decides() {
        let with =
            |versions: &str| install(&format!(r#"{{{versions}, "plugins": [{{"type": "ptp"}}]}}"#));
        assert!(with(r#""cniVersion": "0.2.0", "cniVersions": ["1.0.0"]"#).is_ok());
        assert!(
            with(r#""cniVersion": "1.0.0", "cniVersions": ["1.10.0"]"#)
                .unwrap_err()
                .to_string()
                .contains("1.10.0")
        );
    }

    proptest! {
        #![proptest_config(drain_core::seeded!())]

        #[test]
        fn any_layout_comes_back_byte_for_byte(gaps in prop::collection::vec("[ \t\r\n]{0,3}", 5), note: String, bom in "\u{feff}?") {
            let [a, b, c, d, e] = &gaps[..] else { unreachable!() };
            let single = format!(r#"{a}{{"note":{},"type":"ptp",{b}"name":"n","cniVersion":"0.3.1","big":1e999}}{c}"#, json!(note));
            let list = format!(r#"{bom}{d}{{"plugins":[{single},{e}{{"type":"portmap"}}{a}],"cniVersion":"0.4.0"}}{b}"#);

            let installed = install(&list).unwrap();
            prop_assert_eq!(types(&installed.replace("1e999", "1")), ["ptp", "portmap", "cni-drain"]);
            prop_assert_eq!(&install(&installed).unwrap(), &installed);
            prop_assert_eq!(Conflist::parse(&installed).unwrap().without_entry(), list);

            let single = bom + &single;
            let wrapped = install(&wrap(&single, "1.conf").unwrap()).unwrap();
            let bare = Conflist::parse(&wrapped).unwrap().without_entry();
            prop_assert_eq!(Conflist::parse(&bare).unwrap().unwrap_single(), Some(("1.conf".to_owned(), single)));
        }

        #[test]
        fn a_damaged_list_is_refused_or_comes_back(at in 0..70usize, damage in ".{0,2}") {
            let mut list = r#"{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"ptp"},{"type":"portmap"}]}"#.to_owned();
            list.replace_range(at..=at, &damage);
            if let Ok(installed) = install(&list) {
                prop_assert_eq!(Conflist::parse(&installed).unwrap().without_entry(), list);
            }
        }
    }
}
