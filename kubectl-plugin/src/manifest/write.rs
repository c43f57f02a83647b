//! Writes a [`Node`] as block YAML. A serializer would spell each scalar anew, by another version of
//! YAML than Kubernetes reads.

use super::node::{Content, Node, Scalar};

/// With the comments that stood before and after it in `source`, and with its line endings.
pub fn document(root: &Node, source: &str) -> String {
    let is_comment = |line: &str| line.starts_with('#') || line.trim().is_empty();
    let lines = Vec::from_iter(source.lines());
    let marker = lines.first().and_then(|line| line.strip_prefix("---"));
    let own_marker =
        marker.map(|rest| if is_comment(rest.trim_start()) { lines[0] } else { "---" });
    let before = lines.iter().skip(marker.iter().len()).take_while(|line| is_comment(line));
    let after = lines.iter().rev().take_while(|line| is_comment(line)).count();

    let mut text = String::from_iter(own_marker.iter().chain(before).flat_map(|line| [line, "\n"]));
    block(&mut text, root, 0);
    // Spaces alone could become part of a literal.
    text.extend(lines[lines.len() - after..].iter().flat_map(|line| [line.trim(), "\n"]));
    if source.contains("\r\n") { text.replace('\n', "\r\n") } else { text }
}

/// The first line has its indentation already.
fn block(text: &mut String, node: &Node, indent: usize) {
    let begin_line = |text: &mut String| {
        if text.ends_with('\n') {
            text.extend(std::iter::repeat_n(' ', indent));
        }
    };
    match &node.content {
        Content::Scalar(scalar) => *text += &(value(scalar, indent) + "\n"),
        Content::List(items) if items.is_empty() => *text += "[]\n",
        Content::Map(entries) if entries.is_empty() => *text += "{}\n",
        Content::List(items) => {
            for item in items {
                begin_line(text);
                *text += "- ";
                block(text, item, indent + 2);
            }
        }
        Content::Map(entries) => {
            for (key, node) in entries.values() {
                let is_nested = match &node.content {
                    Content::Scalar(_) => false,
                    Content::List(items) => !items.is_empty(),
                    Content::Map(entries) => !entries.is_empty(),
                };
                begin_line(text);
                *text += &(one_line(key) + if is_nested { ":\n" } else { ": " });
                block(text, node, indent + 2);
            }
        }
    }
}

/// Text of several lines stays readable, where a literal can hold it exactly.
fn value(scalar: &Scalar, indent: usize) -> String {
    let Scalar { text, tag, .. } = scalar;
    let body = text.strip_suffix('\n').unwrap_or(text);
    let fits_literal = tag.is_none()
        && text.contains('\n')
        && !body.is_empty()
        && body.trim() == body
        && !body.chars().any(|c| c != '\n' && must_be_escaped(c));
    if !fits_literal {
        return one_line(scalar);
    }
    let indented = |line: &str| {
        format!("\n{:indent$}{line}", "", indent = if line.is_empty() { 0 } else { indent })
    };
    String::from(if body == text { "|-" } else { "|" })
        + &String::from_iter(body.split('\n').map(indented))
}

fn one_line(Scalar { text, is_plain, tag }: &Scalar) -> String {
    let tag = tag.as_ref().map(|tag| format!("{tag} ")).unwrap_or_default();
    if *is_plain && !text.contains('\n') {
        return tag + text;
    }
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".to_owned(),
        _ if must_be_escaped(c) => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    });
    format!("{tag}\"{}\"", String::from_iter(escaped))
}

/// YAML 1.1 takes some of these for line breaks, and refuses the others.
fn must_be_escaped(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}
