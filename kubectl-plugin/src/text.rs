//! Fits text to a terminal's width. Pure.

use std::fmt::Display;

use drain_api::text::Plain;
use textwrap::{Options, WordSplitter};

pub const WIDTH: usize = 120;

/// `text` is made plain, and its further lines are indented.
pub fn paragraph(start: &str, text: impl Display) -> String {
    let options = Options::new(WIDTH).initial_indent(start).subsequent_indent("  ");
    let options = options.break_words(false).word_splitter(WordSplitter::NoHyphenation);
    textwrap::fill(&Plain(text).to_string(), options)
}

/// A command of the advice, on as many lines as it needs. It means the same to a shell.
pub fn command(command: &str) -> String {
    const INDENT: &str = "    ";

    let command = Plain(command).to_string();
    let (mut lines, mut line) = (Vec::new(), INDENT.to_owned());
    for (piece, line_end) in pieces(&command) {
        if line.len() + piece.len() + 2 > WIDTH && !line.trim().is_empty() {
            lines.push(line.trim_end().to_owned() + line_end);
            line = INDENT.repeat(2);
        }
        line += piece;
    }
    lines.push(line);
    lines.join("\n")
}

/// Each with what must end a line that is broken before it. The only quotes are those around JSON,
/// which takes a line break wherever an object begins.
fn pieces(command: &str) -> Vec<(&str, &'static str)> {
    let (mut pieces, mut start, mut line_end) = (Vec::new(), 0, "");
    let (mut is_json, mut is_string, mut last) = (false, false, ' ');
    for (at, c) in command.char_indices() {
        let rest = &command[at..];
        let breaks_before = match c {
            _ if is_json => (!is_string && c == '{' && last == ':').then_some(""),
            _ => (last == ' ' && ["-p ", "--", "| "].iter().any(|it| rest.starts_with(it)))
                .then_some(" \\"),
        };
        if let Some(next) = breaks_before {
            pieces.push((&command[start..at], line_end));
            (start, line_end) = (at, next);
        }
        is_json ^= c == '\'';
        is_string ^= c == '"' && last != '\\';
        last = if (c, last) == ('\\', '\\') { '_' } else { c };
    }
    pieces.push((&command[start..], line_end));
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_command_is_broken_only_where_a_shell_and_json_allow() {
        let (name, value) = ("n".repeat(80), r#"a:{ --b \":{"#.repeat(6));
        let json = format!(r#"{{"spec":{{"{name}":{{"path":"{value}"}}}}}}"#);
        let broken =
            command(&format!("kubectl patch {name} -p '{json}' --dry-run=client | kubectl {name}"));
        assert!(
            broken.lines().count() > 3 && broken.lines().all(|line| line.len() <= WIDTH),
            "{broken}"
        );
        let [before, quoted, after] = Vec::from_iter(broken.split('\''))[..] else { panic!() };
        let read = |text| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(read(quoted), read(&json));
        assert!(
            [before, after].iter().all(|part| !part.replace(" \\\n", "").contains('\n')),
            "{broken}"
        );
    }
}
