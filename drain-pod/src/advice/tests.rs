use drain_api::termination::SleepUse;
use serde_json::{Value, json};

use super::*;

fn with(mut fields: Value, more: Value) -> Value {
    fields.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    fields
}

/// `history` is oldest first.
fn advice_on(history: &[Value], labelling: Labelling<'_>) -> String {
    let mut evidence = Evidence::default();
    // Nodes answer in any order.
    for (index, fields) in history.iter().enumerate().rev() {
        let clean = json!({"outcome": "idle", "bytesLost": 0, "bytesSaved": 0, "endedAtMs": index, "connectionsCut": 0});
        evidence.add(&serde_json::from_value(with(clean, fields.clone())).unwrap());
    }
    evidence.advice(labelling).map(|advice| advice.to_string()).unwrap_or_default()
}

/// An empty `start` means that there is no advice.
#[track_caller]
fn assert_each<const N: usize>(cases: [(Vec<Value>, &str); N]) {
    for (history, start) in cases {
        let found = advice_on(&history, Labelling::default());
        assert!(
            found.starts_with(start) && found.is_empty() == start.is_empty(),
            "{history:?}: {found:?}"
        );
    }
}

fn slept(needed_ms: u64, protocols: &[&str]) -> Value {
    json!({"preStop": "sleep", "sleep": SleepUse::new(15_000, needed_ms), "protocols": protocols})
}

fn gated(gate: Value) -> Value {
    json!({"preStop": "gate", "gate": gate, "followed": true})
}

fn moved(hook: Value) -> Value {
    with(hook, json!({"moved": {}}))
}

fn cutting(hook: Value, protocol: &str) -> Value {
    with(hook, json!({"requestsCut": 1, "cutProtocols": [protocol]}))
}

fn dropping(hook: Value, protocols: &[&str]) -> Value {
    with(hook, json!({"connectionsCut": 1, "cutProtocols": protocols}))
}

#[test]
fn a_failure_gets_the_change_that_helps_its_protocol() {
    let refusing = |hook| with(hook, json!({"connectionsRefused": 2}));
    let polled = json!({"port": 9100, "peer": "node", "why": "arrivals", "hasOtherPort": true});
    let (sleep, ended) = (|| slept(14_900, &[]), |outcome| gated(json!({"outcome": outcome})));
    assert_each([
        (vec![json!({})], ""),
        (
            vec![refusing(json!({})), json!({})],
            "add the gate: set its preStop to an httpGet of /cni-drain?replaces=nothing&reserve=30 on port 9755, and terminationGracePeriodSeconds to 45",
        ),
        (
            vec![refusing(json!({"gatePort": 1, "graceSeconds": 9}))],
            "add the gate: set its preStop to an httpGet of /cni-drain?replaces=nothing&reserve=9 on port 1, and terminationGracePeriodSeconds to 24",
        ),
        (vec![refusing(json!({"forced": true}))], ""),
        (vec![refusing(json!({"protocols": ["udp"], "cutProtocols": ["udp"]}))], ""),
        (vec![cutting(json!({}), "stream")], "cuts streams"),
        (vec![refusing(json!({"preStop": "script"}))], "call the gate"),
        (vec![cutting(json!({"preStop": "script"}), "http1")], "HTTP clients outlast its hook"),
        (vec![cutting(sleep(), "http2")], "HTTP clients outlast its hook"),
        (vec![cutting(moved(sleep()), "http2")], "fails though its clients are moved"),
        (vec![cutting(sleep(), "http2"), moved(slept(0, &[]))], "failed only before"),
        (vec![with(cutting(sleep(), "http1"), json!({"connectionsRefused": 0}))], "HTTP clients"),
        (vec![cutting(sleep(), "stream")], "cuts streams"),
        (vec![refusing(cutting(sleep(), "http1"))], "refuses clients after its sleep"),
        // Version 0.2.0 guessed these.
        (vec![with(sleep(), json!({"requestsCut": 3, "connectionsCut": null}))], ""),
        (vec![refusing(ended("drained"))], "refuses clients after its gate"),
        (vec![refusing(gated(json!({"outcome": "busy", "heldOn": polled})))], "its gate slept"),
        (vec![cutting(ended("deadline"), "http1")], "requests outlast its gate"),
        (
            vec![cutting(gated(json!({"outcome": "deadline", "unmovable": 2})), "http1")],
            "its HTTP clients could not be moved",
        ),
        (
            vec![cutting(with(sleep(), json!({"moved": {"notMoved": {"noHeader": 1}}})), "http1")],
            "its HTTP clients could not be moved",
        ),
        (vec![cutting(ended("slept"), "stream")], "cuts streams"),
        (vec![cutting(ended("busy"), "http1")], "fails despite the gate"),
        (vec![cutting(ended("missed"), "http1")], "its hook got no gate"),
        (vec![refusing(json!({})), ended("drained")], "failed only before"),
        (vec![refusing(json!({})), slept(0, &[])], ""),
    ]);
}

#[test]
fn a_guess_gets_advice_only_where_the_protocol_is_known() {
    let followed = || json!({"followed": true});
    assert_each([
        (vec![dropping(json!({}), &[])], "drops connections that may be in use"),
        (vec![dropping(json!({}), &["other"])], "drops connections that may be in use"),
        (vec![dropping(json!({}), &[]), followed()], ""),
        (vec![dropping(followed(), &["other"])], "drops connections that no gate can move"),
        (
            vec![dropping(slept(14_900, &["tls"]), &["tls"])],
            "drops connections that no gate can move",
        ),
        (vec![dropping(followed(), &["stream"])], "cuts streams"),
    ]);
}

#[test]
fn a_wait_is_called_too_long_only_on_evidence() {
    let held = |why, has_other_port, protocols: &[&str]| {
        let held_on =
            json!({"port": 9100, "peer": "node", "why": why, "hasOtherPort": has_other_port});
        with(gated(json!({"outcome": "busy", "heldOn": held_on})), json!({"protocols": protocols}))
    };
    assert_each([
        (
            vec![slept(2100, &[]), slept(0, &[])],
            "sleeps 15 s, needs 3 s: set its preStop to an httpGet of /cni-drain?sleep=15&replaces=sleep on",
        ),
        (vec![slept(0, &[])], ""),
        (vec![slept(9000, &["udp"])], ""),
        (vec![with(slept(900, &["http1"]), json!({"hooksDiffer": true}))], ""),
        (vec![slept(14_900, &["http1"])], "HTTP clients outlast its hook"),
        (vec![moved(slept(14_900, &["http1"]))], ""),
        (vec![slept(14_900, &["tls"])], "its TLS connections close gracefully"),
        (vec![slept(14_900, &["tls", "udp"])], ""),
        (vec![slept(14_900, &["other"])], ""),
        (vec![held("unknown-protocol", true, &["tls"])], "its TLS connections close gracefully"),
        (
            vec![held("stream", true, &[])],
            "its gate slept, as a response had not ended on port 9100, from a process on its node",
        ),
    ]);
    let names_ports = |has_other_port| {
        advice_on(&[held("arrivals", has_other_port, &[])], Labelling::default())
            .contains("gate's ports")
    };
    assert_eq!([true, false].map(names_ports), [true, false]);
}

#[test]
fn the_app_is_not_blamed_for_time_that_the_gate_took() {
    let killed = |hook| vec![with(hook, json!({"timeline": {"sigkill": true}}))];
    assert_each([
        (killed(json!({})), "ignores SIGTERM"),
        (killed(gated(json!({"graceTakenMs": 0}))), "ignores SIGTERM"),
        (killed(gated(json!({"graceTakenMs": 14_200}))), "was killed after the gate took 15 s"),
        (killed(json!({"forced": true})), ""),
        (vec![json!({"outcome": "observed", "bytesLost": 9})], "loses bytes: set the chart's"),
        (vec![json!({"outcome": "deadline", "bytesLost": 9})], "loses bytes: raise"),
        (vec![json!({"outcome": "peer-reset", "bytesLost": 9})], "loses bytes: read"),
    ]);
}

#[test]
fn the_label_is_advised_where_it_works_and_named_where_it_does_not() {
    let failed = |hook| cutting(hook, "http1");
    for (fields, of_namespace, has_policy, expected) in [
        (json!({}), "true", true, "its namespace's label cni-drain/gate is \"true\""),
        (json!({"label": "yes"}), "enabled", true, "its label cni-drain/gate is \"yes\""),
        (json!({}), "enabled", false, "its namespace's label cni-drain/gate adds no wait"),
        (failed(json!({})), "enabled", true, "failed with no gate, despite"),
        (failed(json!({})), "off", false, "add the gate: set its preStop"),
        (failed(json!({})), "off", true, "add the gate: label its pods cni-drain/gate=enabled"),
        (failed(slept(14_900, &[])), "off", false, "label its pods cni-drain/gate=enabled"),
        (
            moved(slept(900, &[])),
            "enabled",
            true,
            "gate=replace-sleep, but only if it does no work",
        ),
        (
            slept(14_900, &["tls"]),
            "off",
            true,
            "annotate them cni-drain/gate-parameters=until=quiet",
        ),
        (failed(moved(json!({"preStop": "script"}))), "enabled", false, "fails though"),
        (json!({"preStop": "gate"}), "true", false, ""),
        (json!({}), "enabled", true, ""),
    ] {
        let labelling = Labelling {
            has_policy: Some(has_policy),
            of_namespace: Some(&of_namespace.to_owned()),
        };
        let found = advice_on(&[fields], labelling);
        assert!(found.contains(expected) && found.is_empty() == expected.is_empty(), "{found:?}");
    }
}

#[test]
fn no_gate_is_advised_that_the_label_would_refuse() {
    let unfit = |hook| with(hook, json!({"leftAloneBecause": "it is a static pod"}));
    let refusal = "fails its clients, and the gate does not suit it, as it";
    assert_each([
        (vec![cutting(unfit(json!({})), "http1")], refusal),
        (vec![cutting(unfit(json!({"preStop": "script"})), "http1")], refusal),
        (vec![cutting(unfit(slept(14_900, &[])), "http1")], refusal),
        (
            vec![cutting(with(slept(14_900, &[]), json!({"hooksDiffer": true})), "http1")],
            "HTTP clients outlast its hook",
        ),
        (vec![unfit(slept(900, &["http1"]))], ""),
        (vec![unfit(slept(14_900, &["tls"]))], ""),
    ]);
}

#[test]
fn a_gate_that_could_not_move_its_clients_or_harmed_them_says_so() {
    let behind =
        |why| gated(json!({"outcome": "slept", "obstacle": {"why": why, "service": "web"}}));
    assert_each([
        (
            vec![with(cutting(behind("headless"), "http2"), json!({"requestsDropped": 1}))],
            "its clients drop calls at a GOAWAY: give its gate keepAlive=http1",
        ),
        (
            vec![cutting(behind("no-other-endpoint"), "http1")],
            "its clients were not moved at once, as the Service web had no other ready endpoint: keep",
        ),
        (vec![cutting(behind("headless"), "http1")], "fails despite the gate"),
        (
            vec![behind("headless")],
            "its clients were not moved at once, as the Service web is headless",
        ),
    ]);
}
