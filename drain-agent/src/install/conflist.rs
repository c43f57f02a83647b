//! Edits a conflist as text. Every byte that is not our entry stays as its owner wrote it, so
//! taking the entry out gives the file back.

use anyhow::{Context, ensure};
use drain_core::PLUGIN_NAME;
use serde_json::{Value, json};

use super::json::{BOM, Object, Span, splice};

/// Names the single config from which we made a list. libcni ignores keys that it does not know.
const CONVERTED_FROM: &str = "cniDrainConvertedFrom";

pub struct Conflist<'a> {
    text: &'a str,
    top: Object<'a>,
    /// The `plugins` array, and each of its items.
    array: Span,
    plugins: Vec<Span>,
}

impl<'a> Conflist<'a> {
    pub fn parse(text: &'a str) -> anyhow::Result<Self> {
        let top = Object::parse(text)?;
        let array = top.span("plugins").context("it has no `plugins`")?;
        let plugins = top.items("plugins").context("its `plugins` is not a list")?;
        Ok(Self { text, top, array, plugins })
    }

    /// Each plugin's `type`, in the order of ADD. It is empty for a plugin that has none.
    pub fn types(&self) -> Vec<String> {
        let type_of = |span| Object::parse_at(self.text, span).ok()?.plugin_key("type");
        self.plugins.iter().map(|span| type_of(span).unwrap_or_default()).collect()
    }

    pub fn entry(&self) -> Option<Value> {
        serde_json::from_str(&self.text[self.plugins[*self.ours().last()?].clone()]).ok()
    }

    pub fn has_entry(&self) -> bool {
        !self.ours().is_empty()
    }

    /// The text with exactly one entry of ours. An entry that is there keeps its place, because
    /// insisting on the last one would start a fight with other installers.
    pub fn with_entry(&self, entry: &Value) -> anyhow::Result<String> {
        let ours = self.ours();
        ensure!(ours.len() < self.plugins.len(), "it has no main plugin to chain after");
        match ours[..] {
            [only] if only > 0 && self.entry().as_ref() == Some(entry) => Ok(self.text.to_owned()),
            [only] if only > 0 => {
                Ok(splice(self.text, self.plugins[only].clone(), &entry.to_string()))
            }
            [] => {
                let last = &self.plugins[self.plugins.len() - 1];
                let before = &self.text[..last.start];
                let indent = &before[before.trim_end().len()..];
                Ok(splice(self.text, last.end..last.end, &format!(",{indent}{entry}")))
            }
            // At the head of the chain it cannot work, and two would hold twice.
            _ => Conflist::parse(&self.without_entry())?.with_entry(entry),
        }
    }

    pub fn without_entry(&self) -> String {
        let Some(&index) = self.ours().last() else { return self.text.to_owned() };
        let entry = &self.plugins[index];
        let with_its_comma = match index.checked_sub(1) {
            Some(previous) => self.plugins[previous].end..entry.end,
            None => entry.start..self.plugins.get(1).map_or(entry.end, |next| next.start),
        };
        let text = splice(self.text, with_its_comma, "");
        Conflist::parse(&text).map_or_else(|_| text.clone(), |list| list.without_entry())
    }

    pub fn converted_from(&self) -> Option<String> {
        self.top.get(CONVERTED_FROM)
    }

    /// The single config that we wrapped, unless other installers have joined the list.
    pub fn unwrap_single(&self) -> Option<String> {
        self.converted_from()?;
        let bare = self.without_entry();
        let list = Conflist::parse(&bare).ok().filter(|list| list.plugins.len() == 1)?;
        let bom = &bare[..bare.len() - bare.trim_start_matches(BOM).len()];
        Some([bom, &bare[list.array.start + 1..list.array.end - 1]].concat())
    }

    fn ours(&self) -> Vec<usize> {
        let types = self.types();
        (0..types.len()).filter(|&index| types[index] == PLUGIN_NAME).collect()
    }
}

/// A single config as a list. The name keys libcni's cache and the IPAM's store, so it stays.
pub fn wrap(single: &str, origin: &str) -> anyhow::Result<String> {
    let top = Object::parse(single)?;
    let name = json!(top.plugin_key("name").context("it has no `name`")?);
    let version = json!(top.plugin_key("cniVersion").context("it has no `cniVersion`")?);
    let origin = json!(origin);
    Ok(format!(
        "{{\"cniVersion\": {version}, \"name\": {name}, \"{CONVERTED_FROM}\": {origin}, \"plugins\": [{single}]}}"
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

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
        Conflist::parse(text)?.with_entry(&json!({"type": "cni-drain", "deadline": "5s"}))
    }

    #[test]
    fn an_entry_keeps_its_place_and_doubles_go() {
        let list = |types: &[&str]| {
            let plugins: Vec<_> = types.iter().map(|name| json!({"type": name})).collect();
            json!({"cniVersion": "1.0.0", "plugins": plugins}).to_string()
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

            let wrapped = bom.clone() + &install(&wrap(&single, "1.conf").unwrap()).unwrap();
            prop_assert_eq!(Conflist::parse(&wrapped).unwrap().unwrap_single(), Some(bom + &single));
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
