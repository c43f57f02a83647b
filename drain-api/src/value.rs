//! Reads values as people type them. Letter case and surrounding spaces never matter.

use std::{fmt, time::Duration};

use crate::text::{Plain, clip};

/// Reads a duration as Go writes it (`1m30s`, `1.5s`, `500ms`). A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    read_duration(text, false).ok_or("expected a duration such as 15s, 1m30s or 500ms")
}

/// Reads a duration that may have days too.
pub fn age(text: &str) -> Result<Duration, &'static str> {
    read_duration(text, true).ok_or("expected a duration such as 30m, 1h30m or 7d")
}

fn read_duration(text: &str, has_days: bool) -> Option<Duration> {
    const SECOND: u128 = 1_000_000_000;

    let text = text.trim().to_lowercase();
    let mut rest = text.strip_prefix('+').unwrap_or(&text);
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanos = 0u128;
    if rest.chars().all(is_numeric) {
        nanos = scale(rest, SECOND)?;
        rest = "";
    }
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let unit = match unit.trim() {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => SECOND,
            "m" => 60 * SECOND,
            "h" => 3600 * SECOND,
            "d" if has_days => 24 * 3600 * SECOND,
            _ => return None,
        };
        nanos = nanos.saturating_add(scale(number, unit)?);
        rest = tail;
    }
    Some(Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)))
}

/// A decimal number times `unit`, without the rounding of floating point.
fn scale(number: &str, unit: u128) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
        return None;
    }
    let digit = |byte: u8| u128::from(byte - b'0');
    let whole = whole.bytes().fold(0u128, |sum, b| sum.saturating_mul(10).saturating_add(digit(b)));
    let fraction = fraction.bytes().rev().fold(0, |sum, b| (sum + digit(b) * unit) / 10);
    Some(whole.saturating_mul(unit).saturating_add(fraction))
}

pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("expected true or false"),
    }
}

/// Whether `text` is `word`, however it was typed.
pub fn is_word(text: &str, word: &str) -> bool {
    text.trim().eq_ignore_ascii_case(word)
}

/// The items of a list typed with commas, semicolons or spaces.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c == ';' || c.is_whitespace()).filter(|item| !item.is_empty())
}

/// A value that was not used as given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    pub key: String,
    pub value: String,
    pub problem: String,
}

impl Warning {
    pub fn new(key: &str, value: &str, problem: impl Into<String>) -> Self {
        Self { key: clip(key), value: clip(value), problem: problem.into() }
    }

    pub fn unreadable(key: &str, value: &str, expected: &str) -> Self {
        Self::new(key, value, format!("{expected}; using the default"))
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {:?}: {}", Plain(&self.key), self.value, self.problem)
    }
}
