//! Builds a [`Document`] from JSON, some of which is no YAML 1.1.

use std::fmt;

use serde::{
    Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{
    Problem,
    node::{Document, Kind, Layout, Style},
};

/// `None` unless it is all JSON objects. YAML's flow style starts with a brace too.
pub fn split(text: &str) -> Option<Vec<&str>> {
    let values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    values.map(|value| Some(value.ok()?.get()).filter(|json| json.starts_with('{'))).collect()
}

pub fn document(source: &str) -> Result<Document<'_>, Problem> {
    let mut document = Document::new(source);
    add(&mut document, source, 0).map(|()| document)
}

/// `json` is a part of the document's source.
fn add(document: &mut Document<'_>, json: &str, depth: usize) -> Result<(), Problem> {
    let start = json.as_ptr().addr() - document.source.as_ptr().addr();
    let fail = |error: serde_json::Error| Problem::at(start, error);
    let (kind, children) = match json.as_bytes().first() {
        Some(b'{') => {
            let mut reader = serde_json::Deserializer::from_str(json);
            (Kind::Map(Layout::Braces), reader.deserialize_map(KeysAndValues).map_err(fail)?)
        }
        Some(b'[') => (Kind::List, serde_json::from_str(json).map_err(fail)?),
        Some(b'"') => {
            // Half of a surrogate pair is no text, and Go takes it.
            let text = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
            (document.scalar(&text, Style::String), Vec::new())
        }
        _ => (document.scalar(json, Style::Plain), Vec::new()),
    };
    let index = document.open(kind, start..start + json.len(), depth)?;
    children.into_iter().try_for_each(|child| add(document, child.get(), depth + 1))?;
    document.close(index, Some(start + json.len()));
    Ok(())
}

struct KeysAndValues;

impl<'a> Visitor<'a> for KeysAndValues {
    type Value = Vec<&'a RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut children = Vec::new();
        while let Some((key, value)) = map.next_entry()? {
            children.extend::<[&RawValue; 2]>([key, value]);
        }
        Ok(children)
    }
}
