//! Finds the parts of a JSON text, so that one can be replaced and the rest keep its bytes.

use std::{collections::BTreeMap, ops::Range};

use anyhow::bail;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

pub const BOM: char = '\u{feff}';

/// Where a value lies in a text.
pub type Span = Range<usize>;

pub struct Object<'a> {
    text: &'a str,
    fields: BTreeMap<String, &'a RawValue>,
}

impl<'a> Object<'a> {
    pub fn parse(text: &'a str) -> anyhow::Result<Self> {
        Self::parse_at(text, &(0..text.len()))
    }

    /// Reads one object inside `text`. The spans that it gives are spans of all of `text`.
    pub fn parse_at(text: &'a str, span: &Span) -> anyhow::Result<Self> {
        match serde_json::from_str(text[span.clone()].trim_start_matches(BOM)) {
            Ok(fields) => Ok(Self { text, fields }),
            Err(error) if error.is_eof() => bail!("it is empty or half-written ({error})"),
            Err(error) => bail!("it is not a JSON object ({error})"),
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.fields.contains_key(key)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.fields.get(key)?.get()).ok()
    }

    /// A plugin's key that is a string and not empty. Go reads these in any letter case.
    pub fn plugin_key(&self, key: &str) -> Option<String> {
        let typed = self.fields.keys().rfind(|typed| typed.eq_ignore_ascii_case(key))?;
        self.get::<String>(typed).filter(|value| !value.is_empty())
    }

    pub fn span(&self, key: &str) -> Option<Span> {
        self.fields.get(key).map(|raw| self.span_of(raw))
    }

    /// The items of a list. `None` if the key is missing or is not a list.
    pub fn items(&self, key: &str) -> Option<Vec<Span>> {
        let items: Vec<&RawValue> = serde_json::from_str(self.fields.get(key)?.get()).ok()?;
        Some(items.into_iter().map(|raw| self.span_of(raw)).collect())
    }

    fn span_of(&self, raw: &RawValue) -> Span {
        let start = raw.get().as_ptr().addr() - self.text.as_ptr().addr();
        start..start + raw.get().len()
    }
}

pub fn splice(text: &str, span: Span, with: &str) -> String {
    [&text[..span.start], with, &text[span.end..]].concat()
}
