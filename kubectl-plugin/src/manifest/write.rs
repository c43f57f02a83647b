//! Spells what is new in a document. A serializer would go by another version of YAML than Kubernetes reads.

use serde_json::Value;

use super::{
    Change,
    node::{Node, Style},
    scalar::{quote, resolve, spell},
};

#[derive(Clone, Copy)]
pub struct Writer {
    pub is_json: bool,
    pub line_end: &'static str,
}

impl Writer {
    pub fn string(self, text: &str) -> String {
        if self.is_json { quote(text) } else { spell(text) }
    }

    /// On one line.
    pub fn value(self, value: &Value) -> String {
        match value {
            Value::String(text) => self.string(text),
            Value::Array(items) => enclosed('[', items.iter().map(|item| self.value(item)), ']'),
            Value::Object(entries) => {
                let entry = |(key, value): (&String, _)| {
                    format!("{}: {}", self.string(key), self.value(value))
                };
                enclosed('{', entries.iter().map(entry), '}')
            }
            other => other.to_string(),
        }
    }

    /// Whole lines, for an entry of a block.
    pub fn entry(self, key: &str, value: &Value, indent: usize) -> String {
        let start = format!("{:indent$}{}:", "", self.string(key));
        match self.block(value, indent + 2) {
            Some(block) => start + self.line_end + &block,
            None => format!("{start} {}{}", self.value(value), self.line_end),
        }
    }

    /// Whole lines. `None` for a value that needs none of its own.
    pub fn block(self, value: &Value, indent: usize) -> Option<String> {
        let entries = value.as_object().filter(|entries| !entries.is_empty())?;
        Some(entries.iter().map(|(key, value)| self.entry(key, value, indent)).collect())
    }

    /// A node as a change leaves it, on one line and with its aliases written out. Each scalar keeps its type.
    pub fn node(self, node: Node<'_>, change: Option<&Change>) -> String {
        match (change, node.scalar()) {
            (Some(change @ Change::Set(_)), _) | (Some(change), Some(_)) => {
                self.value(&change.to_value())
            }
            (None, Some(("", Style::Plain))) => "null".to_owned(),
            (None, Some((text, Style::Plain))) if resolve(text).is_some() => text.to_owned(),
            (None, Some((text, Style::Binary))) => format!("!!binary {}", quote(text)),
            (None, Some((text, _))) => self.string(text),
            _ if node.is_map() => self.map(node, change),
            _ => {
                let item = |(index, item)| self.node(item, change.and_then(|it| it.of_item(index)));
                enclosed('[', node.items().enumerate().map(item), ']')
            }
        }
    }

    fn map(self, map: Node<'_>, change: Option<&Change>) -> String {
        let (all, mut names) = (map.entries(), std::collections::HashSet::new());
        let mut counted =
            Vec::from_iter(all.into_iter().rev().filter(|entry| names.insert(entry.name())));
        counted.reverse();
        let old = counted.into_iter().filter_map(|entry| {
            let change = change.and_then(|change| change.of_entry(entry.name()));
            let text =
                || format!("{}: {}", self.node(entry.key, None), self.node(entry.value, change));
            (change != Some(&Change::Remove)).then(text)
        });
        let changes = if let Some(Change::Entries(all)) = change { &all[..] } else { &[] };
        let new = changes
            .iter()
            .filter(|(key, change)| !names.contains(&**key) && *change != Change::Remove);
        let new = new.map(|(key, change)| {
            format!("{}: {}", self.string(key), self.value(&change.to_value()))
        });
        enclosed('{', old.chain(new), '}')
    }
}

fn enclosed(open: char, parts: impl Iterator<Item = String>, close: char) -> String {
    format!("{open}{}{close}", Vec::from_iter(parts).join(", "))
}
