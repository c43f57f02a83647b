//! Reads manifests as kubectl does, and writes back only the documents that were changed. Pure.

mod node;
mod read;
mod write;

use std::fmt;

use anyhow::anyhow;
use serde_json::Value;

pub use self::node::Node;
use self::read::Budget;

pub const LONGEST_INPUT: u64 = 64 << 20;

/// What is wrong with a document.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct Problem {
    pub line: usize,
    pub message: String,
}

impl Problem {
    pub fn at(line: usize, message: impl fmt::Display) -> Self {
        Self { line, message: message.to_string() }
    }
}

/// Gives `text` with each document as `change` leaves it, which says whether it has changed anything.
pub fn edit(
    text: &str,
    mut change: impl FnMut(&mut Node) -> Result<bool, Problem>,
) -> anyhow::Result<String> {
    let (mut output, mut budget) = (String::with_capacity(text.len()), Budget::default());
    let (mut document, mut line) = (1, 1);
    let json = split_json(text);
    for (source, value) in
        json.unwrap_or_else(|| split_yaml(text).map(|source| (source, None)).collect())
    {
        let fail = move |problem: Problem| anyhow!("document {document}, {problem}");
        let blank = &source[..source.len() - source.trim_start().len()];
        let root = match &value {
            Some(value) => Some(Node::from_value(value, line + blank.matches('\n').count())),
            None => read::document(source, line, &mut budget).map_err(fail)?,
        };
        let mut rewritten = None;
        if let Some(mut root) = root {
            if !root.is_map() {
                return Err(fail(Problem::at(root.line, "this is not a Kubernetes object")));
            }
            rewritten = change(&mut root).map_err(fail)?.then(|| match value {
                Some(_) => format!("{blank}{:#}", root.to_value()),
                None => write::document(&root, source),
            });
            document += 1;
        }
        output += rewritten.as_deref().unwrap_or(source);
        line += source.matches('\n').count();
    }
    Ok(output)
}

/// `None` unless it is all JSON objects. YAML's flow style starts with a brace too.
fn split_json(text: &str) -> Option<Vec<(&str, Option<Value>)>> {
    let (mut values, mut parts) =
        (serde_json::Deserializer::from_str(text).into_iter(), Vec::new());
    let mut start = 0;
    while let Some(value) = values.next() {
        parts
            .push((&text[start..values.byte_offset()], Some(value.ok().filter(Value::is_object)?)));
        start = values.byte_offset();
    }
    parts.push((&text[start..], None));
    Some(parts)
}

/// Each part but the first starts with `---`, which no scalar can have at the start of a line.
fn split_yaml(text: &str) -> impl Iterator<Item = &str> {
    let is_marker = |&at: &usize| text[at + 4..].chars().next().is_none_or(char::is_whitespace);
    let markers = text.match_indices("\n---").map(|(at, _)| at).filter(is_marker);
    let mut start = 0;
    markers
        .map(|at| at + 1)
        .chain([text.len()])
        .map(move |end| &text[std::mem::replace(&mut start, end)..end])
}
