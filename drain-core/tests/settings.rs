//! Settings as people type them give the same result as clean ones.

use std::time::Duration;

use drain_api::{
    settings::{Annotations, Entry, HoldPolicy, IdleAfter, LONGEST_DEADLINE, Mode, Settings},
    value::duration,
};
use proptest::prelude::*;
use serde_json::{Value, json};

fn read(keys: Value) -> (Settings, Vec<String>) {
    let (settings, warnings) = Entry::new(serde_json::from_value(keys).unwrap()).settings();
    (settings, warnings.iter().map(ToString::to_string).collect())
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[test]
fn durations_are_read_as_go_writes_them() {
    for (text, millis) in [
        ("1m30s", 90_000),
        ("1.5s", 1500),
        ("500ms", 500),
        ("15", 15_000),
        (".5", 500),
        (" 2 S ", 2000),
        ("1m 5s", 65_000),
        ("+0", 0),
        ("1h", 3_600_000),
        ("3000µs", 3),
    ] {
        assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
    }
    for text in ["", "s", "-1s", "1m30", "1,5s", "1.2.3s", "1d", "soon", ".", "1 2s"] {
        assert!(duration(text).is_err(), "{text}");
    }
}

#[test]
fn an_empty_entry_gives_the_documented_defaults() {
    let (settings, warnings) = read(
        json!({"type": "cni-drain", "cniVersion": "1.0.0", "name": "n", "capabilities": {}, "deadline": null}),
    );
    assert_eq!(warnings, [""; 0]);
    assert_eq!(
        (settings.deadline, settings.max_deadline, settings.silent_after),
        (seconds(10), seconds(20), seconds(3))
    );
    assert_eq!((settings.idle_after, settings.mode), (IdleAfter::After(seconds(2)), Mode::Enforce));
    assert!(settings.reset && settings.shield && settings.namespaces.is_empty());
    assert_eq!(settings.run_dir.to_str(), Some("/run/cni-drain"));
}

#[test]
fn case_spaces_and_quotes_do_not_matter() {
    let clean = read(
        json!({"deadline": "15s", "idleAfter": "never", "reset": false, "mode": "observe", "namespaces": ["a", "7"]}),
    );
    for typed in [
        json!({"Deadline": 15, "IDLEAFTER": " Never", "reset": "False", "mode ": "OBSERVE ", "namespaces": "A, 7"}),
        json!({"deadline": " 15.0 ", "idleafter": "never", "reset": "no", "mode": "Observe", "namespaces": [" a ", 7]}),
    ] {
        assert_eq!(read(typed), clean);
    }
}

#[test]
fn a_bad_value_gives_the_default_and_a_warning_that_names_it() {
    for key in [
        "deadline",
        "maxDeadline",
        "idleAfter",
        "silentAfter",
        "reset",
        "shield",
        "mode",
        "runDir",
        "dedline",
    ] {
        let (settings, warnings) = read(json!({key: "maybe"}));
        assert_eq!(settings, Settings::default());
        assert!(
            warnings.len() == 1 && warnings[0].starts_with(&format!("{key} = \"maybe\"")),
            "{warnings:?}"
        );
    }
}

#[test]
fn the_two_deadlines_bound_each_other() {
    for (keys, expected) in [
        (json!({"deadline": 30}), (30, 30)),
        (json!({"deadline": 30, "maxDeadline": 5}), (30, 5)),
        (json!({"deadline": "2m"}), (50, 50)),
        (json!({"maxDeadline": "1h"}), (10, 50)),
    ] {
        let (settings, _) = read(keys);
        assert_eq!((settings.deadline.as_secs(), settings.max_deadline.as_secs()), expected);
    }
}

fn any_value() -> impl Strategy<Value = Value> {
    prop_oneof![
        any::<String>().prop_map(Value::from),
        "[0-9.]{1,45}(ms|s|m|h)?".prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        Just(json!([{}]))
    ]
}

proptest! {
    #![proptest_config(drain_core::seeded!())]

    #[test]
    fn every_spelling_of_a_duration_is_exact(minutes in 0..100u64, millis in 0..60_000u64, pad in " {0,2}", shout: bool) {
        let (whole, fraction) = (millis / 1000, millis % 1000);
        for text in [format!("{minutes}m{whole}.{fraction:03}s"), format!("{minutes}m{millis}ms"), format!("{}.{fraction:03}", minutes * 60 + whole)] {
            let text = if shout { text.to_uppercase() } else { text };
            prop_assert_eq!(duration(&format!("{pad}{text}{pad}")), Ok(Duration::from_millis(minutes * 60_000 + millis)));
        }
    }

    #[test]
    fn nothing_that_can_be_typed_gives_a_hold_past_the_limit(deadline in any_value(), most in any_value(), asked in any_value()) {
        let (settings, warnings) = read(json!({"deadline": deadline, "maxDeadline": most, "namespaces": []}));
        let annotations: Annotations = [("cni-drain/deadline", drain_api::settings::text_of(&asked))].into_iter().collect();
        if let (HoldPolicy::Hold { deadline }, _) = settings.policy("default", &annotations) {
            prop_assert!(deadline <= settings.max_deadline.max(settings.deadline) && deadline <= LONGEST_DEADLINE);
        }
        prop_assert!(warnings.iter().all(|warning| !warning.contains(char::is_control)));
    }
}
