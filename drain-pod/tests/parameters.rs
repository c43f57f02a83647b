//! A hook's query, and the limits that follow from it.

use std::time::Duration;

use drain_pod::{
    control::Control,
    limits::{Grace, Limits},
    parameters::{KeepAlive, Parameters, Until, query_of},
};

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn read(query: &str) -> Parameters {
    let (parameters, warnings) = Parameters::default().with_query(query);
    assert_eq!(warnings, [], "{query}");
    parameters
}

#[test]
fn a_gates_query_is_laid_over_the_defaults() {
    let (defaults, _) = Parameters::default().with_query("quiet=3s&min=5");
    let (parameters, warnings) =
        defaults.with_query("QUIET=soon&Ports=80%2C443&until=Idle&requesttimeout=1m&&color=red");
    let expected = Parameters {
        ports: vec![80, 443],
        until: Until::Idle,
        request_timeout: seconds(60),
        ..defaults
    };
    assert_eq!((parameters.quiet, &parameters), (seconds(3), &expected));
    assert_eq!(
        warnings.iter().map(|warning| warning.key.as_str()).collect::<Vec<_>>(),
        ["QUIET", "color"]
    );
}

#[test]
fn a_gates_parameter_means_what_was_plainly_meant_or_is_warned_of() {
    let read = |query| Parameters::default().with_query(query);
    for (typed, clean) in [
        ("keepAlive= HTTP/1.1", "keepAlive=http1"),
        ("keepAlive=false", "keepAlive=leave"),
        ("keepAlive= Off\n", "keepAlive=leave"),
        (" sleep = 5s \n", "sleep=5"),
    ] {
        assert_eq!(read(typed), (read(clean).0, vec![]), "{typed}");
    }
    for doubtful in ["timeout=0", "timeout=0s", "requestTimeout=0", "keepAlive=true"] {
        let (parameters, warnings) = read(doubtful);
        assert_eq!((parameters, warnings.len()), (Parameters::default(), 1), "{doubtful}");
    }
    let (never_waits, warnings) = read("timeout=0&sleep=0");
    assert_eq!((never_waits.timeout, warnings), (Some(Duration::ZERO), vec![]));
}

#[test]
fn each_word_has_its_meaning() {
    let untils =
        ["until=idle&until=safe", "until=quiet", "until=idle"].map(|query| read(query).until);
    assert_eq!(untils, [Until::Safe, Until::Quiet, Until::Idle]);
    let choices =
        ["close", "http1", "leave"].map(|word| read(&format!("keepAlive={word}")).keep_alive);
    assert_eq!(choices, [KeepAlive::Close, KeepAlive::Http1, KeepAlive::Leave]);
    let controls = ["", "replaces=nothing", "replaces=Sleep"].map(read);
    assert_eq!(
        controls.each_ref().map(|one| one.control),
        [Control::OwnHook, Control::NoHook, Control::Sleep]
    );
    assert_eq!(controls.each_ref().map(Parameters::sleep_before), [None, Some(seconds(0)), None]);
    assert_eq!(controls.each_ref().map(Parameters::is_for_deletions_only), [false, true, false]);
    assert!(read("until=quiet").is_for_deletions_only());
    assert_eq!(read("sleep=1d&sleep=7").sleep_before(), Some(seconds(86_400)));
    assert_eq!(read("requestTimeout=7").safe_request_timeout, seconds(7));
    assert_eq!(
        ["/cni-drain?a=1", "CNI-drain/", "/drain"].map(query_of),
        [Some("a=1"), Some(""), None]
    );
}

#[test]
fn a_parameter_that_is_warned_of_changes_nothing() {
    for key in [
        "sleep",
        "quiet",
        "timeout",
        "requestTimeout",
        "min",
        "reserve",
        "ports",
        "until",
        "replaces",
    ] {
        for text in ["soon", "-1", "1.2.3", "0,80", "5x", "\u{e9}"] {
            let (parameters, warnings) = Parameters::default().with_query(&format!("{key}={text}"));
            assert_eq!((parameters, warnings.len()), (Parameters::default(), 1), "{key}={text}");
        }
    }
}

#[test]
fn the_charts_defaults_never_lengthen_the_labels_wait() {
    let over = |query| read("sleep=20&timeout=60&min=30").with_query(query).0;
    assert_eq!(
        (over("").timeout, over("").min, over("").stated_sleep),
        (Some(seconds(60)), seconds(30), None)
    );
    let labels = over("sleep=5&replaces=sleep");
    assert_eq!((labels.timeout, labels.min), (None, seconds(5)));
    assert_eq!(read("sleep=1").with_query("min=0").0.sleep, seconds(1));
}

/// `min`, `sleep`, `timeout` and the fallback sleep, in seconds.
fn limits(query: &str, grace: Grace) -> [f64; 4] {
    let Limits { min, sleep, timeout, fallback_sleep } = Limits::new(&read(query), grace);
    [min, sleep, timeout, fallback_sleep].map(|limit| (limit.as_secs_f64() * 10.0).round() / 10.0)
}

#[test]
fn a_deleted_pod_waits_no_longer_than_its_sleep_unless_its_owner_says_so() {
    for (query, seconds, expected) in [
        ("", 30, [0.0, 15.0, 15.0, 10.0]),
        ("", 600, [0.0, 15.0, 15.0, 10.0]),
        ("", 18, [0.0, 13.0, 13.0, 6.5]),
        ("", 8, [0.0, 4.0, 4.0, 2.0]),
        ("", 0, [0.0; 4]),
        ("reserve=24", 30, [0.0, 6.0, 6.0, 3.0]),
        ("sleep=15", 18, [0.0, 15.0, 15.0, 7.5]),
        ("sleep=30", 30, [0.0, 25.0, 25.0, 12.5]),
        ("timeout=6", 30, [0.0, 6.0, 6.0, 3.0]),
        ("timeout=7&min=9", 30, [9.0, 9.0, 9.0, 4.5]),
        ("timeout=29", 30, [0.0, 15.0, 29.0, 10.0]),
        ("timeout=30", 30, [0.0, 15.0, 25.0, 10.0]),
        ("min=28", 30, [28.0, 28.0, 28.0, 14.0]),
        ("min=2m", 30, [25.0, 25.0, 25.0, 12.5]),
        ("quiet=21", 30, [0.0, 21.0, 21.0, 12.5]),
        ("quiet=20&sleep=6", 30, [0.0, 6.0, 6.0, 4.0]),
        ("replaces=nothing&reserve=30", 45, [0.0, 15.0, 15.0, 7.5]),
        ("replaces=nothing&reserve=30", 33, [0.0, 3.0, 3.0, 1.5]),
        ("replaces=nothing&reserve=30", 10, [0.0; 4]),
        ("sleep=15&replaces=sleep", 30, [0.0, 15.0, 15.0, 10.0]),
        ("sleep=1m&replaces=sleep", 30, [0.0, 30.0, 30.0, 15.0]),
        ("sleep=15&replaces=sleep&timeout=60", 75, [0.0, 15.0, 60.0, 10.0]),
    ] {
        let grace = Grace { seconds, probe_seconds: Some(1), is_deletion: true };
        assert_eq!(limits(query, grace), expected, "{query} in {seconds} s");
    }
}

#[test]
fn a_pod_that_lives_on_never_waits_past_its_sleep_or_its_probes_grace_period() {
    for (query, probe_seconds, expected) in [
        ("timeout=25&min=20", None, [15.0, 15.0, 15.0, 12.5]),
        ("", Some(12), [0.0, 7.0, 7.0, 3.5]),
        ("sleep=40", Some(90), [0.0, 25.0, 25.0, 12.5]),
        ("sleep=15&replaces=sleep", Some(12), [0.0, 15.0, 15.0, 10.0]),
    ] {
        let grace = Grace { seconds: 30, probe_seconds, is_deletion: false };
        assert_eq!(limits(query, grace), expected, "{query}");
    }
}
