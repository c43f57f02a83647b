//! Reads manifests as kubectl does, and changes them in place. Pure.
//!
//! The crates that edit YAML in place have parsers of their own, which read other YAML than kubectl
//! does, and a change to an anchor spreads to its aliases.

mod change;
mod edit;
mod json;
mod node;
mod scalar;
mod write;
mod yaml;

use std::{borrow::Cow, fmt};

use anyhow::{anyhow, ensure};

pub use self::{change::Change, node::Node};

pub const LONGEST_INPUT: u64 = 64 << 20;

/// What is wrong with a document.
#[derive(Debug)]
pub struct Problem {
    /// In the document's text.
    offset: usize,
    message: String,
}

impl Problem {
    fn at(offset: usize, message: impl fmt::Display) -> Self {
        Self { offset, message: message.to_string() }
    }
}

/// Gives `input` with the change that `visit` asks for in each document.
pub fn edit(
    input: &[u8],
    mut visit: impl FnMut(Node<'_>) -> Result<Option<Change>, Problem>,
) -> anyhow::Result<Cow<'_, [u8]>> {
    ensure!(input.len() as u64 <= LONGEST_INPUT, "it is larger than 64 MiB");
    // As kubectl does, this takes UTF-16 with a byte-order mark, which PowerShell writes.
    let (text, encoding, has_errors) = encoding_rs::UTF_8.decode(input);
    let line_at = |at: usize| text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1;
    ensure!(!has_errors, "line {} is not UTF-8", line_at(text.find('\u{fffd}').unwrap_or(0)));

    let of_json = json::split(&text);
    let (is_json, mut budget) = (of_json.is_some(), yaml::Budget::default());
    let (mut output, mut copied, mut number) = (Vec::new(), 0, 1);
    if encoding == encoding_rs::UTF_8 {
        output.extend(&input[..input.len() - text.len()]);
    }
    for source in of_json.unwrap_or_else(|| yaml::split(&text)) {
        let start = source.as_ptr().addr() - text.as_ptr().addr();
        let fail = move |Problem { offset, message }| {
            anyhow!("document {number}, line {}: {message}", line_at(start + offset))
        };
        let document =
            if is_json { json::document(source) } else { yaml::document(source, &mut budget) };
        let document = document.map_err(fail)?;
        let Some(root) = document.root() else { continue };
        if !root.is_map() {
            return Err(fail(Problem::at(root.span().start, "this is not a Kubernetes object")));
        }
        if let Some(change) = visit(root).map_err(fail)? {
            output.extend(
                text[copied..start].bytes().chain(edit::edit(source, root, &change).bytes()),
            );
            copied = start + source.len();
        }
        number += 1;
    }
    if copied == 0 {
        return Ok(input.into());
    }
    output.extend(text[copied..].bytes());
    Ok(output.into())
}
