//! The types that Kubernetes gives to YAML's scalars, and how to spell a string so that it stays one.

use serde_json::Value;

/// It is plain only if no reader could take that for anything else, in a block or between brackets.
pub fn spell(text: &str) -> String {
    let is_word = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-./".contains(c));
    if is_word && resolve(text).is_none() { text.to_owned() } else { quote(text) }
}

/// For JSON as well as for YAML.
pub fn quote(text: &str) -> String {
    // YAML 1.1 takes some of these for line breaks, and refuses the others.
    let must_be_escaped = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
    };
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".to_owned(),
        _ if must_be_escaped(c) => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    });
    format!("\"{}\"", String::from_iter(escaped))
}

/// What Kubernetes makes of a plain scalar, if not a string. It follows YAML 1.1.
pub fn resolve(text: &str) -> Option<Value> {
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
