//! A document as a tree. Each scalar keeps its spelling, so writing it back cannot change its type.

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use super::Problem;

#[derive(Clone, Debug)]
pub struct Node {
    pub line: usize,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    Scalar(Scalar),
    List(Vec<Node>),
    /// By the text of each key.
    Map(IndexMap<String, (Scalar, Node)>),
}

#[derive(Clone, Debug)]
pub struct Scalar {
    pub text: String,
    /// Only then does its spelling decide its type.
    pub is_plain: bool,
    pub tag: Option<String>,
}

impl Node {
    pub fn from_value(value: &Value, line: usize) -> Self {
        let entry = |(key, value): (&String, _)| {
            (key.clone(), (Scalar::string(key), Self::from_value(value, line)))
        };
        let content = match value {
            Value::String(text) => Content::Scalar(Scalar::string(text)),
            Value::Array(items) => {
                Content::List(items.iter().map(|item| Self::from_value(item, line)).collect())
            }
            Value::Object(entries) => Content::Map(entries.iter().map(entry).collect()),
            other => Content::Scalar(Scalar { text: other.to_string(), is_plain: true, tag: None }),
        };
        Self { line, content }
    }

    pub fn to_value(&self) -> Value {
        self.to_value_with(|_| true)
    }

    /// As the API server reads it, for which an entry with no value is none.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        let value = self.to_value_with(|value| !value.is_null());
        serde_path_to_error::deserialize(value).map_err(|error| {
            let culprit =
                error.path().iter().fold(self, |node, step| match (step, &node.content) {
                    (Segment::Seq { index }, Content::List(items)) => {
                        items.get(*index).unwrap_or(node)
                    }
                    (Segment::Map { key }, _) => node.get(key).unwrap_or(node),
                    _ => node,
                });
            Problem::at(culprit.line, error)
        })
    }

    pub fn is_map(&self) -> bool {
        matches!(self.content, Content::Map(_))
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let Content::Map(entries) = &self.content else { return None };
        Some(&entries.get(key)?.1)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        let Content::Map(entries) = &mut self.content else { return None };
        Some(&mut entries.get_mut(key)?.1)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        let Content::Scalar(scalar) = &self.get(key)?.content else { return None };
        Some(&scalar.text)
    }

    pub fn items_mut(&mut self) -> &mut [Self] {
        if let Content::List(items) = &mut self.content { items } else { &mut [] }
    }

    /// Makes the changes that lead from `before` to `after`, and leaves all else as it is spelled.
    pub fn patch(&mut self, before: &Value, after: &Value) {
        let line = self.line;
        match (before, after, &mut self.content) {
            _ if before == after => {}
            (Value::Array(old), Value::Array(new), Content::List(items))
                if old.len() == new.len() =>
            {
                items
                    .iter_mut()
                    .zip(old.iter().zip(new))
                    .for_each(|(item, (old, new))| item.patch(old, new));
            }
            (Value::Object(old), Value::Object(new), Content::Map(entries)) => {
                entries.retain(|key, _| new.contains_key(key) || !old.contains_key(key));
                for (key, value) in new.iter().filter(|&(key, value)| old.get(key) != Some(value)) {
                    let absent = || (Scalar::string(key), Self::from_value(&Value::Null, line));
                    let (_, node) = entries.entry(key.clone()).or_insert_with(absent);
                    node.patch(old.get(key).unwrap_or(&Value::Null), value);
                }
            }
            _ => *self = Self::from_value(after, line),
        }
    }

    fn to_value_with(&self, keeps_entry: fn(&Value) -> bool) -> Value {
        match &self.content {
            Content::Scalar(scalar) => scalar.to_value(),
            Content::List(items) => {
                items.iter().map(|item| item.to_value_with(keeps_entry)).collect()
            }
            Content::Map(entries) => (entries.iter())
                .map(|(key, (_, node))| (key, node.to_value_with(keeps_entry)))
                .filter(|(_, value)| keeps_entry(value))
                .collect(),
        }
    }
}

impl Scalar {
    /// It is plain only if no reader could take that for anything else.
    fn string(text: &str) -> Self {
        let is_word = text.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-./".contains(c));
        Self { text: text.to_owned(), is_plain: is_word && resolve(text).is_none(), tag: None }
    }

    fn to_value(&self) -> Value {
        let is_resolved = self.tag.as_ref().map_or(self.is_plain, |tag| tag != "!!str");
        resolve(&self.text).filter(|_| is_resolved).unwrap_or_else(|| self.text.as_str().into())
    }
}

/// What Kubernetes makes of a plain scalar, if not a string. It follows YAML 1.1.
fn resolve(text: &str) -> Option<Value> {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => return Some(Value::Null),
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            return Some(true.into());
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            return Some(false.into());
        }
        _ if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => return None,
        _ => {}
    }
    let number = text.replace('_', "").to_ascii_lowercase();
    let (sign, digits) = number.split_at(usize::from(number.starts_with(['+', '-'])));
    let prefixes = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)];
    let prefixed = prefixes.into_iter().find_map(|(prefix, radix)| {
        let rest = digits.strip_prefix(prefix)?;
        rest.starts_with(char::is_alphanumeric).then_some((rest, radix))
    });
    let (digits, radix) = prefixed.unwrap_or((digits, 10));
    let integer = i64::from_str_radix(&format!("{sign}{digits}"), radix).map(Value::from);
    let float = || number.parse().ok().filter(|float: &f64| float.is_finite());
    // Go's JSON writes 30.0 as 30, and the API server takes that for an integer.
    let as_json = |float: f64| {
        if float.fract() == 0.0 && float.abs() < 1e15 {
            (float as i64).into()
        } else {
            float.into()
        }
    };
    integer
        .ok()
        .or_else(|| number.parse::<u64>().ok().map(Value::from))
        .or_else(|| float().map(as_json))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn plain_scalars_have_the_types_that_kubernetes_gives_them() {
        for (text, expected) in [
            ("0644", json!(420)),
            ("0o17", json!(15)),
            ("0x1F", json!(31)),
            ("-1_000", json!(-1000)),
            ("0", json!(0)),
            ("08", json!(8)),
            ("30.0", json!(30)),
            (".5", json!(0.5)),
            ("1e3", json!(1000)),
            ("on", json!(true)),
            ("N", json!(false)),
        ] {
            assert_eq!(resolve(text), Some(expected), "{text}");
        }
        for text in
            ["oN", "1.2.3", "12:30", "2026-12-25", "-inf", "nan", "100m", "0x", "-", "1e999", "0-1"]
        {
            assert_eq!(resolve(text), None, "{text}");
        }
    }
}
