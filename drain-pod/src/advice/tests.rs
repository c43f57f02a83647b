use drain_api::termination::SleepUse;
use serde_json::{Value, json};

use super::*;

fn with(mut fields: Value, more: Value) -> Value {
    fields.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    fields
}

/// `history` is oldest first. Gives the advice, and its command.
fn advice_on(history: &[Value], labelling: Labelling<'_>) -> (String, String) {
    let mut evidence = Evidence::default();
    // Nodes answer in any order.
    for (index, fields) in history.iter().enumerate().rev() {
        let clean = json!({
            "namespace": "shop", "kind": "Deployment", "workload": "web", "outcome": "idle", "bytesLost": 0,
            "bytesSaved": 0, "endedAtMs": index, "connectionsCut": 0, "doubts": [],
        });
        evidence.add(&serde_json::from_value(with(clean, fields.clone())).unwrap());
    }
    let Some(advice) = evidence.advice(labelling) else { return Default::default() };
    (advice.to_string(), evidence.command(&advice, labelling).unwrap_or_default())
}

/// Empty `words` mean that there is no advice.
#[track_caller]
fn assert_each<const N: usize>(cases: [(Vec<Value>, &str); N]) {
    for (history, words) in cases {
        let (found, _) = advice_on(&history, Labelling::default());
        assert!(
            found.contains(words) && found.is_empty() == words.is_empty(),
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

fn refusing(hook: Value) -> Value {
    with(hook, json!({"connectionsRefused": 2}))
}

fn doubted(hook: Value, why: &str) -> Value {
    let timeline = json!({"deletedAtMs": 0, "lastArrivalAtMs": 4000, "hookAnsweredAtMs": 4000});
    let doubt = json!({"why": why, "service": "web", "silenceMs": 9000});
    with(json!({"doubts": [doubt], "timeline": timeline}), hook)
}

fn dropping(hook: Value, protocols: &[&str]) -> Value {
    with(hook, json!({"connectionsCut": 1, "cutProtocols": protocols}))
}

fn held(why: &str, peer: &str, has_other_port: bool) -> Value {
    let held_on = json!({"port": 9100, "peer": peer, "why": why, "hasOtherPort": has_other_port, "otherPort": 80});
    gated(json!({"outcome": "busy", "heldOn": held_on}))
}

#[test]
fn a_failure_gets_the_change_that_helps_its_protocol() {
    let (sleep, ended) = (|| slept(14_900, &[]), |outcome| gated(json!({"outcome": outcome})));
    let script = || json!({"preStop": "script"});
    assert_each([
        (vec![json!({})], ""),
        (
            vec![refusing(json!({})), json!({})],
            "give its pods the gate, with cni-drain/gate=enabled",
        ),
        (vec![refusing(json!({"forced": true}))], "a deletion cut its grace period short"),
        (vec![refusing(json!({"protocols": ["udp"], "cutProtocols": ["udp"]}))], ""),
        (vec![cutting(json!({}), "stream")], "it cuts streams"),
        (vec![refusing(script())], "have its own hook take 15 s longer"),
        (vec![cutting(script(), "http1")], "could be moved while that runs: label its pods"),
        (vec![cutting(sleep(), "http2")], "could be moved while that runs: label its pods"),
        (vec![cutting(moved(sleep()), "http2")], "requests outlast its sleep"),
        (vec![cutting(sleep(), "http2"), moved(slept(0, &[]))], "from before its last change"),
        (vec![cutting(sleep(), "stream")], "it cuts streams"),
        (vec![refusing(cutting(sleep(), "http1"))], "lengthen the sleep by 15 s"),
        (vec![refusing(ended("drained"))], "give its gate min=15s"),
        (vec![refusing(held("arrivals", "node", true))], "give its gate min=15s"),
        (vec![doubted(cutting(ended("busy"), "http1"), "still-arriving")], "give its gate min=19s"),
        (vec![doubted(refusing(ended("no-gain")), "no-endpoint")], "keep another replica ready"),
        (vec![cutting(ended("deadline"), "http1")], "give its gate timeout=15s"),
        (
            vec![cutting(gated(json!({"outcome": "deadline", "unmovable": 2})), "http1")],
            "could not be moved",
        ),
        (
            vec![cutting(with(sleep(), json!({"moved": {"notMoved": {"noHeader": 1}}})), "http1")],
            "could not be moved",
        ),
        (vec![cutting(ended("busy"), "http1")], "have the server finish them at SIGTERM"),
        (vec![cutting(ended("missed"), "http1")], "its hook got no gate"),
        (vec![refusing(json!({})), ended("drained")], "from before its last change"),
    ]);
}

#[test]
fn a_doubt_gets_the_one_change_that_would_remove_it() {
    let (bare, followed) = (|| json!({}), || json!({"followed": true}));
    let sparse =
        json!({"timeline": {"deletedAtMs": 0, "lastArrivalAtMs": 100, "hookAnsweredAtMs": 2000}});
    let each = |hook, why| vec![doubted(hook, why)];
    assert_each([
        (each(bare(), "not-followed"), "give its pods the gate"),
        (each(json!({"kind": "StatefulSet"}), "not-followed"), "cni-drain/follow=true"),
        (each(dropping(bare(), &["other"]), "not-followed"), "cni-drain/follow=true"),
        (each(slept(900, &[]), "not-followed"), "label its pods cni-drain/gate=enabled"),
        (each(followed(), "not-followed"), "its next pods will tell"),
        (each(followed(), "still-arriving"), "give its pods the gate"),
        (each(dropping(followed(), &["other"]), "refusals"), "no gate can move"),
        (each(dropping(followed(), &["stream"]), "unreadable"), "it cuts streams"),
        (each(slept(14_900, &["tls"]), "unreadable"), "only its clients know"),
        (each(slept(14_900, &["http1"]), "still-in-use"), "label its pods"),
        (each(slept(14_900, &[]), "still-arriving"), "lengthen the sleep by 15 s"),
        (each(with(gated(json!({})), sparse), "still-arriving"), "give its gate min=12s"),
        (
            each(held("arrivals", "node", true), "still-arriving"),
            "ports=80, but only if port 9100 has no",
        ),
        (
            each(held("arrivals", "network", true), "refusals"),
            "min=19s, but only if port 9100 has clients",
        ),
        (each(followed(), "no-endpoint"), "the Service web had no ready endpoint: keep another"),
        (each(bare(), "of-a-later-release"), "its end was not measured: check the nodes"),
        (vec![json!({"doubts": null})], "as no deletion was seen"),
    ]);
}

#[test]
fn a_wait_is_called_too_long_only_on_evidence() {
    assert_each([
        (
            vec![slept(2100, &[]), slept(0, &[])],
            "it sleeps 15 s, and needs 3 s: give its pods the gate, with cni-drain/gate=replace-sleep, but only if it does no work",
        ),
        (vec![slept(0, &[])], ""),
        (vec![slept(9000, &["udp"])], ""),
        (vec![with(slept(900, &["http1"]), json!({"hooksDiffer": true}))], ""),
        (vec![slept(14_900, &["tls"])], ""),
        (
            vec![held("stream", "node", true)],
            "its gate slept, as a response had not ended on port 9100",
        ),
    ]);
    let names_ports = |has_other_port| {
        advice_on(&[held("arrivals", "node", has_other_port)], Labelling::default())
            .0
            .contains("ports")
    };
    assert_eq!([true, false].map(names_ports), [true, false]);
}

#[test]
fn the_app_is_not_blamed_for_time_that_the_gate_took() {
    let killed = |hook| vec![with(hook, json!({"timeline": {"sigkill": true}}))];
    let lost = |outcome| vec![json!({"outcome": outcome, "bytesLost": 9})];
    assert_each([
        (killed(json!({})), "it ignores SIGTERM"),
        (killed(gated(json!({"graceTakenMs": 0}))), "it ignores SIGTERM"),
        (killed(gated(json!({"graceTakenMs": 6200}))), "its time to stop: add 7 s"),
        (killed(json!({"forced": true})), ""),
        (lost("observed"), "set the chart's plugin.mode"),
        (lost("deadline"), "give its hold 20 s"),
        (lost("peer-reset"), "its clients reset their connections"),
    ]);
}

#[test]
fn the_label_is_named_where_it_does_less_than_was_meant() {
    let failed = || cutting(json!({}), "http1");
    for (fields, of_namespace, has_policy, expected) in [
        (json!({}), "true", true, "its namespace's label cni-drain/gate is \"true\""),
        (json!({"label": "yes"}), "enabled", true, "its label cni-drain/gate is \"yes\""),
        (
            failed(),
            "enabled",
            false,
            "changes no hook, as there is no policy: give its pods the gate",
        ),
        (failed(), "enabled", true, "had no gate despite the label"),
        (json!({"preStop": "gate"}), "true", false, ""),
        (json!({}), "enabled", true, ""),
    ] {
        let of_namespace = Some(&of_namespace.to_owned());
        let labelling = Labelling { has_policy: Some(has_policy), of_namespace, chart: None };
        let (found, _) = advice_on(&[fields], labelling);
        assert!(found.contains(expected) && found.is_empty() == expected.is_empty(), "{found:?}");
    }
}

#[test]
fn no_gate_is_advised_that_the_label_would_refuse() {
    let unfit = |hook| with(hook, json!({"leftAloneBecause": "it is a static pod"}));
    let refusal = "the gate does not suit it, as it is a static pod";
    assert_each([
        (vec![cutting(unfit(json!({})), "http1")], refusal),
        (vec![cutting(unfit(json!({"preStop": "script"})), "http1")], refusal),
        (vec![cutting(unfit(slept(14_900, &[])), "http1")], refusal),
        (vec![doubted(unfit(json!({})), "not-followed")], "cni-drain/follow=true"),
        (vec![unfit(slept(900, &["http1"]))], ""),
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
        (vec![cutting(behind("no-other-endpoint"), "http1")], "had no other ready endpoint: keep"),
        (
            vec![behind("headless")],
            "its clients were not moved at once, as the Service web is headless",
        ),
    ]);
}

#[test]
fn a_command_fits_the_way_in_which_the_workload_got_its_hook() {
    const PATCH: &str = r#"kubectl patch -n shop deployment/web -p '{"spec":{"template":"#;
    const INJECT: &str = "--dry-run=client -o yaml | kubectl cni-drain inject";

    let hooks = |pre_stop| json!([{"container": "app", "preStop": pre_stop}]);
    let gate = |template, sleep_before_ms: u64| {
        let own = json!({"template": template, "label": "enabled"});
        with(refusing(gated(json!({"sleepBeforeMs": sleep_before_ms}))), own)
    };
    let injected = || json!({"injected": true, "gateParameters": "MIN=1&ports=80", "hooks": hooks("/cni-drain")});
    let sleeping =
        |sleep| with(refusing(slept(14_900, &[])), json!({"template": {"hooks": hooks(sleep)}}));
    for (fields, has_policy, parts) in [
        (refusing(json!({})), true, &[r#"{"labels":{"cni-drain/gate":"enabled"}}}}}'"#][..]),
        (
            refusing(json!({"gatePort": 1})),
            false,
            &[INJECT, " --gate-port=1 | kubectl replace -f -"],
        ),
        (gate(injected(), 0), true, &[r#"gate-parameters":"ports=80&min=15s"}}}}}'"#]),
        (
            gate(injected(), 5000),
            false,
            &[r#"Seconds":45"#, INJECT, "replace-sleep | kubectl replace -f -"],
        ),
        (
            gate(json!({"hooks": hooks("/cni-drain?ports='1'")}), 0),
            true,
            &[
                r#"{"path":"/cni-drain?ports=\u00271\u0027&min=15s"}"#,
                r#""name":"app""#,
                r#"Seconds":45}}}}'"#,
            ],
        ),
        (sleeping("sleep|5"), true, &[r#"{"sleep":{"seconds":20}}"#, r#"Seconds":45}}}}'"#]),
        (sleeping("exec|sh|-c|sleep 1m"), true, &[r#"["sh","-c","sleep 75"]"#, "}'"]),
    ] {
        let labelling = Labelling { has_policy: Some(has_policy), ..Labelling::default() };
        let (_, command) = advice_on(&[fields], labelling);
        let has_all = parts.iter().all(|part| command.contains(part));
        assert!(
            command.starts_with(PATCH) && has_all && command.ends_with(parts[parts.len() - 1]),
            "{command}"
        );
    }
    for unsafe_to_paste in
        [json!({"workload": "web; reboot"}), json!({"namespace": "--all"}), json!({"kind": "Pod"})]
    {
        assert_eq!(advice_on(&[refusing(unsafe_to_paste)], Labelling::default()).1, "");
    }
}
