//! Keeps text from outside plain.

use std::fmt::{self, Display, Write};

/// Shows text on one line, with control and invisible characters escaped.
pub struct Plain<T>(pub T);

impl<T: Display> Display for Plain<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match c {
            '"' | '\'' | '\\' => f.write_char(c),
            _ => write!(f, "{}", c.escape_debug()),
        })
    }
}

/// Cuts text that has no business being long, so that records and messages stay small.
pub fn clip(text: &str) -> String {
    // A Kubernetes name has at most 253 characters.
    text.chars().take(256).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_letters_are_not() {
        let shown = Plain("a\nb\x1b[31m\u{202e}\"é\"").to_string();
        assert_eq!(shown, r#"a\nb\u{1b}[31m\u{202e}"é""#);
    }
}
